"""Turns a ``RecoveryResult`` into events. Nothing here changes anything."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_memguard.events import EventKind
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.result import Caveat, Level, RecoveryResult, Split, worst
from lightning_memguard.recovery.step import Stage
from lightning_memguard.units import format_bytes

_STAGES = {"validate": "validation", "test": "testing", "predict": "prediction"}
_WEIGHTING = {
    "rows": "weighted by rows",
    "counted": "weighted by their counted targets",
    "given": "weighted by loss_weight",
    "sum": "with their losses summed",
}
_KINDS: dict[Level, EventKind] = {
    Level.DROPOUT: "random_split",
    Level.OTHER_DRAWS: "random_split",
    Level.UNVERIFIED: "unverified_split",
    Level.BATCH_STATISTICS: "inexact_split",
    Level.DIFFERENT: "inexact_split",
}
_EXPANDABLE = (
    "switched the CUDA allocator's expandable segments on until the run ends, against "
    "fragmentation. In a container, sharing CUDA tensors with other processes can then fail; "
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False forbids the switch."
)
_RECOMPUTE = (
    "activation checkpointing is now on in the model's repeated blocks, for the batches that "
    "would not fit otherwise. Those take longer, and it does not change their update."
)


class EventText(NamedTuple):
    """An event to emit. Of those with one ``topic``, only the first in a run is emitted."""

    kind: EventKind
    text: str
    topic: object = None


def events_of(result: RecoveryResult, stage: Stage, shapes: str, index: int) -> Iterator[EventText]:
    """The events of a batch that has been finished or skipped.

    Args:
        shapes: Its shape against the usual one.
        index: Its ``batch_idx``.
    """
    assert result.plan is not None
    shapes = f" ({shapes})" if shapes else ""
    yield from _announcements(result, result.plan, stage)
    for note in result.notes:
        if note.startswith("overflow memory cannot"):
            yield EventText("notice", f"{note}.", note)
    if result.plan.skip:
        reasons = "; ".join(caveat.reason for caveat in reversed(result.caveats))
        loss = "Its prediction is None."
        if stage == "train":
            loss = "The run will not end on the weights of a run with enough memory."
        text = f"skipped batch {index}{shapes}, since {reasons}. {loss}"
        yield EventText("batch_skipped", "\n".join([text, *describe_attempts(result)]))
        return
    for level in (Level.OMITTED_LOG, Level.REPEATED_EFFECT):
        if caveats := [caveat for caveat in result.caveats if caveat.level is level]:
            yield EventText("notice", _notice(caveats, result), (stage, level))
    if caveat := worst(caveat for caveat in result.caveats if caveat.level in _KINDS):
        kind = _KINDS[caveat.level]
        yield EventText(kind, _explain(caveat, result, stage), (stage, kind))
    failures = result.memory_failures
    where = _STAGES.get(stage) or (failures[0].phase if failures else "an operator")
    text = (
        f"out of memory in {where}{shapes}. {_how(result, result.plan)}. {_verdict(result, stage)}"
    )
    if result.why_whole is not None:
        text += f" It was not split, since {result.why_whole}."
    if result.is_news:
        yield EventText("oom_recovered", text)


def describe_attempts(result: RecoveryResult) -> list[str]:
    """What was tried, and why nothing else was, a sentence each."""
    tried = dict.fromkeys(filter(None, (_name(failure.plan) for failure in result.failures)))
    lines = [f"Tried: {', '.join(tried)}."] if tried else []
    # An option such as `strict=True` keeps its spelling.
    return lines + [
        f"{note if '=' in note.split()[0] else note[0].upper() + note[1:]}."
        for note in result.notes
    ]


def _name(plan: Plan) -> str:
    names = {
        "micro-batches": plan.is_split,
        "activation checkpointing": plan.recompute,
        "overflow memory": plan.offload,
        "no torch.compile": plan.eager,
        f"AMP in {plan.amp}": plan.amp,
    }
    return " with ".join(name for name, is_used in names.items() if is_used)


def _announcements(result: RecoveryResult, plan: Plan, stage: Stage) -> Iterator[EventText]:
    for switch in result.switched_on:
        if switch == "expandable_segments":
            yield EventText("notice", _EXPANDABLE)
        elif switch == "recompute_enabled":
            yield EventText(switch, _RECOMPUTE)
        elif switch == "offload_enabled":
            yield EventText(switch, _offloading(result, stage))
        else:
            text = (
                f"switched mixed precision ({plan.amp}) on for the rest of training, since nothing "
                "exact was left. The parameters stay in float32, but the run will not end on the "
                "weights of a float32 run. OOMRecovery(amp=False) forbids this."
            )
            yield EventText(switch, text)


def _offloading(result: RecoveryResult, stage: Stage) -> str:
    assert result.usage is not None
    text = (
        "tensors that do not fit now go to slower memory, which does not change the results. This "
        f"batch had up to {format_bytes(result.usage.overflow_bytes)} there"
    )
    if result.usual_seconds:
        text += f", and took {result.seconds / result.usual_seconds:.1f} times the usual time"
    changes = "smaller batches or shorter rows, bf16"
    if stage == "train":
        changes += ", a loss that is computed in chunks, or a smaller optimizer"
    return f"{text}. What needs less: {changes}."


def _notice(caveats: list[Caveat], result: RecoveryResult) -> str:
    reasons = "; ".join(list(dict.fromkeys(caveat.reason for caveat in caveats))[:3])
    if caveats[0].level is Level.OMITTED_LOG:
        return f"{reasons}. It is left out for each batch that has to be split."
    if result.split is not None:
        return f"{reasons}, now once for each micro-batch, since the whole batch cannot run."
    return f"{reasons}. {caveats[0].remedy}"


def _verdict(result: RecoveryResult, stage: Stage) -> str:
    subject = "The update is" if stage == "train" else "The results are"
    caveat = worst(result.caveats)
    if caveat is None or caveat.level <= Level.REPEATED_EFFECT:
        return f"{subject} unchanged."
    if caveat.level <= Level.OTHER_DRAWS:
        return f"{subject} from the same distribution, with other random draws."
    if caveat.level is Level.UNVERIFIED:
        return f"{subject} unverified: {caveat.reason}."
    return f"{subject} not the whole batch's: {caveat.reason}."


def _explain(caveat: Caveat, result: RecoveryResult, stage: Stage) -> str:
    where = f"in {_STAGES[stage]}, " if stage in _STAGES else ""
    what = "the update" if stage == "train" else "the result"
    action = "splitting this batch" if result.split else "running this batch again"
    if caveat.level <= Level.OTHER_DRAWS:
        return (
            f"{where}{caveat.reason}. The run goes on as it would have with another seed. "
            "OOMRecovery(strict=True) keeps the draws."
        )
    verb = "may change" if caveat.level is Level.UNVERIFIED else "changes"
    sentences = [f"{where}{action} {verb} {what}: {caveat.reason}."]
    if result.split:
        sentences.append(f"The whole batch cannot run{''.join(f'; {n}' for n in result.notes)}.")
        sentences.append("Lower the batch size until batches fit whole.")
    return " ".join(filter(None, [*sentences, caveat.remedy]))


def _how(result: RecoveryResult, plan: Plan) -> str:
    methods = {
        "with activation checkpointing": plan.recompute,
        f"with {format_bytes(result.offloaded_bytes)} offloaded": result.offloaded_bytes,
        "with the operator that failed run again": plan.offload and not result.offloaded_bytes,
        "without torch.compile": plan.eager,
        f"in {plan.amp}": plan.amp,
    }
    used = [words for words, is_used in methods.items() if is_used]
    if result.split is not None:
        return f"Ran it {', '.join([*_split_words(result.split), *used])}"
    return ", ".join(["Ran it again whole" if result.failures else "Went on whole", *used])


def _split_words(split: Split) -> list[str]:
    sizes = {rows for rows in split.rows if rows is not None}
    text = f"as {len(split.rows)} micro-batches"
    if sizes:
        text += f" of {'up to ' * (len(sizes) > 1)}{max(sizes)} row{'s' * (max(sizes) > 1)}"
    return [text, _WEIGHTING[split.weighting]] if split.weighting else [text]
