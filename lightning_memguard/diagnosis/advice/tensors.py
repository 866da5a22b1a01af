"""Advice that follows from the tensors that held the memory.

Each function yields nothing if the facts that its advice needs do not hold. It says how much memory
the change would free, and ``best_first`` drops it if that is too little.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import isclose
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import SGD, Optimizer
from torchmetrics import Metric

from lightning_memguard.diagnosis.advice.leaks import holder_cure
from lightning_memguard.memory.breakdown import Allocation, Kind
from lightning_memguard.memory.owners import Owned, breakdown_of, tensors_within
from lightning_memguard.units import KIB, format_bytes

# What would free less of the memory than this is not why it ran out.
_LEAST_SHARE, _LEAST_BYTES = 0.1, 256 * KIB
_LEAST_SEQUENCE, _LEAST_VOCABULARY = 256, 1000
_CURES_BY_ROLE = {
    "host dataset": 'Map it with np.load(path, mmap_mode="r"), or read each item in __getitem__.',
    "device dataset": "Keep it on the host, and Lightning moves each batch.",
    "checkpoint": "It is a loaded checkpoint: delete it once its weights are in the model.",
    "traceback": "It is an earlier error: set sys.last_traceback, last_value and last_exc to None.",
}


class Advice(NamedTuple):
    text: str
    frees_bytes: float
    is_at_site: bool = False  # Whether it is about the work that failed. Then it counts double.


def best_first(candidates: Iterable[Advice], needed_bytes: float) -> list[str]:
    """The advice that frees enough of the memory in use, which counts the request that failed."""
    least_bytes = max(_LEAST_BYTES, _LEAST_SHARE * needed_bytes)
    kept = (each for each in candidates if each.frees_bytes >= least_bytes)
    ranked = sorted(kept, key=lambda each: -each.frees_bytes * (2 if each.is_at_site else 1))
    return list(dict.fromkeys(each.text for each in ranked))


def for_optimizer(
    optimizer: Optimizer, device: torch.device, in_update: bool, can_shard: bool
) -> Iterator[Advice]:
    """Against the temporary copies of an update that failed, and against the state."""
    name, groups, state = type(optimizer).__name__, optimizer.param_groups, optimizer.state
    trained = [p for group in groups for p in group["params"] if in_update and p.grad is not None]
    # A parameter's state is complete when it has as many entries as any other's.
    is_stateless = isinstance(optimizer, SGD) and not any(group["momentum"] for group in groups)
    entries = max([0 if is_stateless else 1, *(len(state.get(p, ())) for p in trained)])
    missing_bytes = sum(p.nbytes for p in trained if len(state.get(p, ())) < entries)
    foreach = groups[0].get("foreach", False)
    is_foreach = device.type == "cuda" if foreach is None else foreach
    options = _that_apply({"fused=True": "fused" in groups[0], "foreach=False": is_foreach})
    if trained and options and not missing_bytes and not groups[0].get("fused"):
        sizes = [p.nbytes for p in trained]
        copied_bytes = sum(sizes) if is_foreach else 2 * max(sizes)
        setting = f"{name}(..., {options[0]})  # {''.join(f'or {each}: ' for each in options[1:])}"
        text = f"{setting}the update failed on temporary copies of {format_bytes(copied_bytes)}"
        yield Advice(text, copied_bytes, is_at_site=True)
    owned = (Owned(each, Kind.OPTIMIZER_STATE) for each in tensors_within(state))
    state_bytes = breakdown_of(owned, device).total_bytes
    fact = "does not fit" if missing_bytes else f"takes {format_bytes(state_bytes)}"
    text = f"{name}'s state {fact} at any batch size. {less_state(name, can_shard=can_shard)}"
    # 8 bits in place of 32 free three quarters.
    yield Advice(text, 0.75 * (state_bytes + missing_bytes), is_at_site=missing_bytes > 0)


def less_state(optimizer_name: str, *, can_shard: bool) -> str:
    """The lighter choices for an optimizer of this class."""
    lighter = {
        "an 8-bit Adam": "Adam" in optimizer_name and "8bit" not in optimizer_name,
        "Adafactor": "Adam" in optimizer_name,
        "momentum=0" if optimizer_name == "SGD" else "SGD": True,
    }
    choices = ", ".join(_that_apply(lighter))
    sharding = ", or shard them with FSDP" if can_shard else ""
    return f"Use an optimizer with less state ({choices}), or train fewer parameters{sharding}."


def for_overflow(place: str, optimizer_name: str, *, can_shard: bool) -> str:
    """What avoids overflow memory in the ``optimizer``, ``model``, ``checkpoint`` or a hook."""
    if place == "optimizer":
        return f"{less_state(optimizer_name, can_shard=can_shard)} Weights in bf16 halve it too."
    if place in ("model", "checkpoint"):
        return "Weights in bf16, a smaller model or more memory would avoid that."
    return "Working on less data at a time there would avoid that."


def for_weights(size_bytes: int, can_halve: bool, can_shard: bool) -> str:
    sentences = {
        f"The weights and any gradients take {format_bytes(size_bytes)} at any batch size.": True,
        'Trainer(precision="bf16-true") halves that, and changes the numbers.': can_halve,
        'Trainer(strategy="fsdp") shards them over several GPUs.': can_shard,
        "Quantized weights or a smaller model need less.": True,
    }
    return " ".join(_that_apply(sentences))


def for_computation(
    alive: Sequence[Allocation], request: Allocation, model: nn.Module, *, needs_gradients: bool
) -> Iterator[Advice]:
    """Against the tensors of the step or hook that failed. Each counts for one piece of advice."""
    rest = [*alive, request]

    def about(tensors: list[Allocation], subject: str, fix: str) -> Advice:
        rest[:] = [each for each in rest if each not in tensors]
        size_bytes = sum(each.size_bytes for each in tensors)
        return Advice(f"{subject} need {format_bytes(size_bytes)}. {fix}", size_bytes)

    # The widest linear layer makes logits if no other one reads its output.
    linear = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    width, name = max(((each.out_features, name) for name, each in linear.items()), default=(0, ""))
    if width >= _LEAST_VOCABULARY and all(each.in_features != width for each in linear.values()):
        logits = [each for each in rest if (each.shape or ())[1:][-1:] == (width,)]
        # A request of unknown shape is known by its layer, or by being as large as the logits.
        is_copy = any(isclose(each.size_bytes, request.size_bytes, rel_tol=0.01) for each in logits)
        if request.shape is None and (request.layer == name or is_copy):
            logits.append(request)
        fix = "Make them in chunks under torch.utils.checkpoint, or use a fused cross-entropy."
        yield about(logits, f"The logits of {name} and the loss's copies of them", fix)
    if any("bmm" in each.source.lower() for each in rest):
        fix = "For attention scores use F.scaled_dot_product_attention. Else make them in chunks."
        yield about(list(filter(_is_scores, rest)), "Square products of batched matrices", fix)
    fix = "Wrap blocks in torch.utils.checkpoint, or shorten or crop the samples."
    fix = fix if needs_gradients else "Run it under torch.no_grad(), unless it needs gradients."
    yield about([each for each in rest if each.kind is Kind.ACTIVATIONS], "Saved activations", fix)
    if request in rest:
        fix = "Compute it in chunks or from a smaller input, and check its shape for a broadcast."
        text = f"One result needs {format_bytes(request.size_bytes)}. {fix}"
        # Only a request that is large by itself explains a failure.
        yield Advice(text, request.size_bytes / 2)


def _is_scores(tensor: Allocation) -> bool:
    """A square shape is not enough: the feature maps of square images have it too."""
    shape, source = tensor.shape or (), tensor.source.lower()
    is_square = len(shape) > 2 and shape[-1] == shape[-2] >= _LEAST_SEQUENCE
    return is_square and ("bmm" in source or "softmax" in source)


def for_long_batch(step_bytes: int) -> Advice:
    text = "This batch has larger rows than those that fitted. Shorten or crop the largest samples."
    return Advice(text, step_bytes / 2)


def for_object(
    name: str, size_bytes: int, role: str, kind: str, amounts: Mapping[str, float], resource: str
) -> Advice:
    """For one of the user's objects. The last three are the arguments of ``holder_cure``."""
    count = round(amounts.get("tensors", 0) + amounts.get("arrays", 0))
    cure = _CURES_BY_ROLE.get(f"{resource} dataset" if role == "dataset" else role)
    is_one_thing = kind in ("other", "tensor") and (role == "object" or count < 2)
    if cure is None and is_one_thing and not amounts.get("nodes"):
        cure = "Release it if the run does not need it."
    parts = f" in {count:,} tensors" if count > 1 and role == "container" else ""
    held = f"{name} holds {format_bytes(size_bytes)}{parts}."
    # A checkpoint is pure waste, so it goes before things of its size that the run needs.
    is_waste = role == "checkpoint"
    return Advice(f"{held} {cure or holder_cure(kind, amounts, resource)}", size_bytes, is_waste)


def for_metric(name: str, size_bytes: int, metric: Metric) -> Advice:
    """For a metric that keeps its inputs."""
    cls = type(metric).__name__
    can_move = metric.device.type != "cpu" and not metric.compute_on_cpu
    fixes = {
        f"{cls}(thresholds=200) keeps counts instead": getattr(metric, "thresholds", 0) is None,
        f"{cls}(compute_on_cpu=True) keeps them on the host": can_move,
    }
    fix = "; ".join(_that_apply(fixes)) or "Update it with a sample, or reset it more often"
    text = f"{name} holds {format_bytes(size_bytes)} of predictions, which compute() copies. {fix}."
    return Advice(text, size_bytes)


def _that_apply(choices: Mapping[str, bool]) -> list[str]:
    return [text for text, applies in choices.items() if applies]
