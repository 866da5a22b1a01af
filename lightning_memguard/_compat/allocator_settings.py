"""Reads and changes the CUDA allocator's settings, which hold for the whole process."""

import os
import sys

import torch

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_EXPANDABLE = "expandable_segments"
# The largest request that is served from segments of 2 MiB.
_TRIAL_BYTES = 1 << 20

# torch tells the settings that were given at run time only from 2.12.
_last_set: str | None = None


def allocator_settings() -> str:
    """The settings last given, at run time or in the environment, without spaces."""
    getter = getattr(torch._C, "_accelerator_getAllocatorSettings", lambda: _last_set)
    settings = getter() or next(filter(None, map(os.environ.get, _VARIABLES)), "")
    return settings.replace(" ", "")


def set_allocator_settings(settings: str) -> None:
    """Replace the settings. Some of those that are left out go back to their defaults."""
    global _last_set
    setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (setter or torch.cuda.memory._set_allocator_settings)(settings)
    _last_set = settings


def has_expandable_segments() -> bool:
    """Whether they are on, whoever switched them on."""
    return sys.platform == "linux" and f"{_EXPANDABLE}:True" in allocator_settings()


def can_enable_expandable_segments() -> bool:
    """False if they are on, if ``expandable_segments:False`` forbids them, or if there are none."""
    settings = allocator_settings()
    is_decided = _EXPANDABLE in settings or "cudaMallocAsync" in settings
    return sys.platform == "linux" and not is_decided


def enable_expandable_segments(device: torch.device) -> None:
    """Switch them on, keeping the other settings, and have the driver make one.

    Raises:
        RuntimeError: The trial has failed, and they are off again. Some drivers lack them, as
            under WSL2 and on virtual GPUs: they are then forbidden. After an ``OutOfMemoryError``,
            which proves nothing, they may be tried again.
    """
    _set_expandable(True)
    try:
        torch.cuda.empty_cache()
        reserved_bytes, held = torch.cuda.memory_reserved(device), []
        # A cached block would serve the trial without the driver. Another stream has few or none.
        with torch.cuda.stream(torch.cuda.Stream(device)):  # type: ignore[no-untyped-call]
            while torch.cuda.memory_reserved(device) == reserved_bytes:
                held.append(torch.UntypedStorage(_TRIAL_BYTES, device=device))  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        disable_expandable_segments(forbid=not isinstance(error, torch.OutOfMemoryError))
        raise
    held.clear()
    torch.cuda.empty_cache()


def disable_expandable_segments(*, forbid: bool = False) -> None:
    """Undo `enable_expandable_segments`. Segments that are in use stay as they are."""
    _set_expandable(False)
    if not forbid:
        _set_expandable(None)  # Left out, this setting keeps its value.
    torch.cuda.empty_cache()


def _set_expandable(value: bool | None) -> None:
    parts = [part for part in allocator_settings().split(",") if part and _EXPANDABLE not in part]
    own = [] if value is None else [f"{_EXPANDABLE}:{value}"]
    set_allocator_settings(",".join(parts + own))
