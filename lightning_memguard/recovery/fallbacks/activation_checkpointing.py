"""Trades time for memory: repeated blocks forget their activations and compute them again."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.utils.checkpoint import checkpoint

from lightning_memguard._compat.loops import Patch
from lightning_memguard._compat.modules import (
    buffers_of,
    has_input_hook,
    is_metric,
    keeps_statistics,
)
from lightning_memguard._compat.tensors import version_of
from lightning_memguard.recovery.batches.recorded import Array, arrays_within
from lightning_memguard.recovery.batches.tree import map_leaves
from lightning_memguard.recovery.rollback.randomness import RandomState
from lightning_memguard.recovery.rollback.snapshot import Snapshot
from lightning_memguard.recovery.rollback.tracked_modules import tracked_modules

_DEPTH = 7
_SMALL_BUFFER = 65_536
# A block that is mostly smaller blocks, such as a ResNet's stage, gives way to them.
_MOSTLY = 0.8


class RecomputeError(Exception):
    """A block cannot be run a second time."""


def find_blocks(root: nn.Module) -> list[nn.Module]:
    """The modules to recompute: repeated composite blocks, and Hugging Face models."""
    listed = {
        child
        for parent in root.modules()
        if isinstance(parent, nn.Sequential | nn.ModuleList)
        for child in parent.children()
        if list(child.children()) and _size(child) and not isinstance(child, nn.ModuleList)
    }
    kinds = Counter(map(type, listed))

    def under(module: nn.Module) -> list[nn.Module]:
        if is_metric(module) or isinstance(module, ScriptModule) or _checkpoints_already(module):
            return []
        if _checkpoints_itself(module):
            return [module]
        inner = [block for child in module.children() for block in under(child)]
        is_block = module in listed and kinds[type(module)] > 1
        return [module] if is_block and sum(map(_size, inner)) < _MOSTLY * _size(module) else inner

    return list(dict.fromkeys(under(root)))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _checkpoints_itself(module: nn.Module) -> bool:
    return _hugging_face(module, "supports_{}") is True


def _checkpoints_already(module: nn.Module) -> bool:
    return _hugging_face(module, "is_{}") is True


def _hugging_face(model: nn.Module, pattern: str) -> Any:
    """An attribute of Hugging Face's checkpointing, which has two names, or ``None``."""
    for feature in ("activation_checkpointing", "gradient_checkpointing"):
        if hasattr(type(model), name := pattern.format(feature)):
            return getattr(model, name)
    return None


@contextmanager
def recomputing(blocks: list[nn.Module], device: torch.device) -> Iterator[None]:
    """Recompute the blocks in the passes that run inside."""
    with ExitStack() as stack:
        for block in blocks:
            if _checkpoints_itself(block):
                stack.enter_context(_own_checkpointing(block))
            else:
                stack.callback(Patch(block, "forward", partial(_forward, block, device)).remove)
        yield


@contextmanager
def _own_checkpointing(model: Any) -> Iterator[None]:
    """A Hugging Face model must know, or it would fill its cache of keys twice."""
    had_hook = has_input_hook(model)
    _hugging_face(model, "{}_enable")({"use_reentrant": False})
    # Only reentrant checkpointing needs the embeddings' output to require a gradient.
    if has_input_hook(model) and not had_hook:
        model.disable_input_require_grads()
    try:
        yield
    finally:
        _hugging_face(model, "{}_disable")()


def _forward(
    block: nn.Module, device: torch.device, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    before = _copy_containers((args, kwargs))
    inputs = list(arrays_within(before, _DEPTH))
    versions = list(map(version_of, inputs))
    # The first run gets the caller's own containers. It may rebind their entries, as HRNet does.
    pending = [(args, kwargs)]

    def call(*_: Any) -> Any:
        given, named = pending.pop() if pending else _copy_containers(before)
        return forward(*given, **named)

    again = partial(_as_before, block, _copy_state(block), RandomState(device), device)
    # The tensors are passed so that their device's generator and autocast state are kept.
    tensors = [array for array in inputs if isinstance(array, Tensor)]
    output = checkpoint(
        call, *tensors, use_reentrant=False, context_fn=lambda: (ExitStack(), _Reusable(again))
    )
    is_intact = list(map(id, arrays_within(before, _DEPTH))) == list(map(id, inputs))
    if not is_intact or versions != list(map(version_of, inputs)):
        raise RecomputeError(f"{type(block).__name__} edits its input in place")
    return output


def _copy_containers(node: Any) -> Any:
    def copy_holder(leaf: Any) -> Any:
        holds_arrays = not isinstance(leaf, Array) and any(True for _ in arrays_within(leaf))
        return copy.copy(leaf) if holds_arrays else leaf

    return map_leaves(copy_holder, node)


class _Reusable(ExitStack):
    """A context that can be entered again, as a backward pass that retains its graph does."""

    def __init__(self, make: Callable[[], Any]) -> None:
        super().__init__()
        self._make = make

    def __enter__(self) -> "_Reusable":
        self.enter_context(self._make())
        return self


State = list[tuple[dict[str, Any], str, Any]]


def _copy_state(block: nn.Module) -> State:
    """The buffers and the plain attributes, such as ``training``, with their tables."""
    state: State = []
    for module in block.modules():
        table = vars(module)
        state += [(table, k, v) for k, v in table.items() if isinstance(v, int | float | str)]
        state += [
            (buffers_of(module), name, buffer.detach().clone())
            for name, buffer in module.named_buffers(recurse=False)
            if keeps_statistics(module) or buffer.numel() <= _SMALL_BUFFER
        ]
    return state


@contextmanager
def _as_before(
    block: nn.Module, state: State, draws: RandomState, device: torch.device
) -> Iterator[None]:
    """Run a block from the state of its first run, and leave no trace of the second."""
    now, later_draws = Snapshot(tracked_modules(block), set()), RandomState(device)
    later = [(table, name, table.get(name)) for table, name, _ in state]
    for table, name, value in state:
        table[name] = value.clone() if isinstance(value, Tensor) else value
    draws.restore()
    try:
        yield
    finally:
        later_draws.restore()
        for table, name, value in later:
            table[name] = value
        now.roll_back()
