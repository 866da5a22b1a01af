"""Advice that follows from what held the memory. It names no option that is already set."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.optim import SGD, Optimizer
from torchmetrics import Metric

from lightning_memguard.diagnosis.tracebacks import Site
from lightning_memguard.memory.breakdown import Kind
from lightning_memguard.memory.owners import tensors_within
from lightning_memguard.trainer.oom_report.evidence import MemoryAtFailure
from lightning_memguard.trainer.oom_report.holders import Holder
from lightning_memguard.trainer.strategies import is_sharded
from lightning_memguard.units import GIB, format_bytes

# What holds less of the memory than this is not why it ran out.
_LEAST_SHARE = 0.2
# A holder need not be as large, since all of it can usually be freed.
_LEAST_HOLDER_SHARE = 0.1
# About the most that Python, torch and their libraries take of host memory.
_LIBRARY_BYTES = GIB
_MOST_REMEDIES = 4
_LEAST_VOCABULARY = 1000
_LEAST_SEQUENCE = 256


@dataclass(frozen=True)
class Remedy:
    """One piece of advice.

    Attributes:
        size_bytes: The memory that it is about, by which remedies are ranked.
        text: The line to paste, if there is one, and why.
        is_at_site: Whether it is about the very work that failed, which puts it first.
    """

    size_bytes: int
    text: str
    is_at_site: bool = False


def remedies(
    trainer: Trainer, evidence: MemoryAtFailure, site: Site | None, requested_bytes: int
) -> tuple[str, ...]:
    """The best first. There is none if the breakdown does not show why memory ran out."""
    in_use = evidence.breakdown.total_bytes
    if evidence.device.type == "cpu":
        in_use = max(in_use, evidence.process_bytes - _LIBRARY_BYTES)
    needed = in_use + (evidence.wanted.size_bytes if evidence.wanted else requested_bytes)
    least = max(1, _LEAST_SHARE * needed)
    found = [
        *_for_saving(trainer, site),
        *_for_optimizers(trainer, evidence, site),
        *_for_weights(trainer, evidence, site),
        *(_for_the_step(trainer, evidence) if site in (None, "loss", "hook") else ()),
    ]
    found = [each for each in found if each.is_at_site or each.size_bytes >= least]
    holders = list(_for_holders(trainer, evidence, site, _LEAST_HOLDER_SHARE * needed))
    # A holder that outweighs the failed work is the cause, wherever the last straw fell.
    most = max((each.size_bytes for each in found + holders if each.is_at_site), default=math.inf)
    found += [replace(h, is_at_site=True) if h.size_bytes > 2 * most else h for h in holders]
    found.sort(key=lambda each: (not each.is_at_site, -each.size_bytes))
    return tuple(dict.fromkeys(each.text for each in found))[:_MOST_REMEDIES]


def _for_holders(
    trainer: Trainer, evidence: MemoryAtFailure, site: Site | None, least: float
) -> Iterator[Remedy]:
    for holder in evidence.holders:
        if holder.size_bytes >= least and not holder.is_dataset:
            holds = f"{holder.name} holds {format_bytes(holder.size_bytes)}"
            text = _release(holder, holds, _metric_of(trainer, holder), evidence.device)
            # An epoch's outputs are what its last hook joins, and a checkpoint is pure waste.
            yield Remedy(holder.size_bytes, text, site == "epoch_end" or holder.is_checkpoint)


def _release(holder: Holder, holds: str, metric: Metric | None, device: torch.device) -> str:
    amounts = holder.held.amounts
    if holder.is_checkpoint:
        return f"{holds}, a loaded checkpoint. Delete it once its weights are in the model."
    if holder.held.kind == "predictions":
        return f"{holds}. Pass return_predictions=False, and save them with a BasePredictionWriter."
    if metric is not None:
        return _smaller_metric(holds, metric, device)
    count = round(amounts.get("tensors", 0))
    holds += f" in {count:,} tensors" if count > 1 else ""
    if amounts.get("nodes"):
        return f"{holds}, with their graphs. Store tensor.detach() or tensor.item()."
    if amounts.get("unviewed", 0) > holder.size_bytes / 2:
        return f"{holds}: slices, which keep their whole tensors alive. Store tensor.clone()."
    elsewhere = "write them to disk" if device.type == "cpu" else "store tensor.cpu()"
    if holder.has_attributes or count == 1 or not (count or amounts.get("arrays")):
        return f"{holds}. Release it if the run does not need it."
    return f"{holds}. Keep a running result in place of every output, or {elsewhere}."


def _metric_of(trainer: Trainer, holder: Holder) -> Metric | None:
    module = trainer.lightning_module
    found = dict(module.named_modules(prefix=type(module).__name__)).get(holder.name)
    return found if isinstance(found, Metric) else None


def _smaller_metric(holds: str, metric: Metric, device: torch.device) -> str:
    name, fixes = type(metric).__name__, []
    if getattr(metric, "thresholds", 0) is None:
        fixes.append(f"{name}(thresholds=200) keeps counts in their place")
    if device.type != "cpu" and not metric.compute_on_cpu:
        fixes.append(f"{name}(compute_on_cpu=True) keeps them on the host")
    fix = "; ".join(fixes) or "Update it with a sample of the predictions, or reset it more often"
    return f"{holds} of predictions, which compute() copies. {fix}."


def _for_saving(trainer: Trainer, site: Site | None) -> Iterator[Remedy]:
    if site != "save":
        return
    size_bytes = _weights_bytes(trainer) + sum(map(_state_bytes, trainer.optimizers))
    yield Remedy(
        size_bytes,
        f"Lightning builds a checkpoint ({format_bytes(size_bytes)}) in host memory before it "
        "writes it. Give Trainer(plugins=...) a TorchCheckpointIO whose save_checkpoint calls "
        "torch.save(checkpoint, path), which needs no such copy.",
        is_at_site=True,
    )
    callback = trainer.checkpoint_callback
    if getattr(callback, "save_weights_only", None) is False:
        text = "ModelCheckpoint(save_weights_only=True)  # smaller, but a run cannot resume from it"
        yield Remedy(size_bytes - 1, text, is_at_site=True)


def _for_optimizers(
    trainer: Trainer, evidence: MemoryAtFailure, site: Site | None
) -> Iterator[Remedy]:
    in_update = site == "optimizer"
    for optimizer in trainer.optimizers:
        name, state_bytes = type(optimizer).__name__, _state_bytes(optimizer)
        is_making_state = in_update and _is_making_state(optimizer, evidence)
        if in_update and not is_making_state and (text := _fewer_temporaries(optimizer)):
            yield Remedy(evidence.breakdown.total_bytes, text, is_at_site=True)
        if state_bytes or is_making_state:
            size = format_bytes(state_bytes)
            fact = f"takes {size} at any batch size"
            if is_making_state:
                fact = f"does not fit at any batch size: the update failed with {size} of it made"
            fix = _less_state(optimizer, can_shard=_can_shard(trainer, evidence))
            yield Remedy(state_bytes, f"{name}'s state {fact}. {fix}", in_update)


def _is_making_state(optimizer: Optimizer, evidence: MemoryAtFailure) -> bool:
    """Whether the update failed before every parameter with a gradient had its state."""
    groups = optimizer.param_groups
    trained = [each for group in groups for each in group["params"] if each.grad is not None]
    if isinstance(optimizer, SGD) and not any(group["momentum"] for group in groups):
        return False
    lacks_state = not all(optimizer.state.get(each) for each in trained)
    return bool(trained) and (lacks_state or "_init_group" in evidence.functions)


def _fewer_temporaries(optimizer: Optimizer) -> str | None:
    name, group = type(optimizer).__name__, optimizer.param_groups[0]
    if group.get("fused"):
        return None
    is_on_gpu = any(each.is_cuda for each in group["params"])
    is_foreach = "foreach" in group and (
        is_on_gpu if group["foreach"] is None else group["foreach"]
    )
    options = ["fused=True"] * ("fused" in group) + ["foreach=False"] * is_foreach
    if not options:
        return None
    copied = "all parameters at once" if is_foreach else "each parameter"
    return (
        f"{name}(..., {options[0]})  # {f'or {options[1]}: ' if options[1:] else ''}its state "
        f"is in place, and the update failed on its temporary copies of {copied}"
    )


def _can_shard(trainer: Trainer, evidence: MemoryAtFailure) -> bool:
    return evidence.device.type != "cpu" and not is_sharded(trainer)


def _less_state(optimizer: Optimizer, *, can_shard: bool) -> str:
    name = type(optimizer).__name__
    lighter = {
        "an 8-bit Adam": "Adam" in name and "8bit" not in name,
        "Adafactor": "Adam" in name,
        "SGD": not isinstance(optimizer, SGD),
        "momentum=0": isinstance(optimizer, SGD),
    }
    sharding = ", or shard them with FSDP" if can_shard else ""
    choices = ", ".join(choice for choice, applies in lighter.items() if applies)
    return f"Use an optimizer with less state ({choices}), or train fewer parameters{sharding}."


def _for_weights(
    trainer: Trainer, evidence: MemoryAtFailure, site: Site | None
) -> Iterator[Remedy]:
    # In set-up nothing else is on the device yet, however the model was being moved.
    is_moving = site == "weights" or (
        site is None and not trainer.state.stage and not evidence.hook
    )
    size_bytes = evidence.breakdown.bytes_of(Kind.WEIGHTS, Kind.GRADIENTS)
    what = "The weights and their gradients take"
    if is_moving or not evidence.breakdown.bytes_of(Kind.GRADIENTS):
        size_bytes = _weights_bytes(trainer) if is_moving else size_bytes
        what = "The weights do not fit: they take" if is_moving else "The weights take"
    parameters = trainer.lightning_module.parameters()
    fixes = []
    if trainer.precision != "bf16-true" and any(each.dtype == torch.float32 for each in parameters):
        fixes.append('Trainer(precision="bf16-true") halves that, and changes the numbers')
    if _can_shard(trainer, evidence):
        fixes.append('Trainer(strategy="fsdp") shards them over several GPUs')
    fixes.append("Quantized weights or a smaller model need less")
    text = f"{what} {format_bytes(size_bytes)}, at any batch size. {'. '.join(fixes)}."
    yield Remedy(size_bytes, text, is_moving)


def _for_the_step(trainer: Trainer, evidence: MemoryAtFailure) -> Iterator[Remedy]:
    wanted, breakdown = evidence.wanted, evidence.breakdown
    made = [each for each in breakdown.largest() if each.kind in (Kind.ACTIVATIONS, Kind.OTHER)]
    made += [wanted] if wanted is not None and wanted.shape else []
    shapes = [(each, each.shape) for each in made if each.shape and len(each.shape) > 1]
    explained = []
    if head := _vocabulary_layer(trainer.lightning_module):
        name, vocabulary = head
        explained = [each for each, shape in shapes if shape[-1] == vocabulary]
        size_bytes = sum(each.size_bytes for each in explained)
        yield Remedy(
            size_bytes,
            f"The logits of {name} and the loss's copies of them need {format_bytes(size_bytes)}. "
            f"Run {name} and the loss on a chunk of tokens at a time, each chunk under "
            "torch.utils.checkpoint, or use a fused linear cross-entropy.",
        )
    scores = [each for each, s in shapes if len(s) > 2 and s[-1] == s[-2] >= _LEAST_SEQUENCE]
    size_bytes = sum(each.size_bytes for each in scores)
    yield Remedy(
        size_bytes,
        f"Square matrices like attention scores need {format_bytes(size_bytes)}. Use "
        "F.scaled_dot_product_attention in a form that has a fused kernel, or shorter samples.",
    )
    explained += scores
    if wanted is not None and wanted not in explained:
        yield Remedy(
            wanted.size_bytes,
            f"One result needs {format_bytes(wanted.size_bytes)}: {wanted}. Check that shape for "
            "a broadcast that was not meant, or compute it in chunks.",
        )
    size_bytes = breakdown.bytes_of(Kind.ACTIVATIONS)
    size_bytes -= sum(each.size_bytes for each in explained if each.kind is Kind.ACTIVATIONS)
    fix = "Shorten or crop the largest samples, or let the step hold fewer tensors in variables."
    if not trainer.training or evidence.hook:
        fix = "Run it under torch.no_grad(), unless it needs gradients."
    yield Remedy(size_bytes, f"Saved activations take {format_bytes(size_bytes)}. {fix}")


def _vocabulary_layer(module: nn.Module) -> tuple[str, int] | None:
    """The name and width of the widest linear layer, if no other one reads its output."""
    widths = sorted(
        (layer.out_features, name)
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear)
    )
    if not widths or widths[-1][0] < _LEAST_VOCABULARY:
        return None
    width, name = widths[-1]
    reads_it = any(isinstance(m, nn.Linear) and m.in_features == width for m in module.modules())
    return None if reads_it else (name, width)


def _weights_bytes(trainer: Trainer) -> int:
    module = trainer.lightning_module
    tensors = (*module.parameters(), *module.buffers())
    return sum(t.numel() * t.element_size() for t in tensors if not nn.parameter.is_lazy(t))


def _state_bytes(optimizer: Optimizer) -> int:
    return sum(each.numel() * each.element_size() for each in tensors_within(optimizer.state))
