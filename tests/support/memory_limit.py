"""A limit on live tensor bytes, which is what a real allocator has."""

import math
import weakref

import lightning.pytorch as pl
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_memguard.probes import overflow


class MemoryLimit(TorchDispatchMode):
    """Counts the storages that operators create, and fails the operator that passes the limit.

    Those in overflow memory do not count. Enter it before `Offloader.watch`, so that it lies below.

    Attributes:
        live_bytes: What those storages hold now.
        peak_bytes: The most that they have held.
        failures: How many operators have failed.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __init__(self, limit_bytes=math.inf, most_failures=math.inf):
        super().__init__()
        self.most_failures = most_failures
        self.limit_bytes, self.peak_bytes, self.failures = limit_bytes, 0, 0
        self._storages, self._dead, self._total_bytes = {}, [], 0

    @property
    def live_bytes(self):
        self._forget_dead()
        if not any(overflow.blocks.values()):
            return self._total_bytes
        known = ((ref(), size) for ref, size in list(self._storages.values()))
        return sum(
            size for each, size in known if each is not None and not overflow.is_in_overflow(each)
        )

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self._forget_dead()
        new = {id(each): each for each in _storages(result) if id(each) not in self._storages}
        for given in _storages((args, kwargs)) if new else ():
            # One that was made in overflow memory counts if it comes back.
            if new.pop(id(given), None) is not None and overflow.is_in_overflow(given):
                self._count(given)
        if not (size := sum(storage.nbytes() for storage in new.values())):
            return result
        if (
            total := self.live_bytes + size
        ) > self.limit_bytes and self.failures < self.most_failures:
            self.failures += 1
            del result, new
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        for storage in new.values():
            self._count(storage)
        self.peak_bytes = max(self.peak_bytes, total)
        return result

    def _count(self, storage):
        # A callback in Python would look like a branch of the step.
        ref = weakref.KeyedRef(storage, self._dead.append, id(storage))
        self._storages[ref.key] = ref, storage.nbytes()
        self._total_bytes += storage.nbytes()

    def _forget_dead(self):
        while self._dead:
            self._total_bytes -= self._storages.pop(self._dead.pop().key)[1]


def _storages(tree):
    leaves = (tree,) if type(tree) is torch.Tensor else tree_leaves(tree)
    dense = (t for t in leaves if isinstance(t, torch.Tensor) and t.layout == torch.strided)
    return [tensor.untyped_storage() for tensor in dense]


class LimitedSteps(pl.Callback):
    """Puts a fresh `MemoryLimit` around each step of a Trainer, from batch number `start` on.

    The optimizer's update is left out, except under manual optimization. After so many `failures`
    the shortage has passed.
    """

    def __init__(self, limit_bytes=math.inf, start=0, failures=math.inf):
        self.most_failures = failures
        self.limit_bytes, self.start, self.batches = limit_bytes, start, 0
        self.peak_bytes = self.failures = 0
        self._limit = None

    def _enter(self, *_, **__):
        is_due, self.batches = self.batches >= self.start, self.batches + 1
        limit_bytes = self.limit_bytes if is_due else math.inf
        self._limit = MemoryLimit(limit_bytes, self.most_failures - self.failures).__enter__()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if module.automatic_optimization and self._limit is not None:
            self._limit.limit_bytes = math.inf

    def _leave(self, *_, **__):
        limit, self._limit = self._limit, None
        if limit is not None:
            limit.__exit__(None, None, None)
            self.peak_bytes = max(self.peak_bytes, limit.peak_bytes)
            self.failures += limit.failures

    on_train_batch_start = on_validation_batch_start = on_predict_batch_start = _enter
    on_train_batch_end = on_validation_batch_end = on_predict_batch_end = on_exception = _leave
