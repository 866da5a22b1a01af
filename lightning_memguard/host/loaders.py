"""Estimates what the DataLoaders' prefetch queues take, and lowers their workers and prefetch."""

import contextlib
import time
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_memguard._compat.workers import ResizedLoader, batches_in_flight, why_fixed
from lightning_memguard.host import messages
from lightning_memguard.probes.prefetch import (
    Prefetch,
    loaders_with_workers,
    nth_loader,
    prefetches,
)
from lightning_memguard.probes.process import SharedMemory
from lightning_memguard.probes.workers import worker_pids

_REMEASURE_S = 5.0


class PrefetchQueues:
    """The batches that wait in the current loaders. ``shared`` is from before any worker."""

    def __init__(self, shared: SharedMemory | None) -> None:
        self._free_bytes = shared.total_bytes - shared.used_bytes if shared else None
        self._queues: list[Prefetch] = []
        self._source: object = None
        self._measured_at = 0.0

    @property
    def total_bytes(self) -> int:
        """What the queues take when they are full."""
        return sum(queue.total_bytes for queue in self._queues)

    def measure(self, trainer: Trainer, batch: object, dataloader_idx: int) -> None:
        """Size the queues by a batch: a loader's first, and a later one now and then."""
        source, now = (trainer.state.stage, dataloader_idx), time.monotonic()
        if source != self._source or now - self._measured_at >= _REMEASURE_S:
            self._source, self._measured_at = source, now
            loaders = _current_loaders(trainer)
            if not trainer.training:
                loaders = nth_loader(loaders, dataloader_idx)
            self._queues = list(prefetches(loaders, batch))

    def shortfall(self, shared: SharedMemory | None, local_ranks: int) -> str | None:
        """A warning, if shared memory is too small for the queues or nearly full."""
        if not self.total_bytes or shared is None or self._free_bytes is None:
            return None
        needed = self.total_bytes * local_ranks
        if needed > self._free_bytes:
            queue = max(self._queues, key=lambda queue: queue.total_bytes)
            settings = f"num_workers={queue.num_workers}, prefetch_factor={queue.prefetch_factor}"
            return messages.describe_shortfall(
                queue.batch_bytes, needed, self._free_bytes, settings, local_ranks
            )
        if shared.used_bytes >= 0.9 * shared.total_bytes:
            return messages.describe_full(shared)
        return None


class LoaderReducer:
    """Halves the prefetch of a fit's loaders until ``restore``, and their workers if allowed to.

    Each worker has generators and state of its own, so only a lower prefetch keeps the samples.
    """

    def __init__(self, *, fewer_workers: bool) -> None:
        self.fewer_workers = fewer_workers
        self._resized: dict[int, ResizedLoader] = {}
        self._halvings = 0

    def obstacle(self, trainer: Trainer) -> str | None:
        """Why the loaders that are running cannot be made smaller, if none of them can."""
        loaders = loaders_with_workers(_current_loaders(trainer)) or loaders_with_workers(
            [trainer.train_dataloader, trainer.val_dataloaders]
        )
        reasons = [self._obstacle(loader) for loader in loaders]
        if not reasons:
            return "they do not belong to a plain DataLoader"
        return reasons[0] if all(reasons) else None

    def start_epoch(self, trainer: Trainer, *, halve: bool) -> list[str]:
        """Make the loaders smaller, reloaded ones too. Returns the changes if told to halve."""
        self._halvings += halve
        if not self._halvings:
            return []
        stages = {"training": trainer.train_dataloader, "validation": trainer.val_dataloaders}
        loaders = {
            id(loader): (stage, loader)
            for stage, nest in reversed(stages.items())
            for loader in loaders_with_workers(nest)
        }
        for key in self._resized.keys() - loaders.keys():
            self._resized.pop(key).restore()
        changes = []
        for key, (stage, loader) in reversed(loaders.items()):
            halvings = halve if key in self._resized else self._halvings
            if halvings and self._obstacle(loader) is None:
                workers, prefetch = loader.num_workers, loader.prefetch_factor or 1
                resized = self._resized.setdefault(key, ResizedLoader(loader))
                # Never to 0: the dataset would then draw from the model's random numbers.
                fewer = max(workers >> halvings, 1) if self.fewer_workers else workers
                resized.resize(fewer, max(prefetch >> halvings, 1))
                changes.append(
                    f"the {stage} loader from num_workers={workers}, prefetch_factor={prefetch} "
                    f"to {loader.num_workers} and {loader.prefetch_factor}"
                )
        return changes if halve else []

    def restore(self) -> None:
        """Put every loader back, even if a worker's death interrupts one."""
        with contextlib.ExitStack() as stack:
            while self._resized:
                stack.callback(self._resized.popitem()[1].restore)

    def _obstacle(self, loader: DataLoader[Any]) -> str | None:
        if not self.fewer_workers and (loader.persistent_workers or loader.prefetch_factor == 1):
            return why_fixed(loader) or "new workers draw other samples; reduce_workers allows that"
        if batches_in_flight(loader) == 1:
            return "it has one worker and one prefetched batch, and no worker changes random draws"
        return why_fixed(loader)


def joining_workers(trainer: Trainer) -> tuple[int, int]:
    """The workers that run now, and how many more the next validation will start beside them."""
    loaders = loaders_with_workers(trainer.val_dataloaders)
    if not loaders or not trainer.training or not trainer.enable_validation:
        return 0, 0
    # Validation's loaders run one after the other, and only persistent workers outlast their turn.
    needed = max((each.num_workers for each in loaders if not each.persistent_workers), default=0)
    needed += sum(each.num_workers for each in loaders if each.persistent_workers)
    needed += sum(each.num_workers for each in loaders_with_workers(trainer.train_dataloader))
    running = len(worker_pids())
    return running, max(0, needed - running) if running else 0


def _current_loaders(trainer: Trainer) -> object:
    if trainer.training:
        return trainer.train_dataloader
    if trainer.predicting:
        return trainer.predict_dataloaders
    return trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
