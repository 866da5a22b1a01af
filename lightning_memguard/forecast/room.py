"""How much memory this machine has for a dry_run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import psutil
import torch

from lightning_memguard._compat.dispatch import tensors_in
from lightning_memguard._compat.tracking import (
    EagerMode,
    operator_name,
    results_by_shape,
)
from lightning_memguard.probes.allocator import device_memory
from lightning_memguard.probes.data_cap import can_cap_host, host_cap
from lightning_memguard.probes.host import HostProbe
from lightning_memguard.probes.ulimit import memory_ulimits
from lightning_memguard.units import MIB

_ONEDNN_OPERATORS = ("convolution", "mkldnn")
_MATRIX_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_ONEDNN_CODE_BYTES = 8 * MIB


def free_host_bytes() -> int:
    """What is left under the tightest of the machine's, the job's and the process's limits."""
    free = [each.limit_bytes - each.used_bytes for each in HostProbe(None).read().limits]
    used = psutil.Process().memory_info()
    for option, limit_bytes in memory_ulimits().items():
        free.append(limit_bytes - (used.vms if option == "-v" else getattr(used, "data", 0)))
    return max(0, min(free))


def room_bytes(device: torch.device, model_bytes: int) -> int:
    """The room for tensors on a device.

    Args:
        device: The device.
        model_bytes: The weights that are in host memory already.
    """
    if device.type == "cpu":
        return free_host_bytes() + model_bytes
    torch.empty(1, device=device)  # The allocator has no figures before its first use.
    memory = device_memory(device)
    if memory is None or memory.limit_bytes is None:
        raise ValueError(f"preflight cannot tell how much memory {device} has.")
    if device.type == "mps":
        return memory.limit_bytes
    # The driver's context and other processes take their part of the card.
    free_bytes, _ = torch.get_device_module(device).mem_get_info(device)
    return min(memory.limit_bytes, int(free_bytes) + memory.reserved_bytes)


@contextmanager
def within_host_memory() -> Iterator[None]:
    """Give a step that is too large for the host an error to catch, where it would be killed."""
    with (
        host_cap(free_host_bytes()) if can_cap_host() else nullcontext(),
        EagerMode(_spare_onednn) if torch.backends.mkldnn.enabled else nullcontext(),
    ):
        yield


def _spare_onednn(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Fail ahead of oneDNN, which does not work again after an allocation of its own has failed."""
    name = operator_name(operator)
    if name.startswith(_ONEDNN_OPERATORS) or (
        name in _MATRIX_PRODUCTS and args[-1].dtype in (torch.bfloat16, torch.float16)
    ):
        inputs = sum(each.numel() * each.element_size() for each in tensors_in(args))
        results = sum(each.nbytes for each in results_by_shape(operator, args, kwargs))
        # It copies both into a layout of its own.
        if free_host_bytes() < inputs + 2 * results + _ONEDNN_CODE_BYTES:
            raise MemoryError(f"too little host memory is left for {name}")
    return operator(*args, **kwargs)
