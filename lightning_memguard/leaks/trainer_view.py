"""Reads a running Trainer for leak detection: its resources, its limits and its objects."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from lightning.pytorch import Trainer

from lightning_memguard._compat import running_loop
from lightning_memguard._compat.steps import logged_step
from lightning_memguard.leaks import code_reading, objects
from lightning_memguard.leaks.holders import HeapSnapshot, Holder, take_snapshot
from lightning_memguard.leaks.trend import Resource
from lightning_memguard.probes import process
from lightning_memguard.probes.allocator import device_memory, pinned_bytes
from lightning_memguard.probes.host import HostProbe
from lightning_memguard.probes.overflow import overflow_bytes

_STAGE_NAMES = {"train": "training", "sanity_check": "sanity_val", "validate": "val"}


@dataclass
class TrainerView:
    """The run at the end of one batch.

    Attributes:
        batch: The batches so far, of all stages. ``stage_batch`` counts training or else the rest.
        epoch_start: The value of ``batch`` when the epoch began; in a fit, the training epoch.
        done: The batches so far in this stage's epoch.
        ending: Whether training is over.
        own_limit_bytes: Gives the limit that the user set on this process and its workers.
    """

    trainer: Trainer
    batch: int
    stage_batch: int
    epoch_start: int
    previous_epoch_start: int
    done: int
    ending: bool
    own_limit_bytes: Callable[[], int | None]

    def __post_init__(self) -> None:
        self.stage = getattr(self.trainer.state.stage, "value", "")
        self.step, self._device = logged_step(self.trainer), self.trainer.strategy.root_device

    def read(self, resource: Resource) -> float | None:
        """How much is in use, in overflow memory too. ``free_heap`` adds what malloc keeps."""
        if resource in ("host", "free_heap"):
            freed = (process.free_heap_bytes() or 0) if resource == "host" else 0
            # The kernel lists pinned memory as shared, so it is not in the anonymous memory.
            others = pinned_bytes() + overflow_bytes(torch.device("cpu"))
            return (process.anonymous_bytes() or 0) - freed + others
        if resource == "children":
            return len(other_children(self.trainer))
        if (used := self._use(resource)[0]) is not None and resource == "device":
            return used + overflow_bytes(self._device)
        return used

    def headroom(self, resource: Resource) -> tuple[float, float]:
        """The resource's limit and what is free under it. Both are infinite if unknown."""
        if resource in ("descriptors", "shared", "device"):
            used, limit = self._use(resource)
            return limit or math.inf, (limit or math.inf) - (used or 0)
        # A ulimit binds each process alone, so this one's says nothing about the others.
        free, limit = min(
            (each.limit_bytes - each.used_bytes, each.limit_bytes)
            for each in HostProbe(self.own_limit_bytes()).read().limits
            if resource in ("host", "free_heap") or not each.is_per_process
        )
        if resource != "children":
            return limit, free
        pids = sorted(other_children(self.trainer))
        size = memory_share_bytes(pids[-4:])  # As many as fit, if each is like the newest few.
        more = free / size * len(pids[-4:]) if size else math.inf
        return len(pids) + more, more

    def take_snapshot(self, earlier: HeapSnapshot | None) -> HeapSnapshot:
        predictions = self.trainer.predict_loop.predictions if self.stage == "predict" else None
        owners = [*self._hook_owners, *self._datasets]
        return take_snapshot(owners, last=self.trainer, predictions=predictions, earlier=earlier)

    def records_operators(self) -> bool:
        """Whether the Trainer runs torch's profiler, whose records no Python object shows."""
        profiler = self.trainer.profiler  # type: ignore[attr-defined]
        return any(cls.__name__ == "PyTorchProfiler" for cls in type(profiler).__mro__)

    def batches_to_epoch_end(self) -> float | None:
        """The batches left in this stage's epoch, or until ``max_steps`` if that comes first."""
        left = 0 if self.ending else min(self._left_in_epoch(), self._left_to_max_steps())
        return None if left == math.inf else max(0, left)

    def has_more_epochs(self) -> bool:
        """Whether the stage's loaders are gone through more than once."""
        trainer = self.trainer
        if trainer.state.fn != "fit":
            return False
        if self.stage != "train" or self.stage_batch > self.done:
            return True
        is_last = trainer.max_epochs == trainer.current_epoch + 1
        return not is_last and self._left_in_epoch() < self._left_to_max_steps()

    def is_cleared_each_epoch(self, holder: Holder) -> bool:
        """Whether a holder should stop growing when the epoch ends."""
        if holder.held.kind in ("predictions", "profiler"):
            return False
        if holder.held.kind == "figures":
            return not self._emptied.isdisjoint({"plt", "pyplot"})
        if holder.path[0] in self._dataset_classes:  # A dataset's cache is full after one pass.
            return self.has_more_epochs()
        is_metric = holder.held.kind == "metric"
        unnamed = code_reading.SOME_METRIC if is_metric else code_reading.SOME_CONTAINER
        return not self._emptied.isdisjoint({unnamed, *_attribute_names(holder)})

    def is_cleared_in_steps(self, holder: Holder) -> bool:
        """Whether the steps themselves empty a holder now and then."""
        return not self._flushed.isdisjoint(_attribute_names(holder))

    @cached_property
    def _hook_owners(self) -> list[object]:
        trainer = self.trainer
        found = [trainer.lightning_module, trainer.datamodule, *trainer.callbacks]  # type: ignore[attr-defined]
        return [owner for owner in found if owner is not None]

    @cached_property
    def _datasets(self) -> list[object]:
        read, loaders = objects.AttributeReader(), running_loop.running_loaders(self.trainer)
        found = [read(loader).get("dataset") for loader in loaders]
        # A plain list has no attributes, and is better known by the name that its owner gives it.
        return list({id(each): each for each in found if read(each)}.values())

    @cached_property
    def _dataset_classes(self) -> set[str]:
        return {name for each in self._datasets for name in code_reading.dataset_classes(each)}

    @cached_property
    def _emptied(self) -> set[str]:
        logged = {name.rpartition(".")[2] for name in running_loop.logged_metrics(self.trainer)}
        return logged.union(code_reading.emptied_names(self._hook_owners, each_epoch=True))

    @cached_property
    def _flushed(self) -> set[str]:
        return set(code_reading.emptied_names(self._hook_owners, each_epoch=False))

    def _use(self, resource: Resource) -> tuple[int | None, int | None]:
        """What is in use, and the limit."""
        if resource == "descriptors":
            return process.open_descriptors(), process.descriptor_limit()
        if resource == "shared" and (shared := process.shared_memory()):
            return shared.used_bytes, shared.total_bytes
        if resource == "device" and (memory := device_memory(self._device)):
            return memory.allocated_bytes, memory.limit_bytes
        return None, None

    def _left_in_epoch(self) -> float:
        length = getattr(self.trainer, f"num_{_STAGE_NAMES.get(self.stage, self.stage)}_batches")
        return float(sum(length) if isinstance(length, list) else length) - self.done

    def _left_to_max_steps(self) -> float:
        trainer = self.trainer
        if self.stage != "train" or trainer.max_steps < 0:
            return math.inf
        return (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches


def other_children(trainer: Trainer) -> set[int]:
    """The child processes that do not work for the Trainer's present loaders. Linux only."""
    return (process.child_pids() or set()) - running_loop.loader_worker_pids(trainer)


def memory_share_bytes(pids: Iterable[int]) -> int:
    """The processes' anonymous memory, with each shared page divided among those that map it."""
    return sum((process.anonymous_bytes(n) or 0) - (process.inherited_bytes(n) or 0) for n in pids)


def _attribute_names(holder: Holder) -> list[str]:
    return [part[1:] for part in holder.path if part.startswith(".")]
