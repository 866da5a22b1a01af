"""Dispatch modes that measure a step's memory, or make it run out."""

import math
import os

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_memguard.offloading.offloader import Offloader
from lightning_memguard.offloading.operators import Call, rule_for
from lightning_memguard.probes.data_cap import data_bytes


def out_of_memory(size):
    return torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")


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


class EverythingMoves(Offloader):
    """A `watch()` in which all tensors of the step move out after each operator."""

    def _run_operator(self, operator, args, kwargs):
        result = super()._run_operator(operator, args, kwargs)
        if rule_for(operator).may_move_others:
            self._placement.free(Call(rule_for(operator), args, kwargs).device, math.inf)
        return result

    def __enter__(self):
        self._watch = self.watch()
        self.usage = self._watch.__enter__()

    def __exit__(self, *error):
        self._watch.__exit__(*error)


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
