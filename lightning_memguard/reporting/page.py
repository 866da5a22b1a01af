"""The HTML report: one page that needs no other file, no script and no network."""

import contextlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from lightning_memguard.events import RECOVERIES, Event
from lightning_memguard.reporting.charts import breakdown_charts, charts
from lightning_memguard.reporting.next_run import NEXT_RUN, how_steps_ran, settings
from lightning_memguard.reporting.ranks import PEAK_LABELS, RankFacts, format_mib, total_counts
from lightning_memguard.reporting.run_files import EVENT_COLUMNS, Run, breakdowns_in, load_run
from lightning_memguard.reporting.run_writer import event_record, replace_file
from lightning_memguard.reporting.tally import merged
from lightning_memguard.reporting.verdict import WARNINGS, verdict
from lightning_memguard.user_text import printable

_STAGES = {
    "footprint_before_setup_mib": "Before set-up",
    "footprint_model_on_device_mib": "Model on the device",
    "footprint_after_forward_mib": "After forward",
    "footprint_after_backward_mib": "After backward",
    "footprint_after_optimizer_step_mib": "After the optimizer step",
}
_PARTS = {
    "parameters_mib": "Parameters",
    "gradients_mib": "Gradients",
    "optimizer_state_mib": "Optimizer state",
}
_LIMITS = {"device_peak_mib": "device_limit_mib", "host_peak_mib": "host_limit_mib"}


def write_report(
    run: Run, path: str | os.PathLike[str] | None, known: Mapping[int, RankFacts] | None = None
) -> Path:
    """Write the page, by default beside the run files, and return its path.

    Args:
        run: What to show.
        path: The file to write, or a folder for ``report.html``.
        known: What the callback knows of the ranks, for those whose samples are not in ``run``.
    """
    target = Path(path or run.folder or "memguard-report.html")
    if target.is_dir():
        target /= "report.html"
    page = _render(run, _rank_facts(run, known or {}))
    target.parent.mkdir(parents=True, exist_ok=True)
    replace_file(target, page)
    return target


def live_run(
    history: pd.DataFrame,
    events: Sequence[Event],
    endings: dict[int, str | None],
    folder: Path | None,
) -> Run:
    """What a callback remembers, joined with its run files where there are any."""
    records = [event_record(event) for event in events]
    remembered, breakdowns = pd.DataFrame(records, columns=EVENT_COLUMNS), breakdowns_in(records)
    if folder is not None:
        with contextlib.suppress(FileNotFoundError):
            stored = load_run(folder)
            samples = _union(stored.samples, history, ["rank", "time", "step"])
            all_events = _union(stored.events, remembered, ["time", "rank", "kind", "message"])
            return Run(
                samples,
                all_events,
                stored.endings | endings,
                folder,
                stored.breakdowns | breakdowns,
                stored.tallies,
            )
    return Run(history, remembered, endings, None, breakdowns)


def _union(first: pd.DataFrame, second: pd.DataFrame, key: list[str]) -> pd.DataFrame:
    if first.empty or second.empty:
        return second if first.empty else first
    both = pd.concat([first, second]).drop_duplicates(key)
    return both.sort_values(key[:2], kind="stable", ignore_index=True)


def _rank_facts(run: Run, known: Mapping[int, RankFacts]) -> dict[int, RankFacts]:
    maxima = run.samples.groupby("rank").max(numeric_only=True)
    ranks = {}
    for rank in sorted({*run.endings, *run.tallies, *known, *maxima.index, *run.events["rank"]}):
        own = known.get(rank, RankFacts())
        peaks: dict[Any, Any] = dict(own.peaks)
        if rank in maxima.index:
            peaks |= maxima.loc[rank].dropna().to_dict()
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
    templates.filters.update(mib=format_mib, commas="{:,}".format)
    shown = _shown_events(run.events)
    hidden = Counter(run.events["kind"]) - Counter(shown["kind"])
    # The first fit's: a later test or predict has a footprint too, but no backward.
    first = run.samples.reindex(columns=["rank", *_STAGES, *_PARTS]).groupby("rank").first().head(1)
    footprint = first.iloc[0].dropna() if len(first) else pd.Series(dtype=float)
    tally = merged(facts.tally for facts in ranks.values())
    return templates.get_template("report.html").render(
        run=run,
        verdict=verdict(run, ranks),
        steps=how_steps_ran(tally),
        next_run=NEXT_RUN,
        settings=[] if total_counts(ranks)["oom_fatal"] else settings(tally),
        figures=_figures(run, ranks),
        charts=[
            *breakdown_charts(run.breakdowns, name_ranks=len(ranks) > 1),
            *charts(run.samples, run.events),
        ],
        stages={label: footprint[name] for name, label in _STAGES.items() if name in footprint},
        parts={label: footprint[name] for name, label in _PARTS.items() if name in footprint},
        on_device="device_allocated_mib" in run.samples,
        ranks=ranks,
        peak_labels={name: label for name, label in PEAK_LABELS.items() if _highest(ranks, name)},
        highest={name: _highest(ranks, name) for name in PEAK_LABELS},
        events=shown.to_dict("records"),
        hidden=hidden,
        warnings=WARNINGS,
        recoveries=RECOVERIES,
    )


def _highest(ranks: Mapping[int, RankFacts], column: str) -> float:
    return max((facts.peaks.get(column, 0) for facts in ranks.values()), default=0)


def _figures(run: Run, ranks: Mapping[int, RankFacts]) -> list[tuple[str, str, str]]:
    """The label, the value and a note for each tile under the verdict."""
    figures = []
    if "time" in run.samples and run.samples["time"].notna().any():
        elapsed = timedelta(seconds=round(run.samples["time"].max() - run.samples["time"].min()))
        figures.append(("Last step", f"{run.samples['step'].max():,.0f}", f"after {elapsed}"))
    for column, label in PEAK_LABELS.items():
        if peak := _highest(ranks, column):
            limit = _highest(ranks, _LIMITS.get(column, ""))
            note = f"limit {format_mib(limit)}" if limit else ""
            figures.append((f"{label.capitalize()} peak", format_mib(peak), note))
    if offloaded := _highest(ranks, "offloaded_mib"):
        figures.append(("Offloaded", format_mib(offloaded), "the most in a sampled step"))
    return [*figures, ("Recoveries", f"{total_counts(ranks)['oom_recovered']:,}", "")]


def _shown_events(events: pd.DataFrame) -> pd.DataFrame:
    """The first and last few of each kind, so that the page stays readable."""
    kinds = events.groupby("kind")
    from_an_end = kinds.cumcount().clip(upper=kinds.cumcount(ascending=False))
    return events[from_an_end < events["kind"].eq("oom_recovered").map({True: 2, False: 10})]
