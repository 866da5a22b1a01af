"""The HTML report: one page that needs no other file, no script and no network."""

import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from lightning_memguard.events import RECOVERIES, Event
from lightning_memguard.reporting import next_run, run_files, summary
from lightning_memguard.reporting.charts import charts
from lightning_memguard.reporting.run_files import FINISHED, Run
from lightning_memguard.reporting.summary import RankFacts
from lightning_memguard.reporting.tally import merged
from lightning_memguard.units import format_bytes, format_mib
from lightning_memguard.user_text import printable

# Worst first. The other kinds need nothing of the user.
_FAILURES = ("oom_fatal", "worker_died", "stall", "host_pressure", "leak")
_CHANGES = ("inexact_split", "amp_enabled", "batch_skipped", "unverified_split")
_SLOWDOWNS = ("shared_memory_low", "workers_reduced", "allocator_pressure", "rank_imbalance")
_WARNINGS = (*_FAILURES, *_CHANGES, *_SLOWDOWNS)


def write_report(
    run: Run, path: str | os.PathLike[str] | None, known: Mapping[int, RankFacts] | None = None
) -> Path:
    """Write the page to a file or a folder. ``known`` serves ranks whose samples ``run`` lacks."""
    target = Path(path or run.folder or "memguard-report.html")
    if target.is_dir():
        target /= "report.html"
    page = _render(run, _rank_facts(run, known or {}))
    target.parent.mkdir(parents=True, exist_ok=True)
    run_files.replace_file(target, page)
    return target


def live_run(
    history: pd.DataFrame, events: list[Event], endings: dict[int, str | None], folder: Path | None
) -> Run:
    """What a callback remembers, joined with its run files where there are any."""
    records = [run_files.event_record(event) for event in events]
    table = pd.DataFrame(records, columns=run_files.EVENT_COLUMNS)
    stored = Run(history[:0], table[:0], {})
    with contextlib.suppress(FileNotFoundError):
        stored = run_files.load_run(folder) if folder else stored
    return dataclasses.replace(
        stored,
        samples=_union(stored.samples, history, ["rank", "time", "step"]),
        events=_union(stored.events, table, ["time", "rank", "kind", "message"]),
        endings=stored.endings | endings,
        breakdowns=stored.breakdowns | run_files.breakdowns_in(records),
    )


def _union(first: pd.DataFrame, second: pd.DataFrame, key: list[str]) -> pd.DataFrame:
    if first.empty or second.empty:
        return second if first.empty else first
    both = pd.concat([first, second]).drop_duplicates(key)
    return both.sort_values(key[:2], kind="stable", ignore_index=True)


def _rank_facts(run: Run, known: Mapping[int, RankFacts]) -> dict[int, RankFacts]:
    maxima = run.samples.groupby("rank").max(numeric_only=True)
    sampled: dict[Any, Any] = {rank: row.dropna().to_dict() for rank, row in maxima.iterrows()}
    ranks = {}
    for rank in sorted({*run.endings, *run.tallies, *known, *sampled, *run.events["rank"]}):
        own = known.get(rank, RankFacts())
        peaks = {**own.peaks, **sampled.get(rank, {})}
        if "host_rss_mib" in peaks:  # The run files of 0.1 lack the kernel's high-water mark.
            peaks.setdefault("host_peak_mib", peaks["host_rss_mib"])
        counts = Counter(run.events["kind"][run.events["rank"] == rank]) | Counter(own.events)
        ranks[int(rank)] = RankFacts(peaks, counts, own.tally or run.tallies.get(rank, own.tally))
    return ranks


def _render(run: Run, ranks: Mapping[int, RankFacts]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_memguard.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.filters.update(mib=format_mib, bytes=format_bytes, commas="{:,.0f}".format)
    counts, tally = summary.total_counts(ranks), merged(each.tally for each in ranks.values())
    latest = dict(zip(run.events["kind"], run.events["message"], strict=True))
    latest.setdefault("rank_imbalance", summary.imbalance(ranks))
    findings = {kind: latest[kind].partition("\n")[0] for kind in _WARNINGS if latest.get(kind)}
    tone, headline, *details = _verdict(run, counts, has_warnings=bool(findings))
    # The first and last few events of each kind, so that the page stays readable.
    kinds = run.events.groupby("kind")
    from_an_end = kinds.cumcount().clip(upper=kinds.cumcount(ascending=False))
    shown = run.events[from_an_end < run.events["kind"].map(lambda k: 2 if k in RECOVERIES else 10)]
    times = run.samples.get("time", pd.Series(dtype=float)).dropna()
    # The first fit's footprint: a later test or predict has one too, but no backward.
    first = run.samples.groupby("rank").first().head(1)
    return templates.get_template("report.html").render(
        run=run,
        ranks=ranks,
        tone=tone,
        headline=headline,
        details=[*next_run.how_steps_ran(tally), *details, *summary.effect_on_training(ranks)],
        next_run=next_run.NEXT_RUN,
        settings=[] if counts["oom_fatal"] else next_run.settings(tally),
        findings=findings,
        counts=counts,
        elapsed=timedelta(seconds=round(times.max() - times.min())) if len(times) else None,
        highest=pd.DataFrame([dict(each.peaks) for each in ranks.values()]).max().to_dict(),
        peak_labels=summary.PEAKS,
        limits=summary.LIMITS,
        charts=charts(run.samples, run.events),
        footprint=first.iloc[0].dropna().to_dict() if len(first) else {},
        events=shown.to_dict("records"),
        hidden=Counter(run.events["kind"]) - Counter(shown["kind"]),
        tones=dict.fromkeys(RECOVERIES, "good") | dict.fromkeys(_WARNINGS, "warn"),
    )


def _verdict(run: Run, counts: Counter[str], *, has_warnings: bool) -> list[str]:
    """The tone, the headline and the details of how the run ended."""
    count = counts["oom_recovered"]
    recovering = f"recovering from {count:,} out-of-memory step{'s' * (count != 1)}"
    if set(run.endings.values()) == {FINISHED}:
        if count:
            return ["warn" if has_warnings else "good", f"The run finished, after {recovering}."]
        if has_warnings:
            return ["warn", "The run finished with warnings."]
        if any(counts[kind] for kind in RECOVERIES):
            return ["good", "The run finished, with a fallback switched on."]
        return ["good", "The run finished with no memory trouble."]
    if run.samples.empty and run.events.empty and not any(run.endings.values()):
        return ["warn", "Nothing has been recorded."]
    return ["bad", *_failure(run), *([f"It got that far by {recovering}."] if count else [])]


def _failure(run: Run) -> list[str]:
    on = " on rank {}".format if len(run.endings) > 1 else "".format
    if not (fatal := run.events[run.events["kind"] == "oom_fatal"]).empty:
        step, rank, time = fatal.iloc[-1][["step", "rank", "time"]]
        times = run.samples.reindex(columns=["time"])["time"][run.samples["rank"] == rank]
        if times.gt(time).sum() <= 1:  # One sample closes a failed run. More mean a new start.
            return [f"The run ran out of memory{on(rank)} at step {step:,} and could not go on."]
    steps = [*run.samples["step"].tail(1), *run.events["step"].tail(1)]
    when = f" after step {max(steps):,.0f}" if steps else ""
    errors = [f"Error{on(n)}: {end}" for n, end in run.endings.items() if end and end != FINISHED]
    silent = [str(rank) for rank, end in run.endings.items() if end is None]
    if errors and not silent:
        return [f"The run was ended by an error{when}.", *errors[:3]]
    lines = [f"The run was killed{when}, or is still going."]
    if len(silent) < len(run.endings):
        return [*lines, f"No end was recorded on rank {', '.join(silent)}.", *errors[:3]]
    readings = run.samples.reindex(columns=["host_available_mib", "host_limit_mib"]).dropna()
    for free, limit in readings.tail(1).to_numpy():
        share = f"{format_mib(free)} of the host's {format_mib(limit)}"
        lines.append(f"At the last sample, {share} was free.")
        if free < 0.1 * limit:
            lines.append("The kernel probably killed it for want of host memory.")
    return lines
