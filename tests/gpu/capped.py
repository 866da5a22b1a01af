"""Two ways to leave a CUDA device short of memory, on a real card and on the mock alike."""

import gc
from contextlib import contextmanager

import torch

from lightning_memguard.probes.data_cap import cuda_ballast, cuda_cap
from tests.support import mock_cuda
from tests.support.steps import fit

CUDA = {"accelerator": "cuda", "devices": 1}


def sized(*, real, mock):
    """On a real card a step must dwarf cuBLAS's workspaces. The mock has to be quick.

    There, keep tensors under 1 MiB or over 10 MiB: those in between get segments of 20 MiB.
    """
    return mock if mock_cuda.is_loaded() else real


@contextmanager
def cap(headroom_bytes):
    """A memory fraction. It also counts overflow memory, which therefore cannot help."""
    gc.collect()
    with cuda_cap(int(headroom_bytes)):
        yield


@contextmanager
def ballast(headroom_bytes):
    """A full card, where overflow memory can help. No other test can use the card meanwhile."""
    gc.collect()
    with cuda_ballast(int(headroom_bytes)):
        yield


def free_and_capped(make, data, guard, *callbacks, share=0.5, limit=cap, **options):
    """Fit `make()` freely, then another under `guard` with a share of the first one's peak."""
    free, model = make(), make()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fit(free, data, *callbacks, **CUDA, **options)
    with limit(share * (torch.cuda.max_memory_allocated() - before)):
        fit(model, data, guard, *callbacks, **CUDA, **options)
    return free, model
