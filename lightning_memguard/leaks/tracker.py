"""Reads every resource of one run, as rarely as it can, and reports each leak once."""

import math
import time
from dataclasses import replace

from lightning_memguard._compat.running_loop import WorkerPool
from lightning_memguard.diagnosis.advice.leaks import WITHOUT_HOLDER
from lightning_memguard.leaks.trainer_view import TrainerView
from lightning_memguard.leaks.trend import Leak, Resource
from lightning_memguard.leaks.watch import LeakWatch
from lightning_memguard.leaks.worker_watch import LEAST_DESCRIPTORS, WorkerWatch

_LEAST_CHILDREN = 8
_LONGEST_GAP, _MOVING_GAP, _SLOW_STEP_GAP = 128, 16, 4
_GAP_SECONDS = 1.0
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class LeakTracker:
    """Refers to none of the run's objects. ``gap`` is after how many batches to check again."""

    def __init__(self, minimum_bytes: int, patience: int) -> None:
        self._minimum_bytes, self._patience = minimum_bytes, patience
        # A holder that takes several of these resources is reported under the first.
        sized: tuple[Resource, ...] = ("device", "host", "shared", "free_heap")
        self._children = LeakWatch("children", _LEAST_CHILDREN, patience)
        self._watches = [
            LeakWatch("descriptors", LEAST_DESCRIPTORS, patience),
            *(LeakWatch(resource, minimum_bytes, patience) for resource in sized),
        ]
        self._workers: dict[str, WorkerWatch] = {}
        self._highest: dict[str, float] = {}
        self._latest: dict[str, float] = {}
        self._reported: dict[str, Leak] = {}
        self._last_batch, self._last_time = 0, time.monotonic()
        self._checks, self.gap, self._bound = 0, 1, 1.0  # The gap's bound follows the readings.

    def check(self, run: TrainerView, pools: list[WorkerPool]) -> list[Leak]:
        """Read everything, and return the leaks that the user has not been told of."""
        batches, now = run.batch - self._last_batch, time.monotonic()
        affordable = _GAP_SECONDS * batches / max(now - self._last_time, 1e-9)
        self._bound = min(2 * self._bound, _LONGEST_GAP, max(_SLOW_STEP_GAP, affordable))
        self._last_batch, self._last_time = run.batch, now
        leaks = []
        self._checks += 1
        # Listing the children is the slowest reading, so a calm run mostly goes without it.
        is_brief = self._bound == _LONGEST_GAP and self._checks % 4 > 0
        for watch in self._watches if is_brief else (self._children, *self._watches):
            if (value := run.read(watch.resource)) is None:
                continue
            if watch.resource == "free_heap":  # Only what is resident beyond the most ever in use.
                value = max(0, value - self._highest["host"])
            if leak := watch.check(run, value):
                leaks.append(self._blaming_children(leak))
            growing = bool(watch.trend.growth)
            self._shorten_gap(watch.resource, value, watch.trend.minimum, batches, growing)
        if pools:
            stage, minimum = run.stage, self._minimum_bytes
            workers = self._workers.setdefault(stage, WorkerWatch(minimum, self._patience))
            leaks += workers.check(run, pools)
            self._shorten_gap(stage, workers.kept_bytes, minimum, batches, workers.growing)
            self._shorten_gap(f"{stage} files", workers.descriptors, LEAST_DESCRIPTORS, batches)
        # Vary the gap. Read at a fixed one, a buffer that is emptied at nearly the same period
        # would alias to a slow ramp.
        self.gap = max(1, round(self._bound * (1 - self._checks * _GOLDEN_RATIO % 1 / 2)))
        return [leak for leak in leaks if self._should_report(leak)]

    def _blaming_children(self, leak: Leak) -> Leak:
        """Each child takes pipes and shared memory, so more of them explain what no object does."""
        growth = self._children.trend.growth
        if growth is None or leak.culprit not in ("descriptors", "shared"):
            return leak
        cause = f"There are {growth.amount:,.0f} more child processes. {WITHOUT_HOLDER['children']}"
        return replace(leak, culprit="children", cause=cause)

    def _shorten_gap(
        self, key: str, value: float, minimum: float, batches: int, growing: bool = False
    ) -> None:
        """Read again sooner, the more a quantity has changed since its last reading."""
        highest = self._highest.get(key, value)
        if growing or abs(value - self._latest.get(key, value)) > minimum / 4:
            self._bound = min(self._bound, _MOVING_GAP)
        if value > highest:
            self._bound = max(1, min(self._bound, batches * minimum / 4 / (value - highest)))
        self._latest[key], self._highest[key] = value, max(value, highest)

    def _should_report(self, leak: Leak) -> bool:
        reported = self._reported.get(leak.culprit)
        if reported is None or reported.resource == leak.resource:
            news = leak.is_much_worse(reported)
        else:
            news = leak.batches_left < reported.batches_left / 10
        if news:
            self._reported[leak.culprit] = leak
        return news
