"""A `cuda` device for the CPU build of torch: host memory, a capped allocator, CPU kernels.

It has `cuda:0` tensors, real `OutOfMemoryError`s, autograd's device thread, CUDA's autocast rules,
fused dropout, foreach optimizers and errors on mixed devices. It has no streams, caching, Philox,
TF32, cuDNN, sparse tensors or NCCL, so it is no evidence for those. An operator's temporaries stay
on the host: only its results count.

There are two ways in:

- `pytest --simulated-cuda` runs the whole session on it. `quiet_trainer` then defaults to it and
  tests marked `gpu` run, but those marked `real_gpu` or `cpu_only` are skipped.
- `isolation.run_on_simulated_cuda(function)` runs one function on it, from any session.

Either way::

    memory = simulated_cuda.memory()
    with memory.capped(memory.used_bytes + 2**20):
        ...
    with memory.failing_at(3):
        ...
    memory.peak_bytes, memory.failures

This module must not import torch, since the device is loaded first.
"""

import ctypes
import sys
from contextlib import contextmanager

from tests.support.simulated_cuda.build import library, why_unavailable

__all__ = ["Memory", "is_loaded", "library", "load", "memory", "why_unavailable"]

_memory = None


class Memory(ctypes.Structure):
    """The allocator's live counters, laid out as in memory.h.

    Attributes:
        used_bytes: Held by live tensors, each rounded up to 512 bytes.
        peak_bytes: The most that was used since `reset_peak`.
        limit_bytes: An allocation that would take `used_bytes` past this fails.
        total_bytes: The size of the card.
        allocations: How many were asked for, failed ones included.
        failures: How many of them failed.
        synchronizations: How often the host would have waited for a real device.
        kernels: Operators and copies that were run.
    """

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "used_bytes",
            "peak_bytes",
            "limit_bytes",
            "total_bytes",
            "allocations",
            "_failing_allocation",
            "failures",
            "synchronizations",
            "kernels",
        )
    )

    def reset_peak(self):
        self.peak_bytes = self.used_bytes

    @contextmanager
    def capped(self, limit_bytes):
        """Let all live tensors together, also those from before, take at most this much."""
        before, self.limit_bytes = self.limit_bytes, int(limit_bytes)
        try:
            yield
        finally:
            self.limit_bytes = before

    @contextmanager
    def failing_at(self, n):
        """Fail the n-th allocation from now, once. The next one is the first."""
        self._failing_allocation = self.allocations + n
        try:
            yield
        finally:
            self._failing_allocation = 0


def load():
    """Give this process the device, for good."""
    global _memory
    if is_loaded():
        return
    if "torch" in sys.modules:
        raise RuntimeError("the simulated CUDA device must be loaded before torch")
    device = ctypes.CDLL(str(library()), ctypes.RTLD_GLOBAL)
    _memory = Memory.in_dll(device, "simulated_memory")

    from tests.support.simulated_cuda import bindings

    bindings.install(_memory)


def is_loaded():
    return _memory is not None


def memory():
    if not is_loaded():
        raise RuntimeError("this process has no simulated CUDA device")
    return _memory
