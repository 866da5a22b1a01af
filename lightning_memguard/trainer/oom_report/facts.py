"""Reads from a run the facts that each piece of advice needs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.optim import SGD, Optimizer
from torchmetrics import Metric

from lightning_memguard._compat.allocator_settings import can_enable_expandable_segments
from lightning_memguard._compat.loops import active_loaders
from lightning_memguard.diagnosis.advice import tensors
from lightning_memguard.diagnosis.advice.errors import RunSettings
from lightning_memguard.diagnosis.advice.ranking import Advice, best_first
from lightning_memguard.diagnosis.advice.sites import SAMPLER, KnownSite
from lightning_memguard.memory.breakdown import Kind
from lightning_memguard.memory.owners import Owned, breakdown_of, tensors_within
from lightning_memguard.trainer.oom_report.context import FailureContext
from lightning_memguard.trainer.oom_report.measuring import MemoryAtFailure
from lightning_memguard.trainer.strategies import is_sharded

_LEAST_VOCABULARY = 1000
# An int64 in a tensor, a pointer in a list, and a Python int.
_BYTES_PER_INDEX = 48


def settings_of(trainer: Trainer) -> RunSettings:
    """The settings that the advice on an error's message must not repeat."""
    loaders = active_loaders(trainer)
    return RunSettings(
        num_workers=max((getattr(each, "num_workers", 0) for each in loaders), default=0),
        pin_memory=any(getattr(each, "pin_memory", False) for each in loaders),
        can_expand_segments=can_enable_expandable_segments(),
        is_guarded=True,
    )


def measured_advice(
    trainer: Trainer, context: FailureContext, memory: MemoryAtFailure, site: KnownSite | None
) -> list[str]:
    """The best first. There is none if nothing that was measured is large enough."""
    candidates = [
        *_for_model(trainer, context, memory, site),
        *_for_objects(trainer, context, memory),
        *_for_failed_work(trainer, context, memory, site),
    ]
    return best_first(candidates, memory.in_use_bytes + memory.request.size_bytes)


def _for_model(
    trainer: Trainer, context: FailureContext, memory: MemoryAtFailure, site: KnownSite | None
) -> Iterator[Advice]:
    module, on_host = trainer.lightning_module, memory.device.type == "cpu"
    can_shard = not on_host and not is_sharded(trainer)
    weights = [each for each in module.parameters() if not nn.parameter.is_lazy(each)]
    is_moving = site is not None and site.activity == "weights"
    yield from tensors.for_weights(
        _size(weights) if is_moving else memory.breakdown.bytes_of(Kind.WEIGHTS),
        memory.breakdown.bytes_of(Kind.GRADIENTS),
        is_float32=trainer.precision != "bf16-true"
        and any(each.dtype == torch.float32 for each in weights),
        can_shard=can_shard,
        is_moving=is_moving,
    )
    for optimizer in trainer.optimizers:
        facts = _optimizer_facts(optimizer, memory, in_update=context.in_update)
        yield from tensors.for_optimizer(facts, can_shard=can_shard)


def _optimizer_facts(
    optimizer: Optimizer, memory: MemoryAtFailure, *, in_update: bool
) -> tensors.OptimizerFacts:
    name, groups = type(optimizer).__name__, optimizer.param_groups
    state = (Owned(each, Kind.OPTIMIZER_STATE) for each in tensors_within(optimizer.state))
    state_bytes = breakdown_of(state, memory.device).total_bytes
    trained = [each for group in groups for each in group["params"] if each.grad is not None]
    if not (in_update and trained):
        return tensors.OptimizerFacts(name, state_bytes)
    # A parameter's state is complete when it has as many entries as any other's.
    entries = max(1, *(len(optimizer.state.get(each, ())) for each in trained))
    missing = [each for each in trained if len(optimizer.state.get(each, ())) < entries]
    if isinstance(optimizer, SGD) and not any(group["momentum"] for group in groups):
        missing = []
    foreach = groups[0].get("foreach", False)
    is_foreach = trained[0].is_cuda if foreach is None else foreach
    options = {"fused=True": "fused" in groups[0], "foreach=False": is_foreach}
    return tensors.OptimizerFacts(
        name,
        state_bytes,
        missing_bytes=_size(missing),
        temporary_bytes=_size(trained) if is_foreach else 2 * max(_size([t]) for t in trained),
        unused_options=() if groups[0].get("fused") else tuple(filter(options.get, options)),
    )


def _for_objects(
    trainer: Trainer, context: FailureContext, memory: MemoryAtFailure
) -> Iterator[Advice]:
    module, on_host = trainer.lightning_module, memory.device.type == "cpu"
    layers = dict(module.named_modules(prefix=type(module).__name__))
    for each in memory.objects:
        if isinstance(metric := layers.get(each.name), Metric):
            yield from tensors.for_metric(
                each.name,
                each.size_bytes,
                type(metric).__name__,
                can_count=getattr(metric, "thresholds", 0) is None,
                can_move=not (on_host or metric.compute_on_cpu),
            )
        else:
            held = each.held.kind, each.held.amounts
            yield from tensors.for_object(
                each.name, each.size_bytes, each.role, held, on_host=on_host
            )
    # A leak's own message adds something only if the search has not found its holder.
    leak = context.leak or ""
    if ("host memory" if on_host else "device memory") in leak and not any(
        each.name in leak for each in memory.objects
    ):
        yield Advice(f"Fix the leak: {leak}", memory.unnamed_bytes)


def _for_failed_work(
    trainer: Trainer, context: FailureContext, memory: MemoryAtFailure, site: KnownSite | None
) -> Iterator[Advice]:
    request = memory.request
    if site is not None and site.activity in ("load", "other"):
        size_bytes = _index_bytes(trainer) if site is SAMPLER else request.size_bytes
        # What has been read so far has no owner yet.
        size_bytes += memory.unnamed_bytes if site.activity == "load" else 0
        yield Advice(site.advice(on_host=memory.device.type == "cpu"), size_bytes, is_at_site=True)
    if site is None or site.activity not in ("update", "weights", "save"):
        yield from tensors.for_computation(
            memory.computation,
            request,
            _vocabulary_layer(trainer.lightning_module),
            needs_gradients=context.stage == "train" and not (site and site.activity == "hook"),
        )
    if context.has_longer_rows:
        step = (*memory.computation, request)
        yield from tensors.for_long_batch(sum(each.size_bytes for each in step))


def _index_bytes(trainer: Trainer) -> int:
    lengths = [0]
    for loader in active_loaders(trainer):
        with suppress(AttributeError, TypeError):
            lengths.append(len(loader.dataset))
    return _BYTES_PER_INDEX * max(lengths)


def _vocabulary_layer(module: nn.Module) -> tuple[str, int] | None:
    """The name and width of the widest linear layer, if no other one reads its output."""
    linear = {name: each for name, each in module.named_modules() if isinstance(each, nn.Linear)}
    width, name = max(((each.out_features, name) for name, each in linear.items()), default=(0, ""))
    is_read = any(each.in_features == width for each in linear.values())
    return None if is_read or width < _LEAST_VOCABULARY else (name, width)


def _size(held: Sequence[torch.Tensor]) -> int:
    return sum(each.numel() * each.element_size() for each in held)
