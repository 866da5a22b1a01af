"""What following a step's memory needs from the dispatcher, autograd and the CPU allocator."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import profiler_legacy

from lightning_memguard._compat.dispatch import Handler, OperatorMode, tensors_in

_autograd: Any = torch.autograd
# Stands in for the legacy profiler, whose constructor warns on every call.
_MEMORY_ONLY: Any = SimpleNamespace(
    **dict.fromkeys(["record_shapes", "with_stack", "with_flops", "with_modules"], False),
    profiler_kind=_autograd.ProfilerState.CPU,
    profile_memory=True,
)


def real_and_fake_operators(handler: Handler) -> OperatorMode:
    """A mode that also hands over the operators on fake tensors."""
    return OperatorMode(handler, also=(FakeTensor,))


def operator_name(operator: Any) -> str:
    """As in ``addmm``, without the namespace and the overload."""
    return str(operator.__name__).partition(".")[0]


def result_bytes(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """The size of what an operator would return, or 0 if shapes do not tell."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    with suppress(Exception), mode:  # Without a meta kernel it raises whatever it likes.
        return sum(each.nbytes for each in tensors_in(operator(*args, **kwargs)))
    return 0


def next_node_number() -> int:
    """The sequence number that this thread's next autograd node will get."""
    return int(_autograd._get_sequence_nr())


def running_node_number() -> int | None:
    """The sequence number of the node that a backward pass is running, or ``None`` outside one."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def with_host_allocations(call: Callable[[], Any]) -> tuple[Any, list[int]]:
    """A call's result, and the bytes of its allocations and, negative, of its frees.

    There are none while another profiler runs. The legacy one starts in microseconds, silently.
    """
    if _autograd._profiler_enabled():
        return call(), []
    _autograd._enable_profiler_legacy(profiler_legacy.profile.config(_MEMORY_ONLY))  # type: ignore[no-untyped-call]
    try:
        result = call()
    finally:
        events = chain.from_iterable(_autograd._disable_profiler_legacy())
    return result, [each.cpu_memory_usage() for each in events if each.kind() == "memory_alloc"]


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
