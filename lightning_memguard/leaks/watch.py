"""Decides, for one resource of this process, when growth has become a leak and whose it is."""

import gc
import math
from dataclasses import replace

from lightning_memguard.diagnosis.advice.leaks import WITHOUT_HOLDER
from lightning_memguard.leaks import messages
from lightning_memguard.leaks.holders import HeapSnapshot, Holder, grown, path_name
from lightning_memguard.leaks.trainer_view import TrainerView
from lightning_memguard.leaks.trend import Growth, Leak, Resource, Trend

_MEMORY = ("host", "free_heap", "device")
_MANY_COMPILATIONS = 4  # A healthy run compiles a graph or two late, as for its last batch.
_ONSET_ERROR = 32  # In batches: how far off the start of a growth may be.


class LeakWatch:
    """Compares a heap snapshot from early in a resource's growth with one after it has lasted."""

    def __init__(self, resource: Resource, minimum: float, patience: int) -> None:
        self.resource, self.trend, self._patience = resource, Trend(minimum), patience
        self._first: HeapSnapshot | None = None
        self._first_batch = self._second_batch = 0
        self._peak, self._earlier_peak = 0.0, -math.inf
        self._harmless: list[Holder] = []
        self._reported: Leak | None = None

    def check(self, run: TrainerView, value: float) -> Leak | None:
        """Take a reading, and return a leak if it is new or much worse."""
        growth = self.trend.add(run.batch, run.step, value)
        if growth is None:
            return None
        if self._first is not None and self._first_batch < run.batch - growth.batches:
            self._first, self._harmless, self._earlier_peak = None, [], self._peak
        self._peak = value
        leak = Leak(self.resource, growth, *run.headroom(self.resource), culprit=self.resource)
        if not leak.is_much_worse(self._reported):
            return None
        if self._first is None:
            # Skip the snapshot while memory only climbs to a level from which it has fallen before,
            # as it does in every epoch that collects outputs and clears them.
            is_high = value >= self._earlier_peak + self.trend.minimum
            is_new = is_high or _outlived_epoch(run, growth)
            if is_new and 3 * growth.batches >= min(self._patience, leak.batches_left):
                self._first, self._first_batch = run.take_snapshot(None), run.batch
                wait = min(max(growth.window / 9, self._patience / 4), leak.batches_left / 4)
                self._second_batch = run.batch + max(2, int(wait))
            return None
        is_due = (
            run.batch >= self._second_batch
            or not all(_will_stop_in_time(holder, run, leak) for holder in self._harmless)
            or (run.ending and not self._harmless and run.batch > self._first_batch + _ONSET_ERROR)
        )
        if not is_due or not leak.has_lasted(self._patience / 2 if run.ending else self._patience):
            return None
        # Back off: if nothing is reported now, wait until the growth has lasted twice as long.
        self._second_batch = run.batch + growth.batches
        if explained := self._find_cause(self._first, run, leak):
            self._first, self._harmless, self._reported = None, [], explained
        return explained

    def _find_cause(self, first: HeapSnapshot, run: TrainerView, leak: Leak) -> Leak | None:
        second, growth = run.take_snapshot(first), leak.growth
        batches = run.batch - self._first_batch
        holders = self._holders(first, second, growth.rate, batches)
        compiled = second.compiled_graphs - first.compiled_graphs
        recompiles = compiled >= _MANY_COMPILATIONS and self.resource in _MEMORY
        if recompiles:
            # Compiling fills libraries' globals, such as `linecache`, which are not the cause.
            holders = [each for each in holders if each.path[:2] not in second.lengths]
        self._harmless = [each for each in holders if _will_stop_in_time(each, run, leak)]
        if leaking := [each for each in holders if each not in self._harmless]:
            # Holders that are cleared each epoch come last, as the others are the likelier cause.
            leaking.sort(key=run.is_cleared_each_epoch)
            is_cleared = run.is_cleared_each_epoch(leaking[0]) and not _outlived_epoch(run, growth)
            cause = messages.name_holders(self.resource, leaking, is_cleared=is_cleared)
            return replace(leak, culprit=path_name(leaking[0].path), cause=cause)
        if holders:
            return None
        if self._holders(second, first, growth.rate, batches):
            self._first = None  # A holder was emptied between the snapshots, so start again.
            return None
        if not self._matters_without_holder(leak):
            return None
        before = run.read(self.resource) or 0
        gc.collect()
        if (freed := before - (run.read(self.resource) or 0)) > growth.amount / 3:
            size = messages.size(self.resource, freed)
            cause = f"One garbage collection freed {size}, which reference cycles held."
            return replace(leak, culprit="garbage", cause=f"{cause} {WITHOUT_HOLDER['garbage']}")
        if recompiles:
            cause = f"torch.compile has compiled {compiled:,} more graphs in {batches:,} batches."
            return replace(leak, culprit="compile", cause=f"{cause} {WITHOUT_HOLDER['compile']}")
        is_host = self.resource == "host"
        suspects = grown(first, second, "objects", max(8, batches / 8)) if is_host else []
        lead = "profiler" if is_host and run.records_operators() else self.resource
        complete = first.complete and second.complete
        return replace(leak, cause=messages.unexplained(lead, suspects, complete=complete))

    def _holders(
        self, first: HeapSnapshot, second: HeapSnapshot, rate: float, batches: int
    ) -> list[Holder]:
        amount = "host" if self.resource == "free_heap" else self.resource
        by_size = grown(first, second, amount, rate * batches / 10)
        if sum(holder.gain for holder in by_size) >= rate * batches / 4:
            return by_size
        # The sizes of autograd graphs and of figures are rough, so compare their counts instead.
        least = {"nodes": batches / 2} if self.resource in _MEMORY else {}
        if amount == "host":
            least["figures"] = 1
        if self.resource == "free_heap":
            least |= {"tensors": batches / 4, "arrays": batches / 4}
        found = {each.path: each for key in least for each in grown(first, second, key, least[key])}
        return list(found.values())

    def _matters_without_holder(self, leak: Leak) -> bool:
        if self.resource == "shared":  # It is the whole machine's, and prefetching fills it.
            return max(self._patience, leak.batches_left) <= 4 * leak.growth.batches
        if self.resource == "free_heap":  # Ragged batches fragment a healthy heap for a while.
            return leak.has_lasted(4 * self._patience)
        return leak.growth.amount >= 2 * self.trend.minimum


def _outlived_epoch(run: TrainerView, growth: Growth) -> bool:
    return run.batch - growth.batches + _ONSET_ERROR < run.epoch_start


def _will_stop_in_time(holder: Holder, run: TrainerView, leak: Leak) -> bool:
    """Whether a holder will stop growing, and before the limit."""
    growth = leak.growth
    if (fill := holder.held.fill) is not None:
        return fill == 1 or leak.fits(growth.batches * (1 - fill) / fill)
    if run.is_cleared_in_steps(holder) and not _outlived_epoch(run, growth):
        return leak.fits(None)
    if not run.is_cleared_each_epoch(holder):
        return False
    if _outlived_epoch(run, growth):
        # The trend needs a little of the new epoch to see that the growth has stopped.
        is_first = run.batch - growth.batches + _ONSET_ERROR >= run.previous_epoch_start
        return is_first and run.batch - run.epoch_start <= growth.window / 9
    return leak.fits(run.batches_to_epoch_end())
