"""Activation checkpointing from outside: blocks drop their activations, and recompute them.

A Hugging Face model's own checkpointing is not used: it switches ``use_cache`` off, and with that
the attention mask of a packed row changes.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from lightning_memguard._compat.dispatch import is_dense
from lightning_memguard._compat.modules import is_metric, wiring_of
from lightning_memguard._compat.patch import Patch
from lightning_memguard._compat.tensors import at_end_of_backward, version_of
from lightning_memguard.containers import children, map_leaves
from lightning_memguard.recovery.batch import Array, SavedBatch
from lightning_memguard.recovery.profile import StepProfile
from lightning_memguard.recovery.result import Refusal
from lightning_memguard.recovery.step import Step
from lightning_memguard.snapshot.known_state import KnownState
from lightning_memguard.snapshot.observer import Observer, SideEffect, output_effect

_DEPTH = 7
# A block that is mostly smaller blocks, such as a ResNet's stage, gives way to them.
_MOSTLY = 0.8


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


@contextmanager
def recomputing(step: Step, profile: StepProfile, observer: Observer) -> Iterator[None]:
    """Around forward and backward. Raises ``Refusal`` if a second run of a block could differ."""
    tracer, after_forward = observer.tracer, list[KnownState]()

    @contextmanager
    def second_run() -> Iterator[None]:
        """It logs nothing, and what it changes is put back when the backward pass ends."""
        if not after_forward:
            effects = observer.effects()
            profile.learn_state(observer, effects)
            if reason := why_not_twice(effects, profile):
                raise Refusal(reason)
            after_forward.append(profile.known.saved_copy())
            at_end_of_backward(lambda: after_forward.pop().restore())
        with step.logs.muted():
            yield

    def wrap(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        count = len(tracer.outputs)
        output = _checkpoint(block, forward, second_run, args, kwargs)
        if len(tracer.outputs) > count:
            raise Refusal(f"{type(block).__name__} {output_effect(tracer.outputs[-1]).words}")
        return output

    with ExitStack() as stack:
        for block in find_blocks(step.module):
            stack.callback(Patch(block, "forward", partial(wrap, block)).remove)
        yield


def why_not_twice(effects: Sequence[SideEffect], profile: StepProfile) -> str | None:
    """Why a block might not find, in backward, the state that it had in forward."""
    for effect in effects:
        if effect.kind in ("draw", "unsaved") or effect.is_in_layer:
            return f"the step {effect.words}"
    if profile.sets_layers or not profile.known.is_complete:
        return "the step changes its layers"
    return None


def _checkpoint(
    block: nn.Module,
    forward: Callable[..., Any],
    second_run: Callable[[], AbstractContextManager[None]],
    args: Any,
    kwargs: Any,
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    before = _copy_containers((args, kwargs))
    inputs = SavedBatch(before).arrays
    versions = list(map(version_of, inputs))
    # The first run gets the caller's own containers. It may rebind their entries, as HRNet does.
    pending, wiring, first_sums = [(args, kwargs)], wiring_of(block), list[Tensor]()

    def call(*_: Any) -> Any:
        if pending:
            given, named = pending.pop()
            first_sums.extend(_checksums(output := forward(*given, **named)))
            return output
        if wiring_of(block) != wiring:
            raise Refusal(f"{type(block).__name__} has other weights or hooks in backward")
        given, named = _copy_containers(before)
        with second_run():
            output = forward(*given, **named)
        if not all(map(torch.equal, first_sums, _checksums(output))):
            raise Refusal(f"{type(block).__name__} gives another result when it runs again")
        return output

    # The tensors are passed so that their device's generator and autocast state are kept.
    tensors = [array for array in inputs if isinstance(array, Tensor)]
    with set_checkpoint_early_stop(False):  # The second run's output is compared.
        output = checkpoint(call, *tensors, use_reentrant=False)
    is_intact = list(map(id, SavedBatch(before).arrays)) == list(map(id, inputs))
    if not is_intact or versions != list(map(version_of, inputs)):
        raise Refusal(f"{type(block).__name__} edits its input in place")
    return output


def _checksums(output: Any) -> list[Tensor]:
    """State that was set for a moment, wherever it is kept, shows in these."""
    tensors = [each for each in SavedBatch(output).arrays if isinstance(each, Tensor)]
    found = [each.detach() for each in tensors if each.requires_grad and is_dense(each)]
    sums = [each.sum(dtype=torch.promote_types(each.dtype, torch.float32)) for each in found]
    return [each.nan_to_num() for each in sums]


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
