"""How a run went and what recovery did to its training, judged from its events and gauges."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from lightning_memguard.events import RECOVERIES
from lightning_memguard.reporting.ranks import RankFacts, format_mib, imbalance, total_counts
from lightning_memguard.reporting.run_files import FINISHED, Run

# Worst first. The other kinds need nothing of the user.
WARNINGS = (
    "oom_fatal",
    "worker_died",
    "stall",
    "host_pressure",
    "leak",
    "inexact_split",
    "amp_enabled",
    "batch_skipped",
    "unverified_split",
    "shared_memory_low",
    "workers_reduced",
    "allocator_pressure",
    "rank_imbalance",
)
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
        # The optimizer may have stopped half-way. The event says what is safe.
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


@dataclass(frozen=True)
class RunVerdict:
    """The top of the report."""

    tone: Literal["good", "warn", "bad"]
    headline: str
    details: list[str]
    findings: dict[str, str]


def verdict(run: Run, ranks: Mapping[int, RankFacts]) -> RunVerdict:
    """How the run ended, what that did to training, and the latest warning of each kind."""
    latest = dict(zip(run.events["kind"], run.events["message"], strict=True))
    if warning := imbalance(ranks):
        latest.setdefault("rank_imbalance", warning)
    findings = {kind: latest[kind].partition("\n")[0] for kind in WARNINGS if kind in latest}
    effect, counts = effect_on_training(ranks), total_counts(ranks)
    details = [] if effect is None else [str(effect)]
    if counts["batch_skipped"]:
        details.append(f"Skipped batches: {counts['batch_skipped']:,}.")
    recoveries = counts["oom_recovered"]
    recovered = f"recovering from {recoveries:,} out-of-memory step{'s' * (recoveries != 1)}"

    if run.endings and all(ending == FINISHED for ending in run.endings.values()):
        if recoveries:
            headline = f"The run finished, after {recovered}."
        elif findings:
            headline = "The run finished with warnings."
        elif any(counts[kind] for kind in RECOVERIES):
            headline = "The run finished, with a fallback switched on."
        else:
            headline = "The run finished with no memory trouble."
        return RunVerdict("warn" if findings else "good", headline, details, findings)
    if run.samples.empty and run.events.empty and not any(run.endings.values()):
        return RunVerdict("warn", "Nothing has been recorded.", [], {})

    if recoveries:
        details.insert(0, f"It got that far by {recovered}.")
    headline, cause = _failure(run)
    return RunVerdict("bad", headline, cause + details, findings)


def _failure(run: Run) -> tuple[str, list[str]]:
    def on(rank: int) -> str:
        return f" on rank {rank}" if len(run.endings) > 1 else ""

    fatal = run.events[run.events["kind"] == "oom_fatal"]
    if not fatal.empty:
        step, rank, time = fatal.iloc[-1][["step", "rank", "time"]]
        times = run.samples.reindex(columns=["time"])["time"][run.samples["rank"] == rank]
        # One sample closes a failed run. More mean that it was started again.
        if times.gt(time).sum() <= 1:
            return f"The run ran out of memory{on(rank)} at step {step:,} and could not go on.", []
    steps = [*run.samples["step"].tail(1), *run.events["step"].tail(1)]
    when = f" after step {max(steps):,.0f}" if steps else ""
    errors = {rank: end for rank, end in run.endings.items() if end not in (None, FINISHED)}
    silent = [rank for rank, end in run.endings.items() if end is None]
    details = [f"Error{on(rank)}: {error}" for rank, error in list(errors.items())[:3]]
    if errors and not silent:
        return f"The run was ended by an error{when}.", details
    if errors or len(silent) < len(run.endings):
        details.insert(0, f"No end was recorded on rank {', '.join(map(str, silent))}.")
    elif last_words := _near_host_limit(run):
        details.append(last_words)
    return f"The run was killed{when}, or is still going.", details


def _near_host_limit(run: Run) -> str | None:
    columns = ["host_available_mib", "host_limit_mib"]
    readings = run.samples.reindex(columns=columns).dropna()
    if readings.empty:
        return None
    available, limit = readings.iloc[-1]
    reading = (
        f"At the last sample, {format_mib(available)} of the host's {format_mib(limit)} was free."
    )
    if available < 0.1 * limit:
        return f"{reading} The kernel probably killed it for want of host memory."
    return reading
