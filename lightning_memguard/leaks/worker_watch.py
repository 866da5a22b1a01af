"""Decides when DataLoader workers leak: memory, descriptors, or copies of their parent's pages."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from lightning_memguard._compat.running_loop import WorkerPool
from lightning_memguard.diagnosis.advice.leaks import IN_WORKERS
from lightning_memguard.leaks import code_reading, messages
from lightning_memguard.leaks.trainer_view import TrainerView
from lightning_memguard.leaks.trend import Growth, Leak, Trend
from lightning_memguard.probes import process

LEAST_DESCRIPTORS = 64
_MOST_POOLS, _COPY_INTERVAL = 16, 32


class _PoolRecord:
    def __init__(self, minimum: float) -> None:
        self.memory, self.descriptors, self.faulted = Trend(minimum), Trend(LEAST_DESCRIPTORS), 0
        self.copied: list[tuple[int, int, int]] = []  # Batch, step, bytes.
        self.caches: str | None = None


class WorkerWatch:
    """Watches the workers of one stage. One worker of each loader stands for them all."""

    def __init__(self, minimum: float, patience: int) -> None:
        self._minimum, self._patience, self._copy_due = minimum, patience, 2
        self._records: dict[int, _PoolRecord] = {}
        self._reported: dict[str, Leak] = {}

    def check(self, run: TrainerView, pools: list[WorkerPool]) -> Iterator[Leak]:
        """The leaks that are new or much worse. The attributes then have the readings."""
        self.kept_bytes, self.descriptors, self.growing = 0, 0, False
        reads_copies = run.stage_batch >= self._copy_due
        for pool in pools:
            record = self._records.pop(pool.pids[0], None) or _PoolRecord(self._minimum)
            self._records = dict([*self._records.items(), (pool.pids[0], record)][-_MOST_POOLS:])
            for leak in self._growths(run, pool, record, reads_copies):
                if self._is_due(run, pool, leak) and (cause := self._cause(leak, pool, record)):
                    self._reported[leak.culprit] = leak
                    # The workers of two stages can have the same leak, or two different ones.
                    yield replace(leak, culprit=cause, cause=cause)
        # Copying can be over in a hundred batches, so its readings must come on time.
        self.growing |= 0 < self._copy_due - run.stage_batch <= _COPY_INTERVAL

    def _growths(
        self, run: TrainerView, pool: WorkerPool, record: _PoolRecord, reads_copies: bool
    ) -> Iterator[Leak]:
        total = (process.anonymous_bytes(pool.pids[0]) or 0) * len(pool.pids)
        count = process.open_descriptors(pool.pids[0]) or 0
        self.kept_bytes, self.descriptors = self.kept_bytes + total, max(self.descriptors, count)
        if total and (growth := record.memory.add(run.stage_batch, run.step, total)):
            self.growing = True
            yield Leak("workers", growth, *run.headroom("workers"), "cache")
        if count and (growth := record.descriptors.add(run.stage_batch, run.step, count)):
            self.growing, limit = True, run.headroom("descriptors")[0]  # Each worker has its own.
            yield Leak("worker_files", growth, limit, limit - count, "files")
        if reads_copies and (growth := self._copying(run, pool, record)):
            yield Leak("workers", growth, *run.headroom("workers"), "copy-on-write")

    def _copying(self, run: TrainerView, pool: WorkerPool, record: _PoolRecord) -> Growth | None:
        # Reading smaps takes milliseconds. So wait for enough page faults, and back off unless
        # they turn out to be copy-on-write.
        now, readings = run.stage_batch, record.copied
        faulted = (process.faulted_bytes(pool.pids[0]) or 0) * len(pool.pids)
        record.faulted = record.faulted or faulted
        if faulted - record.faulted < self._minimum / 8:
            return None
        record.faulted = faulted
        if self._copy_due <= now:
            self._copy_due = 16 * now
        inherited = (process.inherited_bytes(pool.pids[0]) or 0) * len(pool.pids)
        if inherited < self._minimum:
            return None
        readings.append((now, run.step, -inherited))
        rises = [later[2] - earlier[2] for earlier, later in pairwise(readings)]
        if rises and rises[-1] < self._minimum / 32:
            del readings[:-1]
            return None
        # Workers restart each epoch, so follow up on a first reading only early in the run.
        if rises or now < self._patience:
            self._copy_due = now + max(_COPY_INTERVAL, now // 8)
        # Copying always slows, as fewer pages are left. So ask only that it was not one jump.
        if len(rises) < 3 or sum(rises) < self._minimum or max(rises) > 0.8 * sum(rises):
            return None
        (start, step, _), window = readings[0], now - readings[-2][0]
        pace = (run.step - step) / (now - start)
        return Growth(rises[-1] / window, sum(rises), now - start, step, pace, window)

    def _is_due(self, run: TrainerView, pool: WorkerPool, leak: Leak) -> bool:
        restarts = not pool.persistent and run.has_more_epochs()
        if restarts and leak.fits(run.batches_to_epoch_end()):
            return False
        patience = 0 if leak.culprit == "copy-on-write" else self._patience
        has_lasted = leak.has_lasted(patience / 2 if run.ending else patience)
        return has_lasted and leak.is_much_worse(self._reported.get(leak.culprit))

    def _cause(self, leak: Leak, pool: WorkerPool, record: _PoolRecord) -> str | None:
        """What to tell the user, unless the growth is too small for one that nothing explains."""
        growth, cure = leak.growth, IN_WORKERS[leak.culprit]
        if leak.culprit == "copy-on-write":
            cure = f"every forked worker copy its parent's pages (copy-on-write). {cure}"
            if found := code_reading.largest_collection(pool.dataset):
                return f"{found[1]} holds {found[0]:,} Python objects. Reading them makes {cure}"
            matters = growth.batches >= self._patience and growth.amount >= 8 * self._minimum
            return f"Something other than the dataset's objects makes {cure}" if matters else None
        if record.caches is None:
            record.caches = " and ".join(code_reading.dataset_caches(pool.dataset)[:3])
        if record.caches:
            return f"In every worker, fetching a sample adds to {record.caches}. {cure}"
        if leak.culprit == "files":
            return f"The dataset, a transform or collate_fn leaves files or sockets open. {cure}"
        # Each worker's heap takes its time to settle, and with many workers that adds up.
        matters = growth.amount >= max(2, len(pool.pids)) * self._minimum
        return messages.unexplained("workers") if matters else None
