"""Decides when DataLoader workers leak: memory, descriptors, or copies of their parent's pages."""

from dataclasses import replace
from itertools import pairwise
from typing import Protocol

from lightning_memguard._compat.running_loop import WorkerPool
from lightning_memguard.leaks import datasets, messages
from lightning_memguard.leaks.messages import Headroom
from lightning_memguard.leaks.trend import Growth, Trend
from lightning_memguard.leaks.watch import Leak, RunView, fits, has_lasted, is_much_worse
from lightning_memguard.probes.heap import anonymous_bytes, faulted_bytes, inherited_bytes
from lightning_memguard.probes.process import descriptor_limit, open_descriptors

LEAST_DESCRIPTORS = 64
_MOST_POOLS = 16
_COPY_INTERVAL = 32


class WorkerRunView(RunView, Protocol):
    """What watching the workers needs to know in addition."""

    stage_batch: int

    def has_more_epochs(self) -> bool:
        """Whether the stage's loaders are gone through more than once."""


class _PoolRecord:
    def __init__(self, minimum: float) -> None:
        self.trend = Trend(minimum)
        self.descriptors = Trend(LEAST_DESCRIPTORS)
        self.copied: list[tuple[int, int, int]] = []  # Batch, step, bytes.
        self.faulted = 0
        self.caches: list[str] | None = None


class WorkerWatch:
    """Watches the workers of one stage. One worker of each loader stands for them all.

    Args:
        minimum: The least growth that counts, in bytes.
        patience: For how many batches growth may go on and still level off.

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

    def check(self, run: WorkerRunView, pools: list[WorkerPool]) -> list[Leak]:
        """Read the workers, and return the leaks that are new or much worse."""
        self.kept_bytes, self.descriptors, self.growing = 0, 0, False
        read_copies = run.stage_batch >= self._copy_due
        leaks = []
        for pool in pools:
            record = self._records.pop(pool.pids[0], None) or _PoolRecord(self._minimum)
            self._records[pool.pids[0]] = record
            leaks.append(self._check_kept(run, pool, record))
            leaks.append(self._check_descriptors(run, pool, record))
            leaks.append(self._check_copied(run, pool, record) if read_copies else None)
        # Copying can be over in a hundred batches, so its readings must come on time.
        self.growing |= 0 < self._copy_due - run.stage_batch <= _COPY_INTERVAL
        while len(self._records) > _MOST_POOLS:
            del self._records[next(iter(self._records))]
        return [leak for leak in leaks if leak is not None]

    def _check_kept(self, run: WorkerRunView, pool: WorkerPool, record: _PoolRecord) -> Leak | None:
        one = anonymous_bytes(pool.pids[0])
        if not one:
            return None
        total = one * len(pool.pids)
        self.kept_bytes += total
        growth = record.trend.add(run.stage_batch, run.step, total)
        self.growing |= growth is not None
        if growth is None:
            return None
        leak = Leak("workers", growth, run.headroom("workers"))
        if not self._is_due("kept", run, pool, leak, self._patience):
            return None
        if record.caches is None:
            record.caches = datasets.caches(pool.dataset)
        # Each worker's heap takes its time to settle, and with many workers that adds up.
        if not record.caches and growth.amount < max(2, len(pool.pids)) * self._minimum:
            return None
        return self._report("kept", leak, messages.worker_caches(record.caches))

    def _check_descriptors(
        self, run: WorkerRunView, pool: WorkerPool, record: _PoolRecord
    ) -> Leak | None:
        count = open_descriptors(pool.pids[0])
        if not count:
            return None
        self.descriptors = max(self.descriptors, count)
        growth = record.descriptors.add(run.stage_batch, run.step, count)
        if growth is None:
            return None
        self.growing = True
        limit = descriptor_limit()  # Each worker inherits it, and has it to itself.
        headroom = None if limit is None else Headroom(limit, limit - count)
        leak = Leak("worker_descriptors", growth, headroom)
        if not self._is_due("descriptors", run, pool, leak, self._patience):
            return None
        return self._report(
            "descriptors", leak, messages.worker_files(datasets.caches(pool.dataset))
        )

    def _check_copied(
        self, run: WorkerRunView, pool: WorkerPool, record: _PoolRecord
    ) -> Leak | None:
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
        leak = Leak("workers", growth, run.headroom("workers"))
        if not self._is_due("copied", run, pool, leak, 0):
            return None
        collection = datasets.largest_collection(pool.dataset)
        if collection is None and (batches < self._patience or sum(rises) < 8 * self._minimum):
            return None
        return self._report("copied", leak, messages.copied_on_write(collection))

    def _is_due(
        self, how: str, run: WorkerRunView, pool: WorkerPool, leak: Leak, patience: int
    ) -> bool:
        growth, headroom = leak.growth, leak.headroom
        if how in self._reported and not is_much_worse(growth, headroom, self._reported[how]):
            return False
        restarts = not pool.persistent and run.has_more_epochs()
        if restarts and fits(growth, headroom, run.batches_to_epoch_end()):
            return False
        return has_lasted(growth, headroom, patience / 2 if run.ending else patience)

    def _report(self, how: str, leak: Leak, cause: str) -> Leak:
        self._reported[how] = replace(leak, culprit=cause, cause=cause)
        return self._reported[how]
