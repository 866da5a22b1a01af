"""The CUDA allocator's settings, whose setter has moved between versions of torch."""

import os

import torch

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def allocator_settings() -> str:
    """The settings last given, at run time (known from torch 2.12) or in the environment."""
    getter = getattr(torch._C, "_accelerator_getAllocatorSettings", str)
    return getter() or next(filter(None, map(os.environ.get, _VARIABLES)), "")


def set_allocator_settings(settings: str) -> None:
    """Replace the settings. Those that are left out go back to their defaults."""
    setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (setter or torch.cuda.memory._set_allocator_settings)(settings)
