"""Chooses the demo's memory cap: a real one wherever that can be set."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_memguard.probes.data_cap import can_cap_host, host_cap, prepare_host
from lightning_memguard.units import MIB, format_bytes

_HEADROOM_BYTES = 150 * MIB
# torch gives a block of this size a segment of its own, with nothing to spare in it.
_BLOCK_BYTES = 10 * MIB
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
        return Cap("cuda", f"{real} of the GPU: ballast fills the rest.", lambda _: _ballast())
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


@contextmanager
def _ballast() -> Iterator[None]:
    """Fill the card. In parts, since the driver's own tables take some memory for each."""
    torch.cuda.empty_cache()
    blocks = []
    with suppress(torch.OutOfMemoryError):
        while (spare_bytes := torch.cuda.mem_get_info()[0] - _HEADROOM_BYTES) > _BLOCK_BYTES:
            size = max(spare_bytes // 2, _BLOCK_BYTES)
            blocks.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    try:
        yield
    finally:
        blocks.clear()
        torch.cuda.empty_cache()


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
