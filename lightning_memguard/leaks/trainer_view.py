"""Reads a running Trainer for leak detection: its resources, its limits and its objects."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from lightning.pytorch import Trainer

from lightning_memguard._compat.running_loop import (
    loader_worker_pids,
    logged_metrics,
    running_loaders,
)
from lightning_memguard.leaks import bytecode, datasets, holders, objects
from lightning_memguard.leaks.holders import HeapSnapshot, Holder
from lightning_memguard.leaks.trend import Resource, ResourceLimit
from lightning_memguard.probes import process
from lightning_memguard.probes.allocator import device_memory, pinned_bytes
from lightning_memguard.probes.host import HostProbe
from lightning_memguard.probes.overflow import overflow_bytes
from lightning_memguard.probes.process import anonymous_bytes, free_heap_bytes, inherited_bytes


@dataclass
class TrainerView:
    """The run at the end of one batch.

    Attributes:
        stage: ``train``, ``validate``, ``test`` or ``predict``.
        batch: The batches so far, of all stages.
        stage_batch: The batches so far, of this stage.
        step: The step on the axis of ``self.log``.
        epoch_start: The value of ``batch`` when the epoch began; in a fit, the training epoch.
        previous_epoch_start: The same for the epoch before.
        done: The batches so far in this stage's epoch.
        ending: Whether training is over.
        own_limit_bytes: Gives the limit that the user set on this process and its workers.
    """

    trainer: Trainer
    stage: str
    batch: int
    stage_batch: int
    step: int
    epoch_start: int
    previous_epoch_start: int
    done: int
    ending: bool
    own_limit_bytes: Callable[[], int | None]

    def read(self, resource: Resource) -> float | None:
        """How much is in use; for ``free_heap``, with what is freed but still resident.

        Overflow memory is included, since a leak goes on there once the limit is reached.
        """
        if resource in ("host", "free_heap"):
            if (resident := anonymous_bytes()) is None:
                return None
            freed = (free_heap_bytes() or 0) if resource == "host" else 0
            # The kernel lists pinned memory as shared, so it is not in the anonymous memory.
            return resident - freed + pinned_bytes() + overflow_bytes(torch.device("cpu"))
        if resource == "children":
            return len(other_children(self.trainer))
        if resource == "descriptors":
            return process.open_descriptors()
        if resource == "shared":
            shared = process.shared_memory()
            return None if shared is None else shared.used_bytes
        device = self.trainer.strategy.root_device
        memory = device_memory(device)
        return None if memory is None else memory.allocated_bytes + overflow_bytes(device)

    def headroom(self, resource: Resource) -> ResourceLimit | None:
        """The resource's limit and what is free under it, if that is known."""
        if resource == "descriptors":
            return ResourceLimit.of(process.descriptor_limit(), process.open_descriptors())
        if resource == "shared":
            shared = process.shared_memory()
            return ResourceLimit.of(shared.total_bytes, shared.used_bytes) if shared else None
        if resource == "device":
            memory = device_memory(self.trainer.strategy.root_device)
            return ResourceLimit.of(memory.limit_bytes, memory.allocated_bytes) if memory else None
        if resource == "children":
            # As many as host memory holds, if each is like the newest few.
            pids = sorted(other_children(self.trainer))
            each = memory_share_bytes(pids[-4:]) / max(1, len(pids[-4:]))
            more = self._host_limit(with_ulimits=False).free / each if each else None
            return None if more is None else ResourceLimit(len(pids) + more, more)
        # A ulimit binds each process alone, so this one's says nothing about the workers.
        return self._host_limit(with_ulimits=resource != "workers")

    def take_snapshot(self, earlier: HeapSnapshot | None) -> HeapSnapshot:
        """What the run's objects hold."""
        predictions = self.trainer.predict_loop.predictions if self.stage == "predict" else None
        owners = [*self._hook_owners, *self._datasets]
        return holders.take_snapshot(
            owners, last=self.trainer, predictions=predictions, earlier=earlier
        )

    def records_operators(self) -> bool:
        """Whether the Trainer runs torch's profiler, whose records no Python object shows."""
        profiler = self.trainer.profiler  # type: ignore[attr-defined]
        return any(cls.__name__ == "PyTorchProfiler" for cls in type(profiler).__mro__)

    def batches_to_epoch_end(self) -> float | None:
        """The batches left in this stage's epoch, or until ``max_steps`` if that comes first."""
        if self.ending:
            return 0
        left = min(self._epoch_length() - self.done, self._batches_to_max_steps())
        return None if left == math.inf else max(0, left)

    def has_more_epochs(self) -> bool:
        """Whether the stage's loaders are gone through more than once."""
        trainer = self.trainer
        if trainer.state.fn != "fit":
            return False
        if self.stage != "train" or self.stage_batch > self.done:
            return True
        is_last = trainer.max_epochs == trainer.current_epoch + 1
        return not is_last and self._epoch_length() - self.done < self._batches_to_max_steps()

    def is_cleared_each_epoch(self, holder: Holder) -> bool:
        """Whether a holder should stop growing when the epoch ends."""
        if holder.held.kind in ("predictions", "profiler"):
            return False
        if holder.held.kind == "figures":
            return not self._emptied.isdisjoint({"plt", "pyplot"})
        # A dataset's cache is full after one pass.
        if holder.path[0] in self._dataset_classes:
            return self.has_more_epochs()
        unnamed = bytecode.SOME_METRIC if holder.in_metric else bytecode.SOME_CONTAINER
        return not self._emptied.isdisjoint({unnamed, *holder.attributes})

    def is_cleared_in_steps(self, holder: Holder) -> bool:
        """Whether the steps themselves empty a holder now and then."""
        return not self._flushed.isdisjoint(holder.attributes)

    @cached_property
    def _hook_owners(self) -> list[object]:
        trainer = self.trainer
        found = [trainer.lightning_module, trainer.datamodule, *trainer.callbacks]  # type: ignore[attr-defined]
        return [owner for owner in found if owner is not None]

    @cached_property
    def _datasets(self) -> list[object]:
        read = objects.AttributeReader()
        found = [read(loader).get("dataset") for loader in running_loaders(self.trainer)]
        # A plain list has no attributes, and is better known by the name that its owner gives it.
        return list({id(each): each for each in found if read(each)}.values())

    @cached_property
    def _dataset_classes(self) -> set[str]:
        return {name for each in self._datasets for name in datasets.class_names(each)}

    @cached_property
    def _emptied(self) -> set[str]:
        logged = {name.rpartition(".")[2] for name in logged_metrics(self.trainer)}
        return bytecode.emptied_each_epoch(self._hook_owners) | logged

    @cached_property
    def _flushed(self) -> set[str]:
        return bytecode.emptied_in_steps(self._hook_owners)

    def _host_limit(self, *, with_ulimits: bool) -> ResourceLimit:
        limits = [
            ResourceLimit(each.limit_bytes, each.limit_bytes - each.used_bytes)
            for each in HostProbe(self.own_limit_bytes()).read().limits
            if with_ulimits or not each.is_per_process
        ]
        return min(limits, key=lambda limit: limit.free)

    def _epoch_length(self) -> float:
        trainer = self.trainer
        if self.stage == "train":
            return trainer.num_training_batches
        kind = (
            "sanity_val"
            if trainer.sanity_checking
            else {"validate": "val"}.get(self.stage, self.stage)
        )
        length: float | list[float] = getattr(trainer, f"num_{kind}_batches")
        return sum(length) if isinstance(length, list) else length

    def _batches_to_max_steps(self) -> float:
        trainer = self.trainer
        if self.stage != "train" or trainer.max_steps < 0:
            return math.inf
        return (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches


def other_children(trainer: Trainer) -> set[int]:
    """The child processes that do not work for the Trainer's present loaders. Linux only."""
    return (process.child_pids() or set()) - loader_worker_pids(trainer)


def memory_share_bytes(pids: Iterable[int]) -> int:
    """The processes' anonymous memory, with each shared page divided among those that map it."""
    return sum((anonymous_bytes(pid) or 0) - (inherited_bytes(pid) or 0) for pid in pids)
