"""What following a step's memory needs from the dispatcher and from autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from lightning_memguard._compat.dispatch import Handler, tensors_in


class EagerMode(TorchDispatchMode):
    """Hands every operator to ``run``, also those on fake tensors. It is for eager code only."""

    supports_higher_order_operators = True

    def __init__(self, run: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._run(func, args, kwargs or {})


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
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def running_node_number() -> int | None:
    """The sequence number of the node that a backward pass is running, or ``None`` outside one."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())
