"""Version counters, and the hooks and storage of tensors."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

# It raises where a tensor has no counter. `version_of` is slower, and does not.
version = attrgetter("_version")


def version_of(array: Any) -> int | None:
    """How often a tensor was edited in place. Arrays, inference and lazy tensors cannot say."""
    try:
        count: int = array._version
    except (AttributeError, RuntimeError, ValueError):
        return None
    return count


def gradient_versions(parameters: Sequence[Tensor]) -> list[tuple[Tensor, int] | None]:
    """Each parameter's gradient and its version."""
    return [None if (grad := p.grad) is None else (grad, grad._version) for p in parameters]


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy many tensors of one type, in few kernels."""
    with torch.no_grad():
        torch._foreach_copy_(targets, sources)


def scale_in_place(tensors: list[Tensor], factor: float) -> None:
    """Multiply tensors by a number, in few kernels."""
    if tensors:
        torch._foreach_mul_(tensors, factor)


def alias_of(parameter: Tensor) -> nn.Parameter:
    """A parameter with the same storage, gradient and tensor hooks, but a node of its own."""
    alias = nn.Parameter(parameter.detach(), parameter.requires_grad)
    vars(alias).update(vars(parameter))
    alias.grad = parameter.grad
    for hook in (parameter._backward_hooks or {}).values():
        alias.register_hook(hook)  # type: ignore[no-untyped-call]
    return alias


def is_alias(value: object, parameter: object) -> bool:
    """Whether one parameter is another under a second name, as from ``alias_of``."""
    if type(value) is not nn.Parameter or not isinstance(parameter, nn.Parameter):
        return False
    return value.requires_grad == parameter.requires_grad and value.is_set_to(parameter)


def identity_of(tensor: Tensor) -> int:
    """Stands for a tensor as long as it lives, whichever Python object wraps it."""
    return tensor._cdata


def storage_identity(storage: torch.UntypedStorage) -> int:
    """The same for a storage, also after it has moved to overflow memory."""
    return int(storage._cdata)


def reserve_identity(tensor: Tensor) -> object:
    """While the result lives, no later tensor gets this one's identity. It holds no data."""
    return torch._C._WeakTensorRef(tensor)  # type: ignore[attr-defined]


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor of which it is a view."""
    return tensor._base


def at_end_of_backward(function: Callable[[], object]) -> None:
    """From within a backward pass: call a function once it has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(function)  # type: ignore[arg-type]


def drain_autograd(device: torch.device) -> None:
    """Wait until autograd has dropped the branches that a failed backward pass left in its queue.

    On a CPU they stay until the next pass. An accelerator's thread drops them in its own time.
    """
    with torch.inference_mode(False), torch.enable_grad():
        last: Any = torch.empty(0, device=device, requires_grad=True).view(0)
        last.grad_fn._set_sequence_nr(0)  # The queue takes the highest number first.
        last.backward(last.detach())


def is_custom_function(node: object) -> bool:
    """Whether a node of a graph is that of a ``torch.autograd.Function``."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def is_transformed(tensor: Tensor) -> bool:
    """Whether a tensor is inside ``vmap`` or its like, where its value cannot be read."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def has_gradient_hook(parameter: Tensor) -> bool:
    """Whether user code sees or edits a parameter's gradient in each backward pass."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)
