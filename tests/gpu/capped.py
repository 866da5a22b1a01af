"""Fits a model on CUDA with and without a cap on the allocator."""

import gc
from contextlib import contextmanager

import torch

from lightning_memguard.probes.data_cap import cuda_cap
from tests.support import simulated_cuda
from tests.support.steps import fit

CUDA = {"accelerator": "cuda", "devices": 1}


def sized(*, real, simulated):
    """On a real card a step must dwarf cuBLAS's workspaces and the allocator's 20 MiB segments."""
    return simulated if simulated_cuda.is_loaded() else real


@contextmanager
def cap(headroom_bytes):
    gc.collect()
    with cuda_cap(int(headroom_bytes)):
        yield


def free_and_capped(make, data, guard, *callbacks, share=0.5, **options):
    """Fit `make()` freely, then another under `guard` with a share of the first one's peak."""
    free, model = make(), make()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fit(free, data, *callbacks, **CUDA, **options)
    with cap(share * (torch.cuda.max_memory_allocated() - before)):
        fit(model, data, guard, *callbacks, **CUDA, **options)
    return free, model
