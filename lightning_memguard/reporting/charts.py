"""The report's charts, as SVG images. They use no pyplot, and none of the user's style."""

import base64
import io
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_memguard.events import RECOVERIES
from lightning_memguard.units import format_mib

_BUCKETS, _MOST_RANKS, _MOST_LANES = 500, 6, 30
_RED, _GREY, _AMBER = "#c62828", "#5b6472", "#b45309"
_KIND_COLOURS = dict.fromkeys(RECOVERIES, "#15803d") | {"oom_fatal": _RED, "worker_died": _RED}
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,
    "axes.edgecolor": "#c5cad3",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e9ebef",
    "legend.frameon": False,
    "svg.hashsalt": "memguard",
}
_DEVICE_LINES = {
    "device_peak_mib": "peak",
    "device_reserved_mib": "reserved",
    "device_allocated_mib": "allocated",
    "board_others_mib": "other processes",
}
_HOST_LINES = {
    "host_rss_mib": "process",
    "workers_pss_mib": "workers",
    "shm_used_mib": "shared memory",
    "host_peak_mib": "peak",
}


class _Panel(NamedTuple):
    """A chart, with a label for each column. One with a limit is taller, and shows the events."""

    title: str
    labels: dict[str, str]
    limit_column: str | None = None


_PANELS = [
    _Panel("Device memory", _DEVICE_LINES, "device_limit_mib"),
    _Panel("Host memory", _HOST_LINES, "host_limit_mib"),
    _Panel("What a step needed", {"step_peak_mib": "peak of the sampled step"}),
    _Panel("Offloaded activations", {"offloaded_mib": "offloaded in a step"}),
    _Panel("Micro-batch", {"micro_batch_rows": "rows that ran together"}),
]


def charts(samples: pd.DataFrame, events: pd.DataFrame) -> dict[str, str]:
    """By title, the data URL of each chart that has something to show."""
    axis, rank_count = "step", samples["rank"].nunique()
    clock = samples.reindex(columns=["time", "stage"]).dropna()
    # Without training the step stands still.
    if samples["step"].nunique() == 1 and clock["stage"].ne("train").sum() == len(samples):
        start, axis = clock["time"].min(), "seconds"
        samples, events = (each.assign(seconds=each["time"] - start) for each in (samples, events))
    images = {}
    for title, labels, limit_column in _PANELS:
        floor = 1 if limit_column else 0
        labels = {k: v for k, v in labels.items() if k in samples and samples[k].max() > floor}
        if not labels:
            continue
        if rank_count > 1 and limit_column:
            title += f" ({next(iter(labels.values()))})"
        if rank_count > _MOST_RANKS:
            title += f", the {_MOST_RANKS} fullest of {rank_count} ranks"
        image = io.BytesIO()
        with matplotlib.style.context(["default", _STYLE]):
            figure = _draw(_Panel(title, labels, limit_column), samples, events, axis)
            figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
        images[title] = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
    return images


def thin(x: pd.Series, y: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest point of each stretch, with a break where a resume takes x back."""
    known = y.notna().to_numpy()
    xs, ys = x.to_numpy(float)[known], y.to_numpy(float)[known]
    if len(xs) > 2 * _BUCKETS:
        stretches = np.array_split(np.arange(len(xs)), _BUCKETS)
        extremes = [at[pick(ys[at])] for at in stretches for pick in (np.argmin, np.argmax)]
        kept = np.unique([0, *extremes, len(xs) - 1])
        xs, ys = xs[kept], ys[kept]
    breaks = np.flatnonzero(np.diff(xs) < 0) + 1
    return np.insert(xs, breaks, np.nan), np.insert(ys, breaks, np.nan)


def _draw(panel: _Panel, samples: pd.DataFrame, events: pd.DataFrame, axis: str) -> Figure:
    kinds = events["kind"].unique()[: _MOST_LANES if panel.limit_column else 0]
    inches = [2.0 if panel.limit_column else 1.1] + [0.08 + 0.17 * len(kinds)] * bool(len(kinds))
    height = sum(inches) + 0.73
    figure = Figure(figsize=(9.6, height))
    # Fixed margins and limits, so that a step lies at the same place in every chart.
    figure.subplots_adjust(0.135, 0.45 / height, 0.975, 1 - 0.28 / height, hspace=0)
    axes = figure.subplots(len(inches), sharex=True, squeeze=False, height_ratios=inches)[:, 0]
    first, last = pd.concat(each[axis].astype(float) for each in (samples, events)).quantile([0, 1])
    margin = (last - first) * 0.015 or 0.5
    axes[-1].set(xlim=(first - margin, last + margin), xlabel=axis)
    if axis == "step":
        ticks = axes[-1].xaxis
        ticks.set_major_locator(MaxNLocator(10, steps=[1, 2, 5], integer=True, min_n_ticks=1))
        ticks.set_major_formatter(lambda step, _: f"{step:,.0f}" if step >= 0 else "")
    _draw_lines(axes[0], panel, samples, axis)
    if len(kinds):
        _draw_events(axes[0], axes[1], {k: events[axis][events["kind"] == k] for k in kinds})
    return figure


def _draw_lines(axes: Axes, panel: _Panel, samples: pd.DataFrame, axis: str) -> None:
    """Every column of a lone rank, or the first column of each of the fullest ranks."""
    main, by_rank = next(iter(panel.labels)), samples.groupby("rank")
    is_memory = main.endswith("_mib")
    lines = {label: (samples[axis], samples[column]) for column, label in panel.labels.items()}
    if by_rank.ngroups > 1:
        # The smallest micro-batch is on the rank that is short of memory.
        load = by_rank[main].max() if is_memory else -by_rank[main].min()
        fullest = load.nlargest(_MOST_RANKS).index
        lines = {f"rank {n}": (rows[axis], rows[main]) for n, rows in by_rank if n in fullest}
    top = max(values.max() for _, values in lines.values())
    unit, scale = ("rows", 1) if not is_memory else ("GiB", 1024) if top >= 2048 else ("MiB", 1)
    for label, (places, values) in lines.items():
        x, y = thin(places, values / scale)
        style = "default" if is_memory else "steps-post"
        axes.plot(x, y, ".-" if len(x) < 30 else "-", label=label, linewidth=1.3, drawstyle=style)
    for limit in samples.get(panel.limit_column, pd.Series(dtype=float)).dropna().tail(1):
        label = f"limit {format_mib(limit)}"
        if limit > 4 * top:  # It would flatten the lines.
            note = f"↑ {label}, off the scale"
            axes.text(1, 0.99, note, transform=axes.transAxes, ha="right", va="top", color=_RED)
        else:
            top, along = max(top, limit), axes.get_yaxis_transform()
            axes.axhline(limit / scale, color=_RED, linestyle="--", linewidth=1)
            axes.text(0.005, limit / scale * 1.01, label, transform=along, va="bottom", color=_RED)
    axes.set(ylim=(0, top / scale * 1.16), ylabel=unit)
    axes.locator_params("y", nbins=5, integer=not is_memory)
    axes.grid(axis="y")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=6, borderaxespad=0.1, borderpad=0)


def _draw_events(axes: Axes, lanes: Axes, marks: dict[str, pd.Series]) -> None:
    """A lane of ticks for each kind, and a line through the chart where the kind first came."""
    tick_width = np.ptp(lanes.get_xlim()) / (2 * _BUCKETS)
    for lane, (kind, places) in enumerate(marks.items()):
        colour = _KIND_COLOURS.get(kind, _GREY if kind == "notice" else _AMBER)
        distinct = places.groupby((places / tick_width).round()).first()
        lanes.plot(distinct, [lane] * len(distinct), "|", color=colour, markersize=8, mew=1.5)
        axes.axvline(places.iloc[0], color=colour, linewidth=0.8, linestyle=":", zorder=1)
    lanes.set_yticks(range(len(marks)), list(marks), fontsize=8)
    lanes.set(ylim=(len(marks) - 0.3, -0.7), facecolor="#f6f7f9")
