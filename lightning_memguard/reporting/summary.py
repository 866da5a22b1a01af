"""The few lines that close a run, and the facts of each rank that they share with the report."""

import shlex
import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rich.text import Text

from lightning_memguard.events import RECOVERIES
from lightning_memguard.reporting.next_run import NEXT_RUN, how_steps_ran, settings
from lightning_memguard.reporting.tally import RecoveryTally, merged
from lightning_memguard.units import format_mib
from lightning_memguard.user_text import printable

PEAKS = {"device_peak_mib": "device", "host_peak_mib": "process", "workers_pss_mib": "workers"}
LIMITS = {"device_peak_mib": "device_limit_mib", "host_peak_mib": "host_limit_mib"}
_MOST_RANKS = 8
_IMBALANCE_RATIO, _IMBALANCE_MIB = 1.25, 200  # Rank 0's loggers alone can take 150 MiB.
# Not the kernel's mark, which on rank 0 includes the saving of checkpoints.
_BALANCED = {"device_peak_mib": "device memory", "host_rss_mib": "host memory between steps"}
_SAME = "Effect on training: same weights (as with enough memory, to rounding)."
_CHANGES = {
    "inexact_split": "micro-batches did not add up to the whole batch",
    "amp_enabled": "mixed precision was switched on",
    "batch_skipped": "batches were left out",
}


@dataclass(frozen=True)
class RankFacts:
    """One rank's maximum of each column, count of each kind of event, and tally."""

    peaks: Mapping[str, float] = field(default_factory=dict)
    events: Mapping[str, int] = field(default_factory=dict)
    tally: RecoveryTally = field(default_factory=RecoveryTally)

    @property
    def counts(self) -> Counter[str]:
        """As ``events``, but with every recovery, also those from before a resume."""
        recoveries = int(self.peaks.get("recoveries_count", 0))
        return Counter(self.events) | Counter(oom_recovered=recoveries)


def total_counts(ranks: Mapping[int, RankFacts]) -> Counter[str]:
    return sum((facts.counts for facts in ranks.values()), Counter())


def imbalance(ranks: Mapping[int, RankFacts]) -> str | None:
    """A warning if the fullest rank is well above the usual one, on the device or the host."""
    for column, memory in _BALANCED.items():
        peaks = {rank: each.peaks[column] for rank, each in ranks.items() if column in each.peaks}
        if len(peaks) < 2:
            continue
        fullest = max(peaks, key=peaks.__getitem__)
        most, usual = peaks[fullest], statistics.median_low(peaks.values())
        if most >= usual * _IMBALANCE_RATIO and most - usual >= _IMBALANCE_MIB:
            return (
                f"memory is imbalanced: rank {fullest} peaked at {format_mib(most)} of {memory}, "
                f"where the usual rank peaked at {format_mib(usual)}.\n  Look for longer batches "
                "on it, and for what it alone does or keeps, such as sampling or gathered outputs."
            )
    return None


def effect_on_training(ranks: Mapping[int, RankFacts]) -> list[str]:
    """Lines on how the run compares with one that had enough memory. The worst rank decides."""
    # Not `counts`: recoveries outlive a resume, and the events that qualify them do not.
    kinds = {kind for facts in ranks.values() for kind, count in facts.events.items() if count}
    # A resumed run keeps mixed precision on without a new event.
    kinds |= {"amp_enabled" for facts in ranks.values() if facts.peaks.get("amp_flag")}
    count = total_counts(ranks)["batch_skipped"]
    skipped = [f"Skipped batches: {count:,}."] if count else []
    if "oom_fatal" in kinds:  # The optimizer may have stopped half-way. The event says if so.
        return skipped
    if reasons := [f"{reason}: see {kind}" for kind, reason in _CHANGES.items() if kind in kinds]:
        effect = f"changed ({'; '.join(reasons)})"
    elif "unverified_split" in kinds:
        effect = "unverified (a split could not be checked: see unverified_split)"
    elif "random_split" in kinds:
        effect = "same distribution, other random draws (see random_split)"
    else:
        return [_SAME] if kinds.intersection(RECOVERIES) else []
    return [f"Effect on training: {effect}.", *skipped]


def summary(
    ranks: Mapping[int, RankFacts], ending: str, world_size: int, folder: Path | None
) -> Text:
    """Peaks, how the steps ran, what that did to training, and settings for the next run."""
    counts, tally = total_counts(ranks), merged(facts.tally for facts in ranks.values())
    lines = [f"[memguard] Summary: {ending}"]
    if len(ranks) < world_size:  # As after an exception.
        lines.append(f"This covers only rank {', '.join(map(str, ranks))}, of {world_size} ranks.")
    fullest = sorted(ranks, key=lambda rank: [-ranks[rank].peaks.get(name, 0) for name in PEAKS])
    for rank in sorted(fullest[:_MOST_RANKS]):
        if len(ranks) > 1:
            peaks = _peaks(ranks[rank]) or "no samples"
            lines.append(f"rank {rank}: {peaks}; events: {_list(ranks[rank].counts)}")
        elif peaks := _peaks(ranks[rank]):
            lines.append(f"Peak memory: {peaks}")
    if len(ranks) > _MOST_RANKS:
        lines.append(f"These are the {_MOST_RANKS} fullest of {len(ranks)} ranks.")
    effect = effect_on_training(ranks)
    lines += [*how_steps_ran(tally), f"Events: {_list(counts)}", *effect]
    if folder is not None:
        lines.append(f"Report: lightning-memguard report {shlex.quote(folder.as_posix())}")
    # After a fatal error the steps that passed say little, and the error has its own advice.
    if not counts["oom_fatal"] and (changes := settings(tally)):
        lines += [NEXT_RUN, *(f"  {line}" for line in changes)]
    styles = dict.fromkeys(effect, "yellow") | {_SAME: "green", lines[0]: "bold", NEXT_RUN: "bold"}
    return Text("\n  ").join(Text(printable(line), styles.get(line, "")) for line in lines)


def _list(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) or "none"


def _peaks(facts: RankFacts) -> str:
    parts = []
    for column, label in PEAKS.items():
        if peak := facts.peaks.get(column):
            limit = facts.peaks.get(LIMITS.get(column, ""))
            note = f" ({column.partition('_')[0]} limit {format_mib(limit)})" if limit else ""
            parts.append(f"{label} {format_mib(peak)}{note}")
    return ", ".join(parts)
