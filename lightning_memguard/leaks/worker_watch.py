"""Decides when DataLoader workers leak: by keeping things, or by copying their parent's pages."""

from itertools import pairwise
from typing import Protocol

from lightning_memguard._compat.running_loop import Crew
from lightning_memguard.leaks import datasets, messages
from lightning_memguard.leaks.trend import Growth, Trend
from lightning_memguard.leaks.watch import Leak, Scene, fits, is_much_worse, is_ripe
from lightning_memguard.probes.heap import anonymous_bytes, faulted_bytes, inherited_bytes

_MOST_CREWS = 16
_COPY_INTERVAL = 32


class WorkerScene(Scene, Protocol):
    """A scene with workers."""

    stage_batch: int

    def has_more_epochs(self) -> bool:
        """Whether the stage's loaders are gone through more than once."""


class _CrewRecord:
    def __init__(self, minimum: float) -> None:
        self.trend = Trend(minimum)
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
        growing: Whether they are gaining now.
    """

    def __init__(self, minimum: float, patience: int) -> None:
        self._minimum, self._patience = minimum, patience
        self._records: dict[int, _CrewRecord] = {}
        self._reported: dict[str, Leak] = {}
        self._copy_due = 2
        self.kept_bytes = 0
        self.growing = False

    def check(self, scene: WorkerScene, crews: list[Crew]) -> list[Leak]:
        """Read the workers, and return the leaks that are new or much worse."""
        self.kept_bytes, self.growing = 0, False
        read_copies = scene.stage_batch >= self._copy_due
        leaks = []
        for crew in crews:
            record = self._records.pop(crew.pids[0], None) or _CrewRecord(self._minimum)
            self._records[crew.pids[0]] = record
            leaks.append(self._check_kept(scene, crew, record))
            leaks.append(self._check_copied(scene, crew, record) if read_copies else None)
        # Copying can be over in a hundred batches, so its readings must come on time.
        self.growing |= 0 < self._copy_due - scene.stage_batch <= _COPY_INTERVAL
        while len(self._records) > _MOST_CREWS:
            del self._records[next(iter(self._records))]
        return [leak for leak in leaks if leak is not None]

    def _check_kept(self, scene: WorkerScene, crew: Crew, record: _CrewRecord) -> Leak | None:
        one = anonymous_bytes(crew.pids[0])
        if not one:
            return None
        total = one * len(crew.pids)
        self.kept_bytes += total
        growth = record.trend.add(scene.stage_batch, scene.step, total)
        self.growing |= growth is not None
        if growth is None or not self._is_due("kept", scene, crew, growth, self._patience):
            return None
        if record.caches is None:
            record.caches = datasets.caches(crew.dataset)
        # Each worker's heap takes its time to settle, and with many workers that adds up.
        if not record.caches and growth.amount < max(2, len(crew.pids)) * self._minimum:
            return None
        return self._report("kept", scene, growth, messages.worker_caches(record.caches))

    def _check_copied(self, scene: WorkerScene, crew: Crew, record: _CrewRecord) -> Leak | None:
        # The reading takes milliseconds. So it waits for enough page faults, and comes ever more
        # rarely unless they turn out to be copies.
        faulted = (faulted_bytes(crew.pids[0]) or 0) * len(crew.pids)
        record.faulted = record.faulted or faulted
        if faulted - record.faulted < self._minimum / 8:
            return None
        record.faulted = faulted
        if self._copy_due <= scene.stage_batch:
            self._copy_due = scene.stage_batch * 16
        inherited = inherited_bytes(crew.pids[0])
        if inherited is None or inherited < self._minimum / len(crew.pids):
            return None
        now, readings = scene.stage_batch, record.copied
        readings.append((now, scene.step, -inherited * len(crew.pids)))
        rises = [later[2] - earlier[2] for earlier, later in pairwise(readings)]
        if rises and rises[-1] < self._minimum / 32:
            del readings[:-1]
            return None
        # A new crew's first reading earns a second only early in the run.
        if rises or now < self._patience:
            self._copy_due = now + max(_COPY_INTERVAL, now // 8)
        # Copying always slows, as fewer pages are left to copy. So it only has to be no jump.
        if len(rises) < 3 or sum(rises) < self._minimum or max(rises) > 0.8 * sum(rises):
            return None
        batches = now - readings[0][0]
        pace = (scene.step - readings[0][1]) / batches
        window = now - readings[-2][0]
        growth = Growth(rises[-1] / window, sum(rises), batches, readings[0][1], pace, window)
        if not self._is_due("copied", scene, crew, growth, 0):
            return None
        collection = datasets.largest_collection(crew.dataset)
        if collection is None and (batches < self._patience or sum(rises) < 8 * self._minimum):
            return None
        return self._report("copied", scene, growth, messages.copied_on_write(collection))

    def _is_due(
        self, how: str, scene: WorkerScene, crew: Crew, growth: Growth, patience: int
    ) -> bool:
        room = scene.room("workers")
        if how in self._reported and not is_much_worse(growth, room, self._reported[how]):
            return False
        restarts = not crew.persistent and scene.has_more_epochs()
        if restarts and fits(growth, room, scene.batches_to_epoch_end()):
            return False
        return is_ripe(growth, room, patience / 2 if scene.ending else patience)

    def _report(self, how: str, scene: WorkerScene, growth: Growth, cause: str) -> Leak:
        self._reported[how] = Leak("workers", growth, scene.room("workers"), cause, cause)
        return self._reported[how]
