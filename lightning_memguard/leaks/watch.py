"""Decides, for one resource of this process, when growth has become a leak and whose it is."""

import gc
import math
from dataclasses import dataclass, replace
from typing import Protocol

from lightning_memguard.leaks import messages
from lightning_memguard.leaks.holders import HeapSnapshot, Holder, grown
from lightning_memguard.leaks.messages import Headroom, Resource
from lightning_memguard.leaks.trend import Growth, Trend

_MEMORY = ("host", "free_heap", "device")
_MANY_COMPILATIONS = 4  # A healthy run compiles a graph or two late, as for its last batch.
_ONSET_ERROR = 32  # In batches: how far off the start of a growth may be.


class RunView(Protocol):
    """What leak detection needs to know of a run. Batches are counted over all stages."""

    batch: int
    step: int
    epoch_start: int
    previous_epoch_start: int
    ending: bool

    def read(self, resource: Resource) -> float | None:
        """How much is in use."""

    def headroom(self, resource: Resource) -> Headroom | None:
        """The resource's limit and what is free under it, if that is known."""

    def take_snapshot(self, earlier: HeapSnapshot | None) -> HeapSnapshot:
        """What the run's objects hold."""

    def batches_to_epoch_end(self) -> float | None:
        """How many batches the current stage's epoch has left, if that is known."""

    def is_cleared_each_epoch(self, holder: Holder) -> bool:
        """Whether a holder should stop growing when the epoch ends."""

    def is_cleared_in_steps(self, holder: Holder) -> bool:
        """Whether the steps themselves empty a holder now and then."""


@dataclass(frozen=True)
class Leak:
    """Growth to report. ``culprit`` identifies the leak, and ``cause`` explains it to the user."""

    resource: Resource
    growth: Growth
    headroom: Headroom | None
    culprit: str = ""
    cause: str = ""

    @property
    def batches_left(self) -> float:
        """How many more batches fit under the limit."""
        return batches_left(self.growth, self.headroom)


def batches_left(growth: Growth, headroom: Headroom | None) -> float:
    """How many more batches fit under the limit; infinity if no limit is known."""
    return math.inf if headroom is None else headroom.batches_left(growth)


def has_lasted(growth: Growth, headroom: Headroom | None, patience: float) -> bool:
    """Whether growth has had its time to level off, or has used half the room that it had."""
    return growth.batches >= min(patience, batches_left(growth, headroom))


def fits(growth: Growth, headroom: Headroom | None, batches: float | None) -> bool:
    """Whether some more batches fit; if their number is unknown, as many as there have been."""
    return 1.1 * (growth.batches if batches is None else batches) < batches_left(growth, headroom)


def is_much_worse(growth: Growth, headroom: Headroom | None, reported: Leak) -> bool:
    """Whether a leak is four times as fast as it was reported, or ten times as near its limit."""
    faster = growth.rate > 4 * reported.growth.rate
    return faster or batches_left(growth, headroom) < math.floor(
        min(reported.batches_left, 1e15) / 10
    )


class LeakWatch:
    """Compares a heap snapshot from early in a resource's growth with one after it has lasted.

    Args:
        resource: What it watches.
        minimum: The least growth that counts.
        patience: For how many batches growth may go on and still level off.
    """

    def __init__(self, resource: Resource, minimum: float, patience: int) -> None:
        self.resource = resource
        self.trend = Trend(minimum)
        self._patience = patience
        self._first: HeapSnapshot | None = None
        self._first_batch = 0
        self._second_batch = 0
        self._peak = 0.0
        self._earlier_peak = -math.inf
        self._harmless: list[Holder] = []
        self._reported: Leak | None = None

    def check(self, run: RunView, value: float) -> Leak | None:
        """Take a reading, and return a leak if it is new or much worse."""
        growth = self.trend.add(run.batch, run.step, value)
        if growth is None:
            return None
        onset = run.batch - growth.batches
        if self._first is not None and self._first_batch < onset:
            self._first, self._harmless, self._earlier_peak = None, [], self._peak
        self._peak = value
        headroom = run.headroom(self.resource)
        if self._reported is not None and not is_much_worse(growth, headroom, self._reported):
            return None
        if self._first is None:
            # Skip the snapshot while memory only climbs to a level from which it has fallen before,
            # as it does in every epoch that collects outputs and clears them.
            repeats = value < self._earlier_peak + self.trend.minimum and not _outlived_epoch(
                run, growth
            )
            if (
                growth.batches >= min(self._patience / 3, batches_left(growth, headroom) / 3)
                and not repeats
            ):
                self._first, self._first_batch = run.take_snapshot(None), run.batch
                wait = min(
                    max(growth.window / 9, self._patience / 4), batches_left(growth, headroom) / 4
                )
                self._second_batch = run.batch + max(2, int(wait))
            return None
        lasted = has_lasted(growth, headroom, self._patience / 2 if run.ending else self._patience)
        due = not all(
            _will_stop_in_time(holder, run, growth, headroom) for holder in self._harmless
        )
        due |= run.ending and not self._harmless and run.batch > self._first_batch + _ONSET_ERROR
        if not lasted or not (due or run.batch >= self._second_batch):
            return None
        leak = self._find_cause(self._first, run, growth, headroom)
        # Back off: if nothing is reported now, wait until the growth has lasted twice as long.
        self._second_batch = run.batch + growth.batches
        if leak is not None:
            self._first, self._harmless, self._reported = None, [], leak
        return leak

    def _find_cause(
        self, first: HeapSnapshot, run: RunView, growth: Growth, headroom: Headroom | None
    ) -> Leak | None:
        second = run.take_snapshot(first)
        batches = run.batch - self._first_batch
        holders = self._holders(first, second, growth.rate * batches, batches)
        compiled = second.compiled_graphs - first.compiled_graphs
        recompiles = compiled >= _MANY_COMPILATIONS and self.resource in _MEMORY
        if recompiles:
            # Compiling fills libraries' globals, such as `linecache`, which are not the cause.
            holders = [h for h in holders if h.path[:2] not in second.lengths]
        self._harmless = [h for h in holders if _will_stop_in_time(h, run, growth, headroom)]
        leaking = [h for h in holders if h not in self._harmless]
        leak = Leak(self.resource, growth, headroom, culprit=self.resource)
        if leaking:
            # Holders that are cleared each epoch come last, as the others are the likelier cause.
            leaking.sort(key=run.is_cleared_each_epoch)
            bounded = leaking[0].held.fill is not None
            too_late = bounded or (
                run.is_cleared_each_epoch(leaking[0]) and not _outlived_epoch(run, growth)
            )
            cause = messages.name_holders(self.resource, leaking, too_late=too_late)
            return replace(leak, culprit=leaking[0].name, cause=cause)
        if holders:
            return None
        if self._holders(second, first, growth.rate * batches, batches):
            self._first = None  # A holder was emptied between the snapshots, so start again.
            return None
        if not self._matters_without_holder(growth, headroom):
            return None
        if (freed := self._collect_garbage(run)) > growth.amount / 3:
            return replace(leak, culprit="garbage", cause=messages.collected(self.resource, freed))
        if recompiles:
            return replace(leak, culprit="compile", cause=messages.recompiled(compiled, batches))
        suspects = (
            grown(first, second, "objects", max(8, batches / 8)) if self.resource == "host" else []
        )
        complete = first.complete and second.complete
        cause = messages.unexplained(self.resource, next(iter(suspects), None), complete=complete)
        return replace(leak, cause=cause)

    def _holders(
        self, first: HeapSnapshot, second: HeapSnapshot, expected: float, batches: int
    ) -> list[Holder]:
        amount = "host" if self.resource == "free_heap" else self.resource
        by_size = grown(first, second, amount, expected / 10)
        if sum(holder.gain for holder in by_size) >= expected / 4:
            return by_size
        # The sizes of autograd graphs and of figures are rough, so compare their counts instead.
        least = {"nodes": batches / 2} if self.resource in _MEMORY else {}
        if amount == "host":
            least["figures"] = 1
        if self.resource == "free_heap":
            least |= {"tensors": batches / 4, "arrays": batches / 4}
        found = {h.path: h for key in least for h in grown(first, second, key, least[key])}
        return list(found.values())

    def _matters_without_holder(self, growth: Growth, headroom: Headroom | None) -> bool:
        if self.resource == "shared":  # It is the whole machine's, and prefetching fills it.
            return max(self._patience, batches_left(growth, headroom)) <= 4 * growth.batches
        if self.resource == "free_heap":  # Ragged batches fragment a healthy heap for a while.
            return has_lasted(growth, headroom, 4 * self._patience)
        return growth.amount >= 2 * self.trend.minimum

    def _collect_garbage(self, run: RunView) -> float:
        before = run.read(self.resource) or 0
        gc.collect()
        return before - (run.read(self.resource) or 0)


def _outlived_epoch(run: RunView, growth: Growth) -> bool:
    return run.batch - growth.batches + _ONSET_ERROR < run.epoch_start


def _will_stop_in_time(
    holder: Holder, run: RunView, growth: Growth, headroom: Headroom | None
) -> bool:
    """Whether a holder will stop growing, and before the limit."""
    if (fill := holder.held.fill) is not None:
        return fill == 1 or fits(growth, headroom, growth.batches * (1 - fill) / fill)
    if run.is_cleared_in_steps(holder) and not _outlived_epoch(run, growth):
        return fits(growth, headroom, None)
    if not run.is_cleared_each_epoch(holder):
        return False
    if _outlived_epoch(run, growth):
        # The trend needs a little of the new epoch to see that the growth has stopped.
        is_first = run.batch - growth.batches + _ONSET_ERROR >= run.previous_epoch_start
        return is_first and run.batch - run.epoch_start <= growth.window / 9
    return fits(growth, headroom, run.batches_to_epoch_end())
