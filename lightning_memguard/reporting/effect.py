"""What recovery did to training, judged from the kinds of a run's events and from its gauges."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from lightning_memguard.reporting.ranks import RankFacts

RECOVERIES = ("oom_recovered", "recompute_enabled", "offload_enabled")
_CHANGES = {
    "inexact_split": "micro-batches did not add up to the whole batch",
    "amp_enabled": "mixed precision was switched on",
    "batch_skipped": "batches were left out",
}


@dataclass(frozen=True)
class TrainingEffect:
    """How a run compares with one that had enough memory."""

    level: Literal["same weights", "same distribution, other random draws", "unverified", "changed"]
    reason: str

    def __str__(self) -> str:
        return f"Effect on training: {self.level} ({self.reason})."


def effect_on_training(ranks: Mapping[int, RankFacts]) -> TrainingEffect | None:
    """The worst effect on any rank, or None where there is nothing to claim."""
    # Not the count of recoveries: it outlives a resume, and the events that qualify it do not.
    kinds = {kind for facts in ranks.values() for kind, count in facts.events.items() if count}
    # A resumed run keeps mixed precision on without a new event.
    if any(facts.peaks.get("amp_flag") for facts in ranks.values()):
        kinds.add("amp_enabled")

    if "oom_fatal" in kinds:
        # The optimizer may have stopped half-way. The event's own account says what is safe.
        return None
    if reasons := [f"{reason}: see {kind}" for kind, reason in _CHANGES.items() if kind in kinds]:
        return TrainingEffect("changed", "; ".join(reasons))
    if "unverified_split" in kinds:
        return TrainingEffect("unverified", "a split could not be checked: see unverified_split")
    if "random_split" in kinds:
        return TrainingEffect("same distribution, other random draws", "see random_split")
    if kinds.intersection(RECOVERIES):
        return TrainingEffect("same weights", "as with enough memory, to rounding")
    return None
