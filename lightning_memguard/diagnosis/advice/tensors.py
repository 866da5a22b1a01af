"""Advice that follows from the tensors that held the memory.

Each function takes the facts that its advice needs, and yields nothing if they do not hold. It says
how much memory the change would free, and ``best_first`` drops it if that is too little.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isclose

from lightning_memguard.diagnosis.advice.leaks import holder_cure
from lightning_memguard.diagnosis.advice.ranking import Advice
from lightning_memguard.memory.breakdown import Allocation, Kind
from lightning_memguard.units import format_bytes

_LEAST_SEQUENCE = 256


@dataclass(frozen=True)
class OptimizerFacts:
    """An optimizer at the moment of the failure.

    Attributes:
        missing_bytes: The parameters for which a failed update had not yet made the state.
        temporary_bytes: What a failed update that had its state copies at once.
        unused_options: Those of ``fused=True`` and ``foreach=False`` that would copy less.
    """

    name: str
    state_bytes: int
    missing_bytes: int = 0
    temporary_bytes: int = 0
    unused_options: tuple[str, ...] = ()


def for_optimizer(optimizer: OptimizerFacts, *, can_shard: bool) -> Iterator[Advice]:
    """Against its temporary copies, and against its state."""
    name, options = optimizer.name, optimizer.unused_options
    if options and not optimizer.missing_bytes:
        yield Advice(
            f"{name}(..., {options[0]})  # {''.join(f'or {each}: ' for each in options[1:])}the "
            f"update failed on temporary copies of {format_bytes(optimizer.temporary_bytes)}",
            optimizer.temporary_bytes,
            is_at_site=True,
        )
    size = format_bytes(optimizer.state_bytes)
    fact = f"takes {size} at any batch size"
    if optimizer.missing_bytes:
        fact = f"does not fit at any batch size: the update failed with {size} of it made"
    yield Advice(
        f"{name}'s state {fact}. {less_state(name, can_shard=can_shard)}",
        0.75 * (optimizer.state_bytes + optimizer.missing_bytes),  # As 8 bits in place of 32 do.
        is_at_site=optimizer.missing_bytes > 0,
    )


def less_state(optimizer_name: str, *, can_shard: bool) -> str:
    """The lighter choices for an optimizer of this class."""
    lighter = {
        "an 8-bit Adam": "Adam" in optimizer_name and "8bit" not in optimizer_name,
        "Adafactor": "Adam" in optimizer_name,
        "SGD": optimizer_name != "SGD",
        "momentum=0": optimizer_name == "SGD",
    }
    sharding = ", or shard them with FSDP" if can_shard else ""
    choices = ", ".join(choice for choice, applies in lighter.items() if applies)
    return f"Use an optimizer with less state ({choices}), or train fewer parameters{sharding}."


def for_overflow(place: str, optimizer_name: str, *, can_shard: bool) -> str:
    """What avoids overflow memory in the ``optimizer``, ``model``, ``checkpoint`` or a hook."""
    if place == "optimizer":
        lighter = less_state(optimizer_name, can_shard=can_shard)
        return f"{lighter} Weights in bf16 need half of what float32 does, and so does their state."
    if place in ("model", "checkpoint"):
        return "Weights in bf16, a smaller model or more memory would avoid that."
    return "Working on less data at a time there would avoid that."


def for_weights(
    weight_bytes: int, gradient_bytes: int, *, is_float32: bool, can_shard: bool, is_moving: bool
) -> Iterator[Advice]:
    """``is_moving`` is whether the error came while they were put on the device."""
    what = "The weights and their gradients take" if gradient_bytes else "The weights take"
    fixes = {
        'Trainer(precision="bf16-true") halves that, and changes the numbers.': is_float32,
        'Trainer(strategy="fsdp") shards them over several GPUs.': can_shard,
        "Quantized weights or a smaller model need less.": True,
    }
    size_bytes = weight_bytes + gradient_bytes
    fix = " ".join(text for text, applies in fixes.items() if applies)
    text = f"{what} {format_bytes(size_bytes)} at any batch size. {fix}"
    yield Advice(text, size_bytes / 2, is_moving)


def for_computation(
    alive: Sequence[Allocation],
    request: Allocation,
    vocabulary_layer: tuple[str, int] | None,
    *,
    needs_gradients: bool,
) -> Iterator[Advice]:
    """Against the tensors of the step or hook that failed. Each counts for one piece of advice.

    Args:
        alive: Its saved activations and variables.
        request: The result that could not be allocated.
        vocabulary_layer: The name and width of a wide linear layer at the model's end.
        needs_gradients: Whether it is a training step.
    """
    rest = [*alive, request]
    if vocabulary_layer is not None:
        name, width = vocabulary_layer
        logits = [each for each in rest if (each.shape or ())[1:][-1:] == (width,)]
        # A request of unknown shape is known by its layer, or by being as large as the logits.
        is_copy = any(isclose(each.size_bytes, request.size_bytes, rel_tol=0.01) for each in logits)
        if request.shape is None and (request.layer == name or is_copy):
            logits.append(request)
        rest = [each for each in rest if each not in logits]
        yield _about(
            logits,
            f"The logits of {name} and the loss's copies of them",
            f"Run {name} and the loss on a chunk of rows or tokens at a time, each chunk under "
            "torch.utils.checkpoint, or use a fused linear cross-entropy.",
        )
    if any("bmm" in each.source.lower() for each in rest):
        scores = list(filter(_is_scores, rest))
        rest = [each for each in rest if not _is_scores(each)]
        yield _about(
            scores,
            "Square products of batched matrices",
            "If they are attention scores, use F.scaled_dot_product_attention in a form that has "
            "a fused kernel, or shorter samples. Otherwise compute them in chunks.",
        )
    fix = "Wrap blocks in torch.utils.checkpoint, or shorten or crop the samples."
    if not needs_gradients:
        fix = "Run it under torch.no_grad(), unless it needs gradients."
    yield _about([each for each in rest if each.kind is Kind.ACTIVATIONS], "Saved activations", fix)
    if request in rest:
        yield Advice(
            f"One result needs {format_bytes(request.size_bytes)}"
            f"{f' ({request})' if request.layer or request.shape else ''}. Compute it in chunks "
            "or from a smaller input, and check its shape for a broadcast that was not meant.",
            # Only a request that is large by itself explains a failure.
            request.size_bytes / 2,
        )


def _about(tensors: Sequence[Allocation], subject: str, fix: str) -> Advice:
    size_bytes = sum(each.size_bytes for each in tensors)
    return Advice(f"{subject} need {format_bytes(size_bytes)}. {fix}", size_bytes)


def _is_scores(tensor: Allocation) -> bool:
    """A square shape is not enough: the feature maps of square images have it too."""
    shape, source = tensor.shape or (), tensor.source.lower()
    is_square = len(shape) > 2 and shape[-1] == shape[-2] >= _LEAST_SEQUENCE
    return is_square and ("bmm" in source or "softmax" in source)


def for_long_batch(step_bytes: int) -> Iterator[Advice]:
    """For a batch whose rows are larger than those of the batches that fitted."""
    yield Advice(
        f"This batch has larger rows than those that fitted, and needs {format_bytes(step_bytes)} "
        "or more. Shorten or crop the largest samples.",
        step_bytes / 2,
    )


def for_object(
    name: str, size_bytes: int, role: str, held: tuple[str, Mapping[str, float]], *, on_host: bool
) -> Iterator[Advice]:
    """For one of the user's objects. ``held`` has the first arguments of ``holder_cure``."""
    kind, amounts = held
    count = round(amounts.get("tensors", 0) + amounts.get("arrays", 0))
    cure = holder_cure(kind, amounts, "host" if on_host else "device")
    if role == "dataset" and on_host:
        cure = 'Map it with np.load(path, mmap_mode="r"), or read each item in __getitem__.'
    elif role == "dataset":
        cure = "Keep it on the host, and Lightning moves each batch."
    elif role == "checkpoint":
        cure = "It is a loaded checkpoint: delete it once its weights are in the model."
    elif role == "traceback":
        cure = "These are an earlier error's frames: set sys.last_traceback, last_value and "
        cure += "last_exc to None."
    elif (
        kind in ("other", "tensor") and not amounts.get("nodes") and (role == "object" or count < 2)
    ):
        cure = "Release it if the run does not need it."
    parts = f" in {count:,} tensors" if count > 1 and role == "container" else ""
    text = f"{name} holds {format_bytes(size_bytes)}{parts}. {cure}"
    # A checkpoint is pure waste, so it goes before things of its size that the run needs.
    yield Advice(text, size_bytes, is_at_site=role == "checkpoint")


def for_metric(
    name: str, size_bytes: int, metric: str, *, can_count: bool, can_move: bool
) -> Iterator[Advice]:
    """For a metric that keeps its inputs. The flags say which of its options are still unused."""
    fixes = {
        f"{metric}(thresholds=200) keeps counts in their place": can_count,
        f"{metric}(compute_on_cpu=True) keeps them on the host": can_move,
    }
    fix = "; ".join(text for text, applies in fixes.items() if applies)
    fix = fix or "Update it with a sample of the predictions, or reset it more often"
    text = f"{name} holds {format_bytes(size_bytes)} of predictions, which compute() copies. {fix}."
    yield Advice(text, size_bytes)
