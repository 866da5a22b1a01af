"""What each rank used, and whether one uses far more than the rest."""

import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_memguard.reporting.tally import RecoveryTally
from lightning_memguard.units import MIB, format_bytes

# Rank 0's loggers alone can take 150 MiB.
_IMBALANCE_RATIO, _IMBALANCE_MIB = 1.25, 200

PEAK_LABELS = {
    "device_peak_mib": "device",
    "host_peak_mib": "process",
    "workers_pss_mib": "workers",
}

_REMEDIES = {
    "device_peak_mib": (
        "device memory",
        "The fullest rank sets the batch size for all. Look for longer batches on it, and for "
        "work that it does alone, such as sampling or gathering outputs.",
    ),
    # Not the kernel's mark, which on rank 0 includes the saving of checkpoints.
    "host_rss_mib": (
        "host memory between steps",
        "Look for longer batches on it, and for data or outputs that it alone keeps.",
    ),
}


@dataclass(frozen=True)
class RankFacts:
    """One rank's run in brief.

    Attributes:
        peaks: The maximum of each column of ``history()``.
        events: How many events of each kind it had.
        tally: How its steps ran.
    """

    peaks: Mapping[str, float] = field(default_factory=dict)
    events: Mapping[str, int] = field(default_factory=dict)
    tally: RecoveryTally = field(default_factory=RecoveryTally)

    def __post_init__(self) -> None:
        # The run files of 0.1 have only the samples, and not the kernel's high-water mark.
        if "host_rss_mib" in self.peaks:
            peaks = {"host_peak_mib": self.peaks["host_rss_mib"], **self.peaks}
            object.__setattr__(self, "peaks", peaks)

    @property
    def counts(self) -> Counter[str]:
        """As ``events``, but with every recovery, also those from before a resume."""
        recoveries = int(self.peaks.get("recoveries_count", 0))
        return Counter(self.events) | Counter(oom_recovered=recoveries)


def total_counts(ranks: Mapping[int, RankFacts]) -> Counter[str]:
    """How many events of each kind all ranks had."""
    return sum((facts.counts for facts in ranks.values()), Counter())


def format_mib(mib: float) -> str:
    """Write a value of a ``_mib`` column in the unit that suits it."""
    return format_bytes(mib * MIB)


def imbalance(ranks: Mapping[int, RankFacts]) -> str | None:
    """A warning if the fullest rank is well above the usual one, on the device or the host."""
    for column, (memory, remedy) in _REMEDIES.items():
        peaks = {
            rank: facts.peaks[column] for rank, facts in ranks.items() if column in facts.peaks
        }
        if len(peaks) < 2:
            continue
        fullest = max(peaks, key=peaks.__getitem__)
        most, usual = peaks[fullest], statistics.median_low(peaks.values())
        if most >= usual * _IMBALANCE_RATIO and most - usual >= _IMBALANCE_MIB:
            return (
                f"memory is imbalanced: rank {fullest} peaked at {format_mib(most)} of {memory}, "
                f"where the usual rank peaked at {format_mib(usual)}.\n  {remedy}"
            )
    return None
