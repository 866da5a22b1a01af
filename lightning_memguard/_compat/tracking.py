"""What following a step's memory needs from the dispatcher, autograd and the CPU allocator."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import profiler_legacy
from torch.utils._pytree import tree_map

from lightning_memguard._compat.dispatch import Handler, OperatorMode, tensors_in

_autograd: Any = torch.autograd


def real_and_fake_operators(handler: Handler) -> OperatorMode:
    """A mode that also hands over the operators on fake tensors."""
    return OperatorMode(handler, also=(FakeTensor,))


def operator_name(operator: Any) -> str:
    """As in ``addmm``, without the namespace and the overload."""
    return str(operator.__name__).partition(".")[0]


def results_by_shape(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """What an operator would return, on the meta device. Empty if that depends on values."""

    def to_meta(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
        return torch.device("meta") if isinstance(value, torch.device) else value

    try:
        args, kwargs = tree_map(to_meta, (args, kwargs))
        return tensors_in(operator(*args, **kwargs))
    except Exception:  # An operator without a meta kernel raises whatever it likes.
        return []


def next_node_number() -> int:
    """The sequence number that this thread's next autograd node will get."""
    return int(_autograd._get_sequence_nr())


def running_node_number() -> int | None:
    """The sequence number of the node that a backward pass is running, or ``None`` outside one."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


@contextmanager
def host_allocations() -> Iterator[list[int]]:
    """After the block, the list has the bytes of each allocation, and negative ones for each free.

    It stays empty while another profiler runs. The legacy profiler starts in microseconds and
    prints nothing, unlike its successor.
    """
    changes: list[int] = []
    if _autograd._profiler_enabled():
        yield changes
        return
    config = profiler_legacy.profile.config(_MemoryOnly())  # type: ignore[arg-type,no-untyped-call]
    _autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        threads = _autograd._disable_profiler_legacy()
    changes += (
        e.cpu_memory_usage() for each in threads for e in each if e.kind() == "memory_alloc"
    )


class _MemoryOnly:
    """The profiler's options. Its own constructor warns on every call."""

    profiler_kind = _autograd.ProfilerState.CPU
    profile_memory = True
    record_shapes = with_stack = with_flops = with_modules = False


def dense_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The plain tensors that hold this rank's data: of a DTensor, the local shard."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(part := getattr(tensor, name), Tensor):
                yield from dense_parts(part)
    elif tensor.layout == torch.sparse_coo:
        # The public accessors refuse the uncoalesced gradient of a sparse embedding.
        yield tensor._indices()
        yield tensor._values()
    elif tensor.layout == torch.strided:
        yield tensor
