"""Dispatch modes that measure a step's memory, or make it run out."""

import os
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_memguard._compat.dispatch import tensors_in
from lightning_memguard.probes.data_cap import data_bytes


def out_of_memory(size):
    return torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")


class Meter(TorchDispatchMode):
    """Counts the live bytes that operators return. One that passes the cap runs, then fails."""

    def __init__(self, cap=float("inf")):
        super().__init__()
        self.cap, self.peak, self._live = cap, 0, weakref.WeakKeyDictionary()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        old = {tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
        new = {tensor.untyped_storage() for tensor in tensors_in(result)} - old
        size = sum(storage.nbytes() for storage in new)
        if (total := sum(self._live.values()) + size) > self.cap and size:
            raise out_of_memory(size)
        self._live.update({storage: storage.nbytes() for storage in new})
        self.peak = max(self.peak, total)
        return result


class FailsAfter(TorchDispatchMode):
    """Lets the operator of this name run, and then fails it, so many times."""

    def __init__(self, name, times=1, error=None):
        super().__init__()
        self.name, self.times, self.error, self.calls = name, times, error, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ == self.name:
            self.calls += 1
            if self.calls <= self.times:
                raise self.error or out_of_memory(1)
        return result


class DataPeak(TorchDispatchMode):
    """The most that counted against `RLIMIT_DATA` after any operator, above the start."""

    def __enter__(self):
        self._start, self.peak = data_bytes(), 0
        return super().__enter__()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.peak = max(self.peak, data_bytes() - self._start)
        return result


def files_open_in(folder, pid="self"):
    """Also those that have no name."""
    links = [os.path.realpath(entry) for entry in os.scandir(f"/proc/{pid}/fd")]
    return [link for link in links if link.startswith(f"{folder}/")]
