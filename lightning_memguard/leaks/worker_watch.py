"""Decides when DataLoader workers leak: memory, descriptors, or copies of their parent's pages."""

from dataclasses import replace
from itertools import pairwise

from lightning_memguard._compat.running_loop import WorkerPool
from lightning_memguard.leaks import datasets, messages
from lightning_memguard.leaks.trainer_view import TrainerView
from lightning_memguard.leaks.trend import Growth, Leak, ResourceLimit, Trend
from lightning_memguard.probes.process import (
    anonymous_bytes,
    descriptor_limit,
    faulted_bytes,
    inherited_bytes,
    open_descriptors,
)

LEAST_DESCRIPTORS = 64
_MOST_POOLS = 16
_COPY_INTERVAL = 32


class _PoolRecord:
    def __init__(self, minimum: float) -> None:
        self.trend = Trend(minimum)
        self.descriptors = Trend(LEAST_DESCRIPTORS)
        self.copied: list[tuple[int, int, int]] = []  # Batch, step, bytes.
        self.faulted = 0
        self.caches: list[str] | None = None


class WorkerWatch:
    """Watches the workers of one stage. One worker of each loader stands for them all.

    Attributes:
        kept_bytes: The sum of their resident memory, which moves when they keep something.
        descriptors: The most that one of them has open.
        growing: Whether they are gaining now.
    """

    def __init__(self, minimum: float, patience: int) -> None:
        self._minimum, self._patience = minimum, patience
        self._records: dict[int, _PoolRecord] = {}
        self._reported: dict[str, Leak] = {}
        self._copy_due = 2
        self.kept_bytes = self.descriptors = 0
        self.growing = False

    def check(self, run: TrainerView, pools: list[WorkerPool]) -> list[Leak]:
        """Read the workers, and return the leaks that are new or much worse."""
        self.kept_bytes, self.descriptors, self.growing = 0, 0, False
        checks = [self._check_kept, self._check_descriptors]
        if run.stage_batch >= self._copy_due:
            checks.append(self._check_copied)
        leaks = []
        for pool in pools:
            record = self._records.pop(pool.pids[0], None) or _PoolRecord(self._minimum)
            self._records[pool.pids[0]] = record
            leaks += [leak for check in checks if (leak := check(run, pool, record))]
        # Copying can be over in a hundred batches, so its readings must come on time.
        self.growing |= 0 < self._copy_due - run.stage_batch <= _COPY_INTERVAL
        while len(self._records) > _MOST_POOLS:
            del self._records[next(iter(self._records))]
        return leaks

    def _check_kept(self, run: TrainerView, pool: WorkerPool, record: _PoolRecord) -> Leak | None:
        total = (anonymous_bytes(pool.pids[0]) or 0) * len(pool.pids)
        self.kept_bytes += total
        if not total or not (growth := record.trend.add(run.stage_batch, run.step, total)):
            return None
        self.growing = True
        leak = Leak("workers", growth, run.headroom("workers"), "kept")
        if not self._is_due(run, pool, leak, self._patience):
            return None
        if record.caches is None:
            record.caches = datasets.caches(pool.dataset)
        # Each worker's heap takes its time to settle, and with many workers that adds up.
        if not record.caches and growth.amount < max(2, len(pool.pids)) * self._minimum:
            return None
        return self._report(leak, messages.worker_caches(record.caches))

    def _check_descriptors(
        self, run: TrainerView, pool: WorkerPool, record: _PoolRecord
    ) -> Leak | None:
        count = open_descriptors(pool.pids[0]) or 0
        self.descriptors = max(self.descriptors, count)
        if not count or not (growth := record.descriptors.add(run.stage_batch, run.step, count)):
            return None
        self.growing = True
        # Each worker inherits the limit, and has it to itself.
        leak = Leak(
            "worker_descriptors", growth, ResourceLimit.of(descriptor_limit(), count), "files"
        )
        if not self._is_due(run, pool, leak, self._patience):
            return None
        return self._report(leak, messages.worker_files(datasets.caches(pool.dataset)))

    def _check_copied(self, run: TrainerView, pool: WorkerPool, record: _PoolRecord) -> Leak | None:
        # Reading smaps takes milliseconds. So wait for enough page faults, and back off unless
        # they turn out to be copy-on-write.
        faulted = (faulted_bytes(pool.pids[0]) or 0) * len(pool.pids)
        record.faulted = record.faulted or faulted
        if faulted - record.faulted < self._minimum / 8:
            return None
        record.faulted = faulted
        if self._copy_due <= run.stage_batch:
            self._copy_due = run.stage_batch * 16
        inherited = inherited_bytes(pool.pids[0])
        if inherited is None or inherited < self._minimum / len(pool.pids):
            return None
        now, readings = run.stage_batch, record.copied
        readings.append((now, run.step, -inherited * len(pool.pids)))
        rises = [later[2] - earlier[2] for earlier, later in pairwise(readings)]
        if rises and rises[-1] < self._minimum / 32:
            del readings[:-1]
            return None
        # Workers restart each epoch, so follow up on a first reading only early in the run.
        if rises or now < self._patience:
            self._copy_due = now + max(_COPY_INTERVAL, now // 8)
        # Copying always slows, as fewer pages are left to copy. So require only that it
        # went on over several readings, and was not one jump.
        if len(rises) < 3 or sum(rises) < self._minimum or max(rises) > 0.8 * sum(rises):
            return None
        batches = now - readings[0][0]
        pace = (run.step - readings[0][1]) / batches
        window = now - readings[-2][0]
        growth = Growth(rises[-1] / window, sum(rises), batches, readings[0][1], pace, window)
        leak = Leak("workers", growth, run.headroom("workers"), "copied")
        if not self._is_due(run, pool, leak, 0):
            return None
        collection = datasets.largest_collection(pool.dataset)
        if collection is None and (batches < self._patience or sum(rises) < 8 * self._minimum):
            return None
        return self._report(leak, messages.copied_on_write(collection))

    def _is_due(self, run: TrainerView, pool: WorkerPool, leak: Leak, patience: int) -> bool:
        if leak.culprit in self._reported and not leak.is_much_worse(self._reported[leak.culprit]):
            return False
        restarts = not pool.persistent and run.has_more_epochs()
        if restarts and leak.fits(run.batches_to_epoch_end()):
            return False
        return leak.has_lasted(patience / 2 if run.ending else patience)

    def _report(self, leak: Leak, cause: str) -> Leak:
        self._reported[leak.culprit] = leak
        # The workers of two stages can have the same leak, or two different ones.
        return replace(leak, culprit=cause, cause=cause)
