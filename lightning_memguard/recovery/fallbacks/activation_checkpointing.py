"""Repeated blocks drop their activations, and recompute them in backward."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.utils.checkpoint import checkpoint
from typing_extensions import override

from lightning_memguard._compat.modules import (
    buffers_of,
    is_compiled,
    is_metric,
    keeps_statistics,
)
from lightning_memguard._compat.patch import Patch
from lightning_memguard._compat.tensors import version_of
from lightning_memguard.containers import children, map_leaves
from lightning_memguard.recovery.batches.recorded import Array, arrays_within
from lightning_memguard.recovery.fallbacks.fallback import Fallback, Proposal, Situation
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.result import Effect, Unavailable
from lightning_memguard.recovery.rollback.snapshot import Snapshot
from lightning_memguard.recovery.rollback.tracked_modules import tracked_modules
from lightning_memguard.snapshot.randomness import RandomState, has_cudnn_dropout

_DEPTH = 7
_SMALL_BUFFER = 65_536
# A block that is mostly smaller blocks, such as a ResNet's stage, gives way to them.
_MOSTLY = 0.8


@dataclass
class ActivationCheckpointing(Fallback):
    """Wraps the model's repeated blocks from outside.

    A Hugging Face model's own checkpointing is not used: it switches ``use_cache`` off, and with
    that the attention mask of a packed row changes.
    """

    name = "activation checkpointing"

    _blocks: list[nn.Module] = field(default_factory=list, init=False)

    @override
    def propose(self, situation: Situation) -> Proposal:
        plan = situation.plan.enabling(self.name)
        if not self.step.runs_backward or situation.has_tried(plan):
            return None
        self._blocks = find_blocks(self.step.module) if self.options.recompute else []
        if not self.options.recompute:
            reason = "recompute=False"
        elif not self._blocks:
            reason = "the model has no repeated blocks in a Sequential or ModuleList"
        elif is_compiled(self.step.module):
            reason = "it would recompile the model, which changes its dropout masks"
        elif has_cudnn_dropout(self.step.module):
            reason = "cuDNN's recurrent layers would draw other dropout masks"
        else:
            return plan
        return Unavailable(f"activation checkpointing cannot be used: {reason}")

    @override
    @contextmanager
    def around_attempt(self, plan: Plan) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self._blocks:
                forward = partial(_forward, block, self.step.device)
                stack.callback(Patch(block, "forward", forward).remove)
            yield

    @override
    def effect(self, plan: Plan) -> Effect:
        if self.state.recompute:
            return Effect(f"with {self.name}")
        self.state.recompute = True
        kind, count = type(self._blocks[0]).__name__, len(self._blocks)
        announcement = (
            f"activation checkpointing is now on in {count} blocks such as {kind}, for the batches "
            "that would not fit otherwise. Those take longer, and it does not change their update."
        )
        return Effect(f"with {self.name}", announcement=("recompute_enabled", announcement))


class EditedInputError(Exception):
    """A block cannot be run a second time."""


def find_blocks(root: nn.Module) -> list[nn.Module]:
    """The modules to checkpoint: composite blocks of which a list holds more than one."""
    listed = {
        child
        for parent in root.modules()
        if isinstance(parent, nn.Sequential | nn.ModuleList)
        for child in parent.children()
        if list(child.children()) and _size(child) and not isinstance(child, nn.ModuleList)
    }
    kinds = Counter(map(type, listed))

    def blocks_in(module: nn.Module) -> list[nn.Module]:
        is_done = getattr(module, "gradient_checkpointing", None) is True  # Hugging Face's flag.
        if is_metric(module) or isinstance(module, ScriptModule) or is_done:
            return []
        inner = [block for child in module.children() for block in blocks_in(child)]
        is_block = module in listed and kinds[type(module)] > 1
        return [module] if is_block and sum(map(_size, inner)) < _MOSTLY * _size(module) else inner

    return list(dict.fromkeys(blocks_in(root)))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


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
        raise EditedInputError(f"{type(block).__name__} edits its input in place")
    return output


def _copy_containers(node: Any) -> Any:
    """New containers around the same tensors. A block may fill one, as it does a cache of keys."""
    return map_leaves(_copy_object, node)


def _copy_object(leaf: Any) -> Any:
    if (
        isinstance(leaf, Array | nn.Module | type)
        or callable(leaf)
        or not hasattr(leaf, "__dict__")
    ):
        return leaf
    return copy.deepcopy(leaf, {id(shared): shared for shared in _shared_within(leaf, _DEPTH)})


def _shared_within(node: Any, depth: int) -> Iterator[object]:
    if isinstance(node, Array | nn.Module) or not depth:
        yield node
    elif not isinstance(node, type):
        for child in (children(node) or getattr(node, "__dict__", {})).values():
            yield from _shared_within(child, depth - 1)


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
    now, later_draws = Snapshot(tracked_modules(block)), RandomState(device)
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
