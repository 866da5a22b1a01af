"""Who else holds a storage."""

import ctypes

import torch


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors, in Python or in C++, are views of a storage."""
    if hasattr(torch._C, "_storage_Use_Count"):
        return torch._C._storage_Use_Count(storage._cdata) - 1
    # Older builds without CUDA do not export it. There the count follows the vtable pointer.
    return ctypes.c_uint32.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value - 1
