"""Turns a ``RecoveryResult`` into events. Nothing here changes anything."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_memguard.events import EventKind
from lightning_memguard.recovery.result import Caveat, Level, RecoveryResult, Split, worst
from lightning_memguard.recovery.step import Stage

STAGE_WORDS = {"validate": "validation", "test": "testing", "predict": "prediction"}
_WEIGHTING = {
    "rows": "weighted by rows",
    "counted": "weighted by their counted targets",
    "given": "weighted by loss_weight",
    "sum": "with their losses summed",
}
_ESTIMATE_IN_TRAINING = (
    " It is only an estimate, which affects training only if your code reads it."
)
_KINDS: dict[Level, EventKind] = {
    Level.ESTIMATE: "notice",
    Level.RANDOM: "random_split",
    Level.UNVERIFIED: "unverified_split",
    Level.INEXACT: "inexact_split",
}


class Message(NamedTuple):
    """An event to give. Of those with one ``topic``, only the first in a run is given."""

    kind: EventKind
    text: str
    topic: object = None


def messages_for(result: RecoveryResult, stage: Stage, batch: str, index: int) -> Iterator[Message]:
    """The events of a batch that has been finished or skipped.

    Args:
        result: What became of it.
        stage: Its loop.
        batch: Its shape against the usual one.
        index: Its ``batch_idx``.
    """
    shapes = f" ({batch})" if batch else ""
    for effect in result.effects:
        if effect.announcement is not None:
            yield Message(*effect.announcement)
    for why in result.unavailable:
        if why.is_notable:
            yield Message("notice", f"{why.reason}.", why.reason)
    if result.plan is not None and result.plan.skips:
        reasons = "; ".join(caveat.reason for caveat in reversed(result.caveats))
        text = (
            f"skipped batch {index}{shapes}, since {reasons}. The run will not end on the weights "
            f"of a run with enough memory. {describe_attempts(result)}"
        )
        yield Message("batch_skipped", text.rstrip())
        return
    about_weights = worst(
        c for c in result.caveats if c.level in _KINDS and c.level > Level.ESTIMATE
    )
    estimate = next((c for c in result.caveats if c.level is Level.ESTIMATE), None)
    if about_weights is not None:
        text = _explain(about_weights, result, stage)
        yield Message(_KINDS[about_weights.level], text, (stage, about_weights.level))
    if estimate is not None and (about_weights is None or about_weights.level < Level.INEXACT):
        consequence = _ESTIMATE_IN_TRAINING * (stage == "train")
        text = f"in a batch that is split, {estimate.reason}.{consequence} {estimate.remedy}"
        yield Message("notice", text.rstrip(), (stage, Level.ESTIMATE))
    if result.has_recovered:
        failures = result.memory_failures
        where = STAGE_WORDS.get(stage) or (failures[0].phase if failures else "an operator")
        text = f"out of memory in {where}{shapes}. {_how(result)}. {_verdict(result, stage)}"
        yield Message("oom_recovered", text)


def describe_attempts(result: RecoveryResult) -> str:
    """What was tried, and why nothing else was, a sentence a line."""
    lines = [f"Tried: {', '.join(result.tried)}."] if result.tried else []
    lines += [f"{_sentence_case(why.reason)}." for why in result.unavailable]
    return "\n".join(lines)


def _sentence_case(text: str) -> str:
    """An option such as ``strict=True`` keeps its spelling."""
    return text if "=" in text.split()[0] else text[0].upper() + text[1:]


def _verdict(result: RecoveryResult, stage: Stage) -> str:
    subject, verb = ("The update", "is") if stage == "train" else ("The results", "are")
    caveat = worst(result.caveats)
    if caveat is None or (caveat.level is Level.ESTIMATE and stage == "train"):
        return f"{subject} {verb} unchanged."
    if caveat.level is Level.RANDOM:
        return f"{subject} {verb} from the same distribution, with other random draws."
    if caveat.level is Level.UNVERIFIED:
        return f"{subject} {verb} unverified: {caveat.reason}."
    differs = "differs" if stage == "train" else "differ"
    return f"{subject} {differs} from the whole batch's: {caveat.reason}."


def _explain(caveat: Caveat, result: RecoveryResult, stage: Stage) -> str:
    where = f"in {STAGE_WORDS[stage]}, " if stage in STAGE_WORDS else ""
    what = "the update" if stage == "train" else "the result"
    action = "splitting this batch" if result.split else "running this batch again"
    if caveat.level is Level.RANDOM:
        return (
            f"{where}{caveat.reason}. The run goes on as it would have with another seed. "
            "OOMRecovery(strict=True) keeps the draws."
        )
    if caveat.level is Level.UNVERIFIED:
        sentences = [f"{where}{action} may change {what}: {caveat.reason}."]
    else:
        sentences = [f"{where}{action} changes {what}: {caveat.reason}."]
        if stage == "train":
            sentences.append(
                "Training goes on, but not to the weights of a run with enough memory."
            )
    if result.split and stage == "train":
        limits = [why.reason for why in result.unavailable if why.caveat is None]
        sentences.append(f"The whole batch does not fit{''.join(f'; {each}' for each in limits)}.")
    sentences += ["Lower the batch size until batches fit whole.", caveat.remedy]
    return " ".join(filter(None, sentences))


def _how(result: RecoveryResult) -> str:
    ways = [effect.words for effect in result.effects if effect.words]
    if result.split is not None:
        return f"Ran it {', '.join([*_split_words(result.split), *ways])}"
    if not result.memory_failures:
        return f"Went on {', '.join(ways)}"
    if result.plan == result.memory_failures[-1].plan and not ways:
        return f"Ran it again whole, after {result.tried[-1]}"
    return ", ".join(["Ran it again whole", *ways])


def _split_words(split: Split) -> list[str]:
    sizes = {rows for rows in split.rows if rows is not None}
    text = f"as {len(split.rows)} micro-batches"
    if sizes:
        text += f" of {'up to ' * (len(sizes) > 1)}{max(sizes)} row{'s' * (max(sizes) > 1)}"
    return [text, _WEIGHTING[split.weighting]] if split.weighting else [text]
