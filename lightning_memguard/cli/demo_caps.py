"""Chooses the demo's memory cap: a real one wherever that can be set."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_memguard.probes.data_cap import can_cap_host, cuda_cap, host_cap, prepare_host
from lightning_memguard.units import MIB, format_bytes

# Plain Lightning dies and the guarded run finishes anywhere from 70 to 220 MiB.
_HEADROOM_BYTES = 150 * MIB
_SIMULATED_CHARACTERS = 4096


@dataclass(frozen=True)
class Cap:
    """A way to run short of memory.

    Attributes:
        accelerator: Where the model must run.
        description: What the user is told.
        on: Makes the context in which a model is capped.
        is_real: Whether it is a limit on the allocator.
    """

    accelerator: str
    description: str
    on: Callable[[nn.Module], AbstractContextManager[object]]
    is_real: bool = True


def choose_cap() -> Cap:
    """Pick the cap, and prepare the process for it."""
    real = f"A real memory cap leaves them {format_bytes(_HEADROOM_BYTES)}"
    if torch.cuda.is_available():
        return Cap("cuda", f"{real} of the GPU.", lambda _: cuda_cap(_HEADROOM_BYTES))
    if can_cap_host() and _is_host_cap_enforced():
        prepare_host()
        return Cap("cpu", f"{real} (RLIMIT_DATA).", lambda _: host_cap(_HEADROOM_BYTES))
    return Cap(
        "cpu",
        "No memory cap can be set here, so the demo simulates one: "
        f"over {_SIMULATED_CHARACTERS:,} characters at once raise an error.",
        lambda model: model.register_forward_pre_hook(_refuse_large),
        is_real=False,
    )


def _is_host_cap_enforced() -> bool:
    """Some sandboxes and emulators accept the limit and ignore it."""
    try:
        with host_cap(_HEADROOM_BYTES):
            torch.empty(2 * _HEADROOM_BYTES, dtype=torch.uint8)
    except RuntimeError:
        return True
    return False


def _refuse_large(model: nn.Module, inputs: tuple[Tensor]) -> None:
    if inputs[0].numel() > _SIMULATED_CHARACTERS:
        raise torch.OutOfMemoryError("out of memory (simulated)")
