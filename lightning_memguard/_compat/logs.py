"""Intercepts ``self.log`` where its values reach Lightning's running sums."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_memguard._compat.patch import Patch

# What logging a value changes. Lightning rebinds these, and never edits them in place.
SUMS_STATE = (
    "value",
    "cumulated_batch_size",
    "has_reset",
    "_forward_cache",
    "_computed",
    "_update_count",
)

# A key, and how often the step has logged it before.
Occurrence = tuple[str, int]


@dataclass(slots=True)
class LogCall:
    """One call of ``self.log``.

    Attributes:
        sums: Lightning's running sums for its key.
        value: The logged tensor; for a torchmetrics object, its value on this batch.
        batch_size: Its weight in the epoch's mean.
        metric: The torchmetrics object, if one was logged.
    """

    sums: Any
    value: Any
    batch_size: int
    metric: Any

    @property
    def is_synced(self) -> bool:
        """Whether the other ranks wait for it, now or at the epoch's end."""
        return bool(self.sums.meta.sync.should) and torch.distributed.is_initialized()

    def replaced(self, value: Any, batch_size: int) -> "LogCall":
        """The same call with another value."""
        return replace(self, value=value, batch_size=batch_size)

    def leave_out(self) -> None:
        """Keep Lightning from sending an earlier step's value to the loggers in its place."""
        self.sums._forward_cache = None


def _is_collective(sums: Any) -> bool:
    """Whether logging a value communicates with the other ranks."""
    return bool(sums.is_tensor and sums.meta.on_step and sums.meta.sync.should)


def _state_of(sums: Any) -> tuple[Any, ...]:
    return tuple(map(vars(sums).get, SUMS_STATE))


def _put_back(sums: Any, state: tuple[Any, ...]) -> None:
    attributes = vars(sums)
    attributes.update(pair for pair in zip(SUMS_STATE, state, strict=True) if pair[0] in attributes)


class LogInterceptor:
    """Records a step's calls of ``self.log``, batch after batch, to undo or to merge them.

    A call that has run its collective never runs it again in the same batch: its first result
    stands.

    Attributes:
        is_logging: Whether a call is inside Lightning now. It stays set if a collective fails.
        synced: The running sums of the latest batch's calls that had a collective, in order.
    """

    def __init__(self, trainer: Trainer) -> None:
        # Prediction has no place for logs.
        self._results: Any = trainer._results
        self.is_logging = False
        self.synced: list[Any] | None = None
        self._held: dict[Occurrence, Any] | None = None
        self._counts: Counter[str] = Counter()
        self._undo: list[tuple[Any, tuple[Any, ...]]] = []
        self._standing: dict[Occurrence, tuple[Any, tuple[Any, ...]]] = {}
        self._new_keys: list[str] = []
        self._known = 0

    def passing(self) -> "LogInterceptor":
        """A context in which the calls go through to Lightning."""
        return self

    def __enter__(self) -> None:
        if self._results is not None:
            self._known = len(self._results)
            self._results.update_metrics = self._intercept

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._results is not None:
            del self._results.update_metrics
            if len(self._results) > self._known:
                self._new_keys += list(self._results)[self._known :]

    @contextmanager
    def holding(self) -> Iterator[dict[Occurrence, Any]]:
        """A context that collects the calls, and keeps them from Lightning."""
        self._held = {}
        try:
            with self:
                yield self._held
        finally:
            self._held = None

    @contextmanager
    def muted(self) -> Iterator[None]:
        """A context that drops the calls."""
        patch = Patch(self._results, "log", lambda *_, **__: None)
        try:
            yield
        finally:
            patch.remove()

    def _intercept(self, key: str, value: Any, batch_size: int) -> None:
        if self._held is None:
            self._log(key, value, batch_size)
            return
        sums, metric = self._results[key], None
        if not isinstance(value, torch.Tensor):
            metric, value = value, value._forward_cache if sums.meta.on_step else None
        occurrence = key, sum(earlier == key for earlier, _ in self._held)
        # Where it is no weight, it depends on whether an earlier call has looked at the batch.
        is_weight = sums.meta.on_epoch and sums.meta.is_mean_reduction and metric is None
        self._held[occurrence] = LogCall(sums, value, batch_size if is_weight else 1, metric)

    def send(self, calls: Mapping[Occurrence, Any]) -> None:
        """Log held calls, as an ordinary step would have."""
        for (key, _), call in calls.items():
            if call.metric is not None and call.value is not None:
                call.metric._forward_cache = call.value
            self._log(key, call.value if call.metric is None else call.metric, call.batch_size)

    def _log(self, key: str, value: Any, batch_size: int) -> None:
        results = self._results
        sums, occurrence = results[key], (key, self._counts[key])
        self._counts[key] += 1
        self._undo.append((sums, _state_of(sums)))
        if occurrence in self._standing:
            _put_back(*self._standing[occurrence])
            return
        self.is_logging = _is_collective(sums)
        type(results).update_metrics(results, key, value, batch_size)
        if self.is_logging:
            self._standing[occurrence], self.is_logging = (sums, _state_of(sums)), False

    def count_collectives(self) -> int:
        """How many calls have run their collective in this batch."""
        return len(self._standing)

    def roll_back(self) -> None:
        """Leave Lightning's sums as if nothing had been logged."""
        while self._undo:
            _put_back(*self._undo.pop())
        self._counts.clear()

    def close(self) -> None:
        """End the batch, and forget the keys that only failed attempts have logged."""
        for key in self._new_keys:
            if key not in self._counts:
                self._results.pop(key, None)
        self._new_keys.clear()
        self._undo.clear()
        self._counts.clear()
        self._standing.clear()

    def note_complete(self) -> None:
        """After a forward pass that has run to its end: remember its collectives."""
        self.synced = [sums for sums, _ in self._standing.values()]


def describe_synced(sums: Any) -> tuple[str, str, float] | None:
    """The type, the reduction and the latest value of a log with ``sync_dist``, as plain values."""
    sync, value = sums.meta.sync, sums._forward_cache
    if sync.group is not None or not isinstance(sync.op, str):
        return None
    value = sums.value if value is None else value
    return str(value.dtype).removeprefix("torch."), sync.op, float(value)
