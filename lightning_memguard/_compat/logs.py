"""Intercepts ``self.log`` where its values reach Lightning's running sums."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer

# What logging a value changes. Lightning rebinds these, and never edits them in place.
SUMS_STATE = (
    "value",
    "cumulated_batch_size",
    "has_reset",
    "_forward_cache",
    "_computed",
    "_update_count",
)


@dataclass(slots=True)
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


def _as_call(key: str, sums: Any, value: Any, batch_size: int, on_batch: Any) -> LogCall:
    if isinstance(value, torch.Tensor):
        return LogCall(key, sums, value, batch_size, None)
    return LogCall(key, sums, on_batch if sums.meta.on_step else None, batch_size, value)


def _state_of(sums: Any) -> tuple[Any, ...]:
    return tuple(map(vars(sums).get, SUMS_STATE))


def _put_back(sums: Any, state: tuple[Any, ...]) -> None:
    attributes = vars(sums)
    attributes.update(pair for pair in zip(SUMS_STATE, state, strict=True) if pair[0] in attributes)


def running_sums(trainer: Trainer) -> Any:
    """Where the running loop collects what is logged. Prediction has no such place."""
    return trainer._results


class LogInterceptor:
    """While active, records the calls of ``self.log`` so that they can be undone or merged.

    Args:
        results: What ``running_sums`` gave for the step's loop.
        hold: Whether to hold the calls back from Lightning.

    Attributes:
        is_torn: Whether a call has failed around its collective.
    """

    is_torn = False
    _registered: Sequence[str] = ()
    _standing: Sequence[tuple[str, Any, tuple[Any, ...]]] = ()

    def __init__(self, results: Any, *, hold: bool) -> None:
        self._results, self._hold = results, hold
        self._known = 0 if results is None else len(results)
        # Plain tuples, since a healthy step never looks at them again.
        self._seen: list[tuple[str, Any, Any, int, Any, tuple[Any, ...]]] = []

    @cached_property
    def calls(self) -> list[LogCall]:
        """The calls that were made while it was active."""
        return [_as_call(*entry[:-1]) for entry in self._seen]

    def __enter__(self) -> None:
        if self._results is not None:
            self._known = len(self._results)
            self._results.update_metrics = self._intercept

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._results is not None:
            del self._results.update_metrics
            if len(self._results) > self._known:
                self._registered = list(self._results)[self._known :]

    def _intercept(self, key: str, value: Any, batch_size: int) -> None:
        results = self._results
        sums = results[key]
        on_batch = None if isinstance(value, torch.Tensor) else value._forward_cache
        self._seen.append((key, sums, value, batch_size, on_batch, _state_of(sums)))
        if self._hold:
            return
        try:
            type(results).update_metrics(results, key, value, batch_size)
        except BaseException:
            self.is_torn = _as_call(key, sums, value, batch_size, on_batch).is_collective
            raise

    def forget(self) -> None:
        """Let the calls stand, and be ready for another step."""
        self._seen.clear()
        self._registered, self.is_torn = (), False

    def undo(self) -> None:
        """Leave Lightning as if nothing had been logged."""
        done = [call for call in self.calls if call.is_collective]
        if not self._hold:
            self._standing = [(call.key, call.sums, _state_of(call.sums)) for call in done]
            for _, sums, *_, state in reversed(self._seen):
                _put_back(sums, state)
        self._seen.clear()
        for key in self._registered:
            self._results.pop(key, None)

    def standing(self) -> set[tuple[str, int]]:
        """The calls that have run their collective, on the whole batch, and must not run again."""
        return {key for key, call in by_occurrence(self.calls).items() if call.is_collective}

    def commit(self, calls: list[LogCall]) -> None:
        """After ``undo``, log the batch's values as an ordinary step would have."""
        results, standing = self._results, self.standing()
        for key, sums, state in self._standing:
            results.setdefault(key, sums)
            _put_back(sums, state)
        for occurrence, call in by_occurrence(calls).items():
            if occurrence in standing:
                continue
            results.setdefault(call.key, call.sums)
            if call.metric is not None and call.value is not None:
                call.metric._forward_cache = call.value
            value = call.value if call.metric is None else call.metric
            results.update_metrics(call.key, value, call.batch_size)
        # Ranks match their keys by order at an epoch's end: the step's own, then the hooks'.
        new = list(results or ())[self._known :]
        for key in dict.fromkeys([*(call.key for call in calls if call.key in new), *new]):
            results[key] = results.pop(key)


def by_occurrence(calls: list[LogCall]) -> dict[tuple[str, int], LogCall]:
    """The calls by their key, numbered where a step logs a key more than once."""
    seen: Counter[str] = Counter()
    numbered = {}
    for call in calls:
        numbered[call.key, seen[call.key]] = call
        seen[call.key] += 1
    return numbered
