"""Watches every resource of one run, reads them as rarely as it can, and reports a leak once."""

import math
import time

from lightning_memguard._compat.running_loop import Crew
from lightning_memguard.diagnosis.leak_text import Resource
from lightning_memguard.diagnosis.leak_watch import Leak, LeakWatch, is_much_worse
from lightning_memguard.diagnosis.worker_watch import WorkerScene, WorkerWatch

_LEAST_DESCRIPTORS = 64
_LONGEST_GAP, _WATCHFUL_GAP, _SLOW_STEP_GAP = 64, 16, 4
_GAP_SECONDS = 1.0


class LeakHunt:
    """All that is known of one run's growth. It refers to none of the run's objects.

    Args:
        minimum_bytes: The least growth that counts.
        patience: For how many batches growth may go on and still level off.

    Attributes:
        gap: After how many batches to check again.
    """

    def __init__(self, minimum_bytes: int, patience: int) -> None:
        self._minimum_bytes, self._patience = minimum_bytes, patience
        # Where one holder takes several of these, the first one tells of it.
        sized: tuple[Resource, ...] = ("device", "host", "shared", "free_heap")
        self._watches = [
            LeakWatch("descriptors", _LEAST_DESCRIPTORS, patience),
            *(LeakWatch(resource, minimum_bytes, patience) for resource in sized),
        ]
        self._workers: dict[str, WorkerWatch] = {}
        self._highest: dict[Resource, float] = {}
        self._told: dict[str, Leak] = {}
        self._last_batch, self._last_time = 0, time.monotonic()
        self.gap = 1

    @property
    def worker_bytes(self) -> int:
        """How much the running workers have grown."""
        return sum(watch.grown_bytes for watch in self._workers.values())

    def check(self, scene: WorkerScene, stage: str, crews: list[Crew]) -> list[Leak]:
        """Read everything, and return the leaks that the user has not been told of."""
        batches, now = scene.batch - self._last_batch, time.monotonic()
        affordable = _GAP_SECONDS * batches / max(now - self._last_time, 1e-9)
        gap = min(2 * self.gap, _LONGEST_GAP, max(_SLOW_STEP_GAP, affordable))
        self._last_batch, self._last_time = scene.batch, now
        leaks = []
        for watch in self._watches:
            value = scene.read(watch.resource)
            if value is None:
                continue
            # The faster a resource climbs, the sooner it is read again.
            highest = self._highest.get(watch.resource, math.inf)
            if value > highest:
                gap = min(gap, batches * watch.trend.minimum / 4 / (value - highest))
            if value > highest or highest == math.inf:
                self._highest[watch.resource] = value
            if leak := watch.check(scene, value):
                leaks.append(leak)
            if watch.trend.growth is not None:
                gap = min(gap, _WATCHFUL_GAP)
        if crews:
            if stage not in self._workers:
                self._workers[stage] = WorkerWatch(self._minimum_bytes, self._patience)
            leaks += self._workers[stage].check(scene, crews)
            if self._workers[stage].growing or scene.stage_batch < self._patience:
                gap = min(gap, _WATCHFUL_GAP)
        self.gap = max(1, round(gap))
        return [leak for leak in leaks if self._is_news(leak)]

    def _is_news(self, leak: Leak) -> bool:
        told = self._told.get(leak.culprit)
        if told is not None and told.resource == leak.resource:
            news = is_much_worse(leak.growth, leak.room, told)
        else:
            news = told is None or leak.batches_left < told.batches_left / 10
        if news:
            self._told[leak.culprit] = leak
        return news
