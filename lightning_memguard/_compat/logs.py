"""Intercepts ``self.log`` where its values reach Lightning's running sums."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer


@dataclass(frozen=True)
class LogCall:
    """One call of ``self.log``.

    Attributes:
        key: The hook's name and the logged name.
        sums: Lightning's running sums for that key.
        value: The logged tensor; for a torchmetrics object, its value on this batch.
        batch_size: Its weight in the epoch's mean.
        metric: The torchmetrics object, if one was logged.
    """

    key: str
    sums: Any
    value: Any
    batch_size: int
    metric: Any

    @property
    def name(self) -> str:
        """The name that the user gave."""
        return str(self.sums.meta.name)

    @property
    def reduction(self) -> Literal["sum", "max", "min"] | None:
        """Its ``reduce_fx``, unless that is the mean."""
        meta = self.sums.meta
        if meta.is_sum_reduction:
            return "sum"
        return "max" if meta.is_max_reduction else "min" if meta.is_min_reduction else None

    @property
    def is_collective(self) -> bool:
        """Whether committing it communicates with the other ranks."""
        meta = self.sums.meta
        return bool(self.metric is None and meta.on_step and meta.sync.should)


class LogTap:
    """While active, records the calls of ``self.log`` so that they can be undone or merged.

    Args:
        trainer: A Trainer in a step.
        hold: Whether to hold every call back. Collectives always are: a rank that ran one
            and then retried its step would run it twice.

    Attributes:
        calls: The calls so far.
        held: Those of them that have not reached Lightning.
    """

    def __init__(self, trainer: Trainer, *, hold: bool) -> None:
        self._results: Any = trainer._results
        self._hold = hold
        self._known = 0
        self._registered: list[str] = []
        self._before: dict[str, tuple[Any, dict[str, Any]]] = {}
        self.calls: list[LogCall] = []
        self.held: list[LogCall] = []

    def __enter__(self) -> "LogTap":
        if self._results is not None:
            self._known = len(self._results)
            self._results.update_metrics = self._intercept
        return self

    def __exit__(self, *_: object) -> None:
        if self._results is not None:
            del self._results.update_metrics
            if len(self._results) > self._known:
                self._registered = list(self._results)[self._known :]

    def _intercept(self, key: str, value: Any, batch_size: int) -> None:
        sums = self._results[key]
        if isinstance(value, torch.Tensor):
            call = LogCall(key, sums, value, batch_size, None)
        else:
            on_batch = value._forward_cache if sums.meta.on_step else None
            call = LogCall(key, sums, on_batch, batch_size, value)
        self.calls.append(call)
        if self._hold or call.is_collective:
            self.held.append(call)
            return
        if key not in self._before:
            # Lightning rebinds these attributes and never edits them in place.
            self._before[key] = (sums, vars(sums).copy())
        type(self._results).update_metrics(self._results, key, value, batch_size)

    def undo(self) -> None:
        """Leave Lightning as if nothing had been logged."""
        for sums, attributes in self._before.values():
            vars(sums).update(attributes)
        self._before.clear()
        self.held = list(self.calls)
        for key in self._registered:
            self._results.pop(key, None)


def by_occurrence(calls: list[LogCall]) -> dict[tuple[str, int], LogCall]:
    """The calls by their key, numbered where a step logs a key more than once."""
    seen: Counter[str] = Counter()
    numbered = {}
    for call in calls:
        numbered[call.key, seen[call.key]] = call
        seen[call.key] += 1
    return numbered


def commit(trainer: Trainer, call: LogCall) -> None:
    """Let a call that was held back reach Lightning."""
    results: Any = trainer._results
    results.setdefault(call.key, call.sums)
    if call.metric is None:
        results.update_metrics(call.key, call.value, call.batch_size)
    else:
        if call.value is not None:
            call.metric._forward_cache = call.value
        results.update_metrics(call.key, call.metric, call.batch_size)
