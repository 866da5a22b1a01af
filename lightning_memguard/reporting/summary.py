"""The few lines that close a run."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from lightning_memguard.reporting.next_run import NEXT_RUN, how_steps_ran, settings
from lightning_memguard.reporting.ranks import PEAK_LABELS, RankFacts, format_mib, total_counts
from lightning_memguard.reporting.tally import merged
from lightning_memguard.reporting.verdict import effect_on_training
from lightning_memguard.user_text import printable

_MOST_ROWS = 8
_LIMITS = {"device_peak_mib": "device_limit_mib"}


def summary(
    ranks: Mapping[int, RankFacts], *, ending: str, world_size: int, folder: Path | None
) -> Text:
    """Peaks, how the steps ran, what that did to training, and settings for the next run.

    Args:
        ranks: The ranks that are known; after an exception, only this one.
        ending: How the run ended, such as ``fit finished``.
    """
    lines = [Text.assemble(("[memguard]", "bold"), " Summary: ", printable(ending))]
    if len(ranks) < world_size:
        known = ", ".join(map(str, ranks))
        lines.append(Text(f"This covers only rank {known}, of {world_size} ranks."))
    lines += _peaks_by_rank(ranks) if len(ranks) > 1 else _peaks(*ranks.values())
    counts, tally = total_counts(ranks), merged(facts.tally for facts in ranks.values())
    lines += map(Text, how_steps_ran(tally))
    lines.append(Text(f"Events: {_list(counts)}"))
    if counts["batch_skipped"]:
        lines.append(Text(f"Skipped batches: {counts['batch_skipped']:,}", "yellow"))
    if effect := effect_on_training(ranks):
        lines.append(Text(str(effect), "green" if effect.level == "same weights" else "yellow"))
    if folder is not None:
        lines.append(Text(printable(f"Report: lightning-memguard report {_quote(folder)}")))
    # After a fatal error the steps that passed say little, and the error has its own advice.
    if not counts["oom_fatal"] and (changes := settings(tally)):
        lines += [Text(NEXT_RUN, "bold"), *(Text(f"  {printable(line)}") for line in changes)]
    return Text("\n  ").join(lines)


def _quote(folder: Path) -> str:
    return shlex.quote(folder.as_posix())


def _list(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) or "none"


def _peak(facts: RankFacts, column: str) -> str:
    if column not in facts.peaks:
        return "-"
    limit = facts.peaks.get(_LIMITS.get(column, ""))
    return format_mib(facts.peaks[column]) + (f" of {format_mib(limit)}" if limit else "")


def _peaks(facts: RankFacts) -> list[Text]:
    peaks = [
        f"{label} {_peak(facts, column)}"
        for column, label in PEAK_LABELS.items()
        if facts.peaks.get(column)
    ]
    if limit := facts.peaks.get("host_limit_mib"):
        peaks[-1:] = [f"{last} (host limit {format_mib(limit)})" for last in peaks[-1:]]
    return [Text(f"Peak memory: {', '.join(peaks)}")] if peaks else []


def _peaks_by_rank(ranks: Mapping[int, RankFacts]) -> list[Text]:
    columns = [name for name in PEAK_LABELS if any(f.peaks.get(name) for f in ranks.values())]
    fullest = sorted(ranks, key=lambda rank: [-ranks[rank].peaks.get(name, 0) for name in columns])
    table = Table(
        "", *(f"{PEAK_LABELS[name]} peak" for name in columns), "events", box=None, pad_edge=False
    )
    for rank in sorted(fullest[:_MOST_ROWS]):
        facts = ranks[rank]
        table.add_row(
            f"rank {rank}", *(_peak(facts, name) for name in columns), _list(facts.counts)
        )
    rows = Console(width=200).render_lines(table, pad=False)
    lines = [Text("".join(segment.text for segment in row).rstrip()) for row in rows]
    if len(ranks) > _MOST_ROWS:
        lines.append(Text(f"These are the {_MOST_ROWS} fullest of {len(ranks)} ranks."))
    return lines
