"""A limit on live tensor bytes, which is what a real allocator has."""

import math
import weakref

import lightning.pytorch as pl
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class MemoryLimit(TorchDispatchMode):
    """Counts the storages that operators create, and fails the operator that passes the limit.

    Attributes:
        live_bytes: What those storages hold now.
        peak_bytes: The most that they have held.
        failures: How many operators have failed.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __init__(self, limit_bytes=math.inf):
        super().__init__()
        self.limit_bytes, self.live_bytes, self.peak_bytes, self.failures = limit_bytes, 0, 0, 0
        self._storages = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        new = {id(each): each for each in _storages(result) if id(each) not in self._storages}
        for given in _storages((args, kwargs)) if new else ():
            new.pop(id(given), None)
        size = sum(storage.nbytes() for storage in new.values())
        if size and self.live_bytes + size > self.limit_bytes:
            self.failures += 1
            del result, new
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        for key, storage in new.items():
            self._storages[key] = weakref.finalize(storage, self._free, key, storage.nbytes())
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result

    def _free(self, key, size):
        self.live_bytes -= size
        del self._storages[key]


def _storages(tree):
    leaves = (tree,) if type(tree) is torch.Tensor else tree_leaves(tree)
    dense = (t for t in leaves if isinstance(t, torch.Tensor) and t.layout == torch.strided)
    return [tensor.untyped_storage() for tensor in dense]


class LimitedSteps(pl.Callback):
    """Puts a fresh `MemoryLimit` around each step of a Trainer, from batch number `start` on.

    The optimizer's update is left out, except under manual optimization.
    """

    def __init__(self, limit_bytes=math.inf, start=0):
        self.limit_bytes, self.start, self.batches = limit_bytes, start, 0
        self.peak_bytes = self.failures = 0
        self._limit = None

    def _enter(self, *_, **__):
        is_due, self.batches = self.batches >= self.start, self.batches + 1
        self._limit = MemoryLimit(self.limit_bytes if is_due else math.inf).__enter__()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if module.automatic_optimization and self._limit is not None:
            self._limit.limit_bytes = math.inf

    def _leave(self, *_, **__):
        limit, self._limit = self._limit, None
        if limit is not None:
            limit.__exit__(None, None, None)
            self.peak_bytes = max(self.peak_bytes, limit.peak_bytes)
            self.failures += limit.failures

    on_train_batch_start = on_validation_batch_start = _enter
    on_train_batch_end = on_validation_batch_end = on_exception = _leave
