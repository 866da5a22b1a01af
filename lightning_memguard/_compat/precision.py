"""TF32 and its relatives, which have an old and a new set of switches that must not be mixed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


def _switches(device: torch.device) -> list[tuple[Any, str, object]]:
    """The new switches' owners and names, each with the value that means full float32."""
    backends: Any = torch.backends
    owners = (
        [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        if device.type == "cuda"
        else [backends.mkldnn.matmul]
    )
    return [(owner, "fp32_precision", "ieee") for owner in owners]


def _uses_old_switches() -> bool:
    """The old getters raise once the user has set a new switch."""
    try:
        torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    except RuntimeError:
        return False
    return True


def rounds_float32(device: torch.device) -> bool:
    """Whether float32 products may have fewer bits, depending on their size."""
    if device.type != "cpu" or not _uses_old_switches():
        return True
    return torch.get_float32_matmul_precision() != "highest"


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Compute float32 in float32."""
    with ExitStack() as stack:
        switches: list[tuple[Any, str, object]] = [(torch.backends.cudnn, "allow_tf32", False)]
        if not _uses_old_switches():
            switches = _switches(device)
        elif (before := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
        for owner, name, value in switches if rounds_float32(device) else ():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
