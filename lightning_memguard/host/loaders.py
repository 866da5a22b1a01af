"""What DataLoaders' workers and prefetch queues take, how to lower that, and why a worker died."""

import contextlib
import signal
import time
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_memguard._compat.workers import ResizedLoader, batches_in_flight, why_fixed
from lightning_memguard.diagnosis.advice import host as advice
from lightning_memguard.host.pressure import describe_holders, describe_use
from lightning_memguard.probes.host import HostReading
from lightning_memguard.probes.prefetch import loaders_with_workers, nth_loader, prefetches
from lightning_memguard.probes.process import SharedMemory
from lightning_memguard.units import format_bytes

_REMEASURE_S = 5.0
_SIGKILL, _SIGBUS = 9, getattr(signal, "SIGBUS", 7)  # Windows has neither name.


class PrefetchQueues:
    """What the current loaders' queues take when full. ``shared`` is from before any worker."""

    total_bytes = 0

    def __init__(self, shared: SharedMemory | None) -> None:
        self._free_bytes = shared.total_bytes - shared.used_bytes if shared else None
        self._measured: object = None

    def measure(self, trainer: Trainer, batch: object, dataloader_idx: int) -> None:
        """Size the queues by a batch: a loader's first, and a later one now and then."""
        now = trainer.state.stage, dataloader_idx, time.monotonic() // _REMEASURE_S
        if now != self._measured:
            self._measured, loaders = now, _current_loaders(trainer)
            loaders = loaders if trainer.training else nth_loader(loaders, dataloader_idx)
            self._queues = sorted(prefetches(loaders, batch), key=lambda each: -each.total_bytes)
            self.total_bytes = sum(queue.total_bytes for queue in self._queues)

    def shortfall(self, shared: SharedMemory | None, ranks: int) -> str | None:
        """A warning, if shared memory is too small for this machine's ranks, or nearly full."""
        if not self.total_bytes or shared is None or self._free_bytes is None:
            return None
        if self.total_bytes * ranks > self._free_bytes:
            queue, on_ranks = self._queues[0], f" on each of {ranks} ranks" if ranks > 1 else ""
            text = (
                f"batches of {format_bytes(queue.batch_bytes)} with num_workers="
                f"{queue.num_workers}, prefetch_factor={queue.prefetch_factor}{on_ranks} can take "
                f"{format_bytes(self.total_bytes * ranks)} of shared memory, and /dev/shm has "
                f"{format_bytes(self._free_bytes)} for them."
            )
        elif shared.used_bytes >= 0.9 * shared.total_bytes:
            text = f"shared memory is low.{describe_shared(shared)}"
        else:
            return None
        return f"{text} When it is full, workers die or hang.\n  {advice.MORE_SHARED_MEMORY}"


class LoaderReducer:
    """Halves the prefetch of a fit's loaders until ``restore``, and their workers if allowed to."""

    def __init__(self, *, fewer_workers: bool) -> None:
        self.fewer_workers, self.is_pending, self._halvings = fewer_workers, False, 0
        self._resized: dict[int, ResizedLoader] = {}

    def request(self, trainer: Trainer) -> str:
        """Halve from the next epoch on, if any running loader allows it. Says what will happen."""
        fitted = [trainer.train_dataloader, trainer.val_dataloaders]
        loaders = loaders_with_workers(_current_loaders(trainer)) or loaders_with_workers(fitted)
        reasons = list(map(self._obstacle, loaders)) or ["they are no plain DataLoaders"]
        if all(reasons):
            return f"HostGuard leaves the loaders alone: {reasons[0]}."
        self.is_pending = True
        return "The next epoch, if there is one, prefetches fewer batches."

    def start_epoch(self, trainer: Trainer) -> str | None:
        """Make the loaders smaller, reloaded ones too. After a request, says what has changed."""
        is_new, self.is_pending = self.is_pending, False
        self._halvings += is_new
        stages = {"training": trainer.train_dataloader, "validation": trainer.val_dataloaders}
        for key in self._resized.keys() - map(id, loaders_with_workers(stages)):
            self._resized.pop(key).restore()
        changes = []
        for stage, nest in stages.items() if self._halvings else ():
            for loader in (each for each in loaders_with_workers(nest) if not self._obstacle(each)):
                old = loader.num_workers, loader.prefetch_factor
                resized = self._resized.setdefault(id(loader), ResizedLoader(loader))
                # Never to 0 workers: the dataset would then draw from the model's random numbers.
                workers, prefetch = (max(n >> self._halvings, 1) for n in resized.original)
                if (new := (workers if self.fewer_workers else old[0], prefetch)) != old:
                    resized.resize(*new)
                    changes.append(f"the {stage} loader from {old} to {new}")
        if not is_new or not changes:
            return None
        effect = "The samples and their order are unchanged."
        if self.fewer_workers:
            effect = "Random augmentation draws other numbers, and persistent workers start afresh."
        return (
            f"host memory is short, so from epoch {trainer.current_epoch} on HostGuard lowers "
            f"(num_workers, prefetch_factor) of {', and of '.join(changes)}.\n  {effect}"
        )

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


def workers_in_validation(trainer: Trainer) -> int:
    """How many workers will run during the next validation, with training's. 0 if it has none."""
    loaders = loaders_with_workers(trainer.val_dataloaders)
    if not loaders or not trainer.training or not trainer.enable_validation:
        return 0
    # Validation's loaders run one after the other, and only persistent workers outlast their turn.
    count = max((each.num_workers for each in loaders if not each.persistent_workers), default=0)
    count += sum(each.num_workers for each in loaders if each.persistent_workers)
    return count + sum(each.num_workers for each in loaders_with_workers(trainer.train_dataloader))


def describe_shared(shared: SharedMemory | None) -> str:
    """A sentence to append, if there is a ``/dev/shm``."""
    if shared is None:
        return ""
    used, total = format_bytes(shared.used_bytes), format_bytes(shared.total_bytes)
    return f" /dev/shm has {used} of {total} in use."


def describe_death(exit_code: int | None, last: HostReading, age_s: float, oom_killed: bool) -> str:
    """How a worker ended, the likely cause, and the last readings."""
    how = "died" if exit_code is None else f"exited with code {exit_code}"
    if exit_code is not None and exit_code < 0:
        # In torch's words, which `explain` reads. torch has them only if SIGCHLD reached it.
        how = f"was killed by signal: {signal.strsignal(-exit_code)}"
    cause, cure = "The likely cause is the kernel's OOM killer.", advice.KILLED_WORKER
    if exit_code == -_SIGBUS:
        cause = "The likely cause is that shared memory ran out, or that a mapped file shrank."
        cure = advice.MORE_SHARED_MEMORY
    elif exit_code not in (None, -_SIGKILL):
        cause = "The likely cause is no lack of memory, but the dataset's code or another process."
        cure = "Try num_workers=0."
    elif oom_killed:
        cause = "The kernel's OOM killer ended it: the job's cgroup counted a kill."
    elif last.fullest.fraction < 0.8:
        cause = "The usual cause is the OOM killer, but memory was not short when last read."
        cure = "One huge sample can fill it at once. `dmesg` lists the kernel's kills."
    return (
        f"a DataLoader worker {how}. {cause} {cure}\n  Last readings, {age_s:.1f} s earlier: host "
        f"memory at {describe_use(last.fullest)}. {describe_holders(last)}"
    ) + describe_shared(last.shared)


def _current_loaders(trainer: Trainer) -> object:
    if trainer.training:
        return trainer.train_dataloader
    if trainer.predicting:
        return trainer.predict_dataloaders
    return trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
