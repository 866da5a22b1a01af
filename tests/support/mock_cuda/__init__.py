"""Runs the CUDA build of torch on a machine with no GPU: it finds one card, made of host memory.

Real are torch's caching allocator, with its segments, fragmentation, settings, `MemPool`,
statistics and errors; the pinned allocator; stream and event objects; the generator's seed and
offset; autograd's device thread; autocast; and foreach and fused optimizers.

The runtime, the driver and NVML are mocks, and each operator runs its CPU kernel. A kernel raises
if it gets memory that is neither the card's nor pinned. So this is no evidence for:

- speed, or anything asynchronous: work is done when it is queued;
- a card's bits: TF32, Philox, atomics, cuDNN and fused attention;
- a real peak: there is no context or workspace, and a kernel's temporaries are on the host;
- what a real driver allows, such as how much can be pinned;
- NCCL, several cards or processes, CUDA graphs, Triton, `cudaMallocAsync`, sparse tensors, and
  operators that have no CPU kernel, such as the fused LSTM and GRU cells.

`pytest --mock-cuda` runs the whole session on it. `quiet_trainer` then defaults to it and tests
marked `gpu` run, but those marked `real_gpu` or `cpu_only` are skipped. From any other session,
`isolation.run_on_mock_cuda(function)` runs one function on it.

This module must not import torch, since the mock is loaded first.
"""

import ctypes
import gc
import sys
from contextlib import contextmanager

from tests.support.mock_cuda import build

# These launch no kernel, so torch's own CUDA code runs. So does that of views.
_KEPT = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"}
_KEPT |= {"_efficientzerotensor"}
# These have one kernel for all devices, which would go on to an operator that only CUDA has.
_ADDED = {"convolution", "convolution_backward"}

_card = None


class Card(ctypes.Structure):
    """The mock's live counters and switches, laid out as in card.h.

    Attributes:
        total_bytes: The card's size, 16 GiB. torch reads it once, when CUDA starts.
        used_bytes: What this process has taken from the driver.
        others_bytes: What another process holds. If negative, the driver hands out that much more
            than the card has, as it does on Windows.
        pinned_limit_bytes: Pinning fails once `pinned_bytes` would pass it.
        has_virtual_memory: Set it to 0 for a driver that lacks expandable segments.
        synchronizations: How often the host would have waited for a real card.
        injected_failures: How many errors `tensor_limit` and `failing_at` have raised.
    """

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "total_bytes",
            "used_bytes",
            "others_bytes",
            "pinned_bytes",
            "pinned_limit_bytes",
            "has_virtual_memory",
            "synchronizations",
            "tensor_limit_bytes",
            "tensor_allocations",
            "failing_allocation",
            "injected_failures",
        )
    )


def card():
    if not is_loaded():
        raise RuntimeError("this process has not loaded mock CUDA")
    return _card


def is_loaded():
    return _card is not None


@contextmanager
def headroom(free_bytes):
    """Another process takes the card, but for this one's segments in use and `free_bytes` more.

    The failures are the real allocator's. It takes segments of 2 MiB for tensors of up to 1 MiB,
    and of 20 MiB for those of up to 10 MiB.
    """
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    with _setting("others_bytes", card().total_bytes - card().used_bytes - int(free_bytes)):
        yield


def tensor_limit(limit_bytes):
    """Let all live tensors together, also those from before, take at most this much.

    It is exact at any size, since it ignores segments.
    """
    return _setting("tensor_limit_bytes", int(limit_bytes))


def failing_at(n):
    """Fail the n-th allocation of a tensor from now, once. The next one is the first."""
    return _setting("failing_allocation", card().tensor_allocations + n)


@contextmanager
def _setting(name, value):
    before = getattr(card(), name)
    setattr(card(), name, value)
    try:
        yield
    finally:
        setattr(card(), name, before)


def load():
    """Give this process the card, for good."""
    global _card
    if is_loaded():
        return
    if "torch" in sys.modules:
        raise RuntimeError("mock CUDA must be loaded before torch")
    folder = build.libraries()

    def open_library(name):
        return ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL)

    _card = Card.in_dll(open_library(build.RUNTIME), "mock_card")
    for alias in build.ALIASES:
        open_library(alias)

    import torch

    names = [name.encode() for name in _replaced_operators(torch._C)]
    open_library(build.KERNELS).mock_install((ctypes.c_char_p * (len(names) + 1))(*names))
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


def _replaced_operators(native):
    """The names, with their overloads, of the operators that are to run their CPU kernels."""
    for qualified in native._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        base, _, overload = name.partition(".")
        if namespace != "aten" or base in _KEPT:
            continue
        if name in _ADDED or native._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA"):
            results = native._get_schema(f"aten::{base}", overload).returns
            is_view = any(each.alias_info and not each.alias_info.is_write for each in results)
            has_cpu_kernel = native._dispatch_has_computed_kernel_for_dispatch_key(qualified, "CPU")
            if has_cpu_kernel and not is_view:
                yield name
