"""Two ways to leave a CUDA device short of memory, on a real card and on the mock alike."""

import ctypes
import gc
from contextlib import contextmanager

import torch

from lightning_memguard.probes.data_cap import cuda_cap
from lightning_memguard.units import MIB
from tests.support import mock_cuda
from tests.support.steps import fit, kinds

CUDA = {"accelerator": "cuda", "devices": 1}
# The events of a run that has lost only time.
_EXACT = {"oom_recovered", "offload_enabled", "recompute_enabled", "notice"}
_PAGE_BYTES = 2 * MIB


def sized(*, real, mock):
    """On a real card a step must dwarf cuBLAS's workspaces. The mock has to be quick.

    There, keep tensors under 1 MiB or over 10 MiB: those in between get segments of 20 MiB.
    """
    return mock if mock_cuda.is_loaded() else real


@contextmanager
def cap(headroom_bytes):
    """A memory fraction, which binds only torch's allocator and leaves the card to others."""
    gc.collect()
    with cuda_cap(int(headroom_bytes)):
        yield


@contextmanager
def ballast(headroom_bytes):
    """A full card: the driver itself refuses, also cuBLAS and cuDNN. Mark the test `whole_card`."""
    gc.collect()
    torch.cuda.empty_cache()
    runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}")
    blocks = []
    try:
        # In parts, since the driver's own tables take some memory for each.
        while (pages := int(torch.cuda.mem_get_info()[0] - headroom_bytes) // _PAGE_BYTES) > 0:
            blocks.append(ctypes.c_void_p())
            size = ctypes.c_size_t(max(pages // 2, 1) * _PAGE_BYTES)
            if runtime.cudaMalloc(ctypes.byref(blocks[-1]), size):
                runtime.cudaGetLastError()  # Or torch would report it at its next kernel.
                break
        yield
    finally:
        for block in blocks:
            runtime.cudaFree(block)


def assert_recovered(guard, *also):
    """Memory ran out, and no event but those named says that the result has changed."""
    assert {"oom_recovered", *also} <= set(kinds(guard)) <= {*_EXACT, *also}, guard.events


def was_split(guard):
    return any("split" in loader.methods for loader in guard._tally.loaders)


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
