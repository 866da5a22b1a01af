"""The report's charts, as SVG images. They use no pyplot, and none of the user's style."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_memguard.events import RECOVERIES, Sections
from lightning_memguard.reporting.ranks import format_mib
from lightning_memguard.units import format_bytes
from lightning_memguard.user_text import printable

_BUCKETS = 500
_MOST_RANKS = 6
_MOST_LANES = 30
_LONGEST_LABEL = 58
_LINES = ["#2563eb", "#d97706", "#0f9488", "#9333ea", "#db2777", "#64748b"]
_RED, _GREY = "#c62828", "#5b6472"
_KINDS = {
    **dict.fromkeys(RECOVERIES, "#15803d"),
    "oom_fatal": _RED,
    "worker_died": _RED,
    "notice": _GREY,
}
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,
    "text.color": "#1c2330",
    "axes.edgecolor": "#c5cad3",
    "axes.labelcolor": _GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e9ebef",
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "legend.frameon": False,
    "svg.hashsalt": "memguard",
}


@dataclass(frozen=True)
class Chart:
    """A titled image, whose ``source`` is a data URL. ``description`` says it in words."""

    title: str
    source: str
    description: str = ""


@dataclass(frozen=True)
class _Panel:
    title: str
    series: Mapping[str, str]
    limit: str | None = None
    is_memory: bool = True
    # A column that stays at or under this is left out.
    floor: float = 0


_PANELS = [
    _Panel(
        "Device memory",
        {
            "device_peak_mib": "peak",
            "device_reserved_mib": "reserved",
            "device_allocated_mib": "allocated",
            "board_others_mib": "other processes",
        },
        "device_limit_mib",
        floor=1,
    ),
    _Panel(
        "Host memory",
        {
            "host_rss_mib": "process",
            "workers_pss_mib": "workers",
            "shm_used_mib": "shared memory",
            "host_peak_mib": "peak",
        },
        "host_limit_mib",
        floor=1,
    ),
    _Panel("What a step needed", {"step_peak_mib": "peak of the sampled step"}),
    _Panel("Offloaded activations", {"offloaded_mib": "offloaded in a step"}),
    _Panel("Micro-batch", {"micro_batch_rows": "rows"}, is_memory=False),
]


def charts(samples: pd.DataFrame, events: pd.DataFrame) -> list[Chart]:
    """A chart for each kind of memory that was sampled, and one of the micro-batch."""
    if samples.empty:
        return []
    axis = "step"
    if (
        samples["step"].nunique() == 1
        and "time" in samples
        and samples["time"].notna().all()
        and samples.get("stage", pd.Series(["train"])).ne("train").all()
    ):
        # Without training the step stands still.
        start, axis = samples["time"].min(), "seconds"
        samples = samples.assign(seconds=samples["time"] - start)
        events = events.assign(seconds=events["time"] - start)
    drawn = []
    for panel in _PANELS:
        highest = samples.reindex(columns=list(panel.series)).max()
        columns = list(highest.index[highest > panel.floor])
        if columns:
            with _figure() as figure:
                _draw(figure, panel, columns, samples, events, axis)
                drawn.append(Chart(_title(panel, columns, samples), _data_url(figure)))
    return drawn


def breakdown_charts(breakdowns: Mapping[int, Sections], *, name_ranks: bool) -> list[Chart]:
    """For each rank that gave up, a bar for each kind, layer and tensor that held its memory."""
    drawn = []
    for rank, sections in list(breakdowns.items())[:_MOST_RANKS]:
        rows = [
            (index, _shortened(title) if row == 0 else "", _shortened(name), size)
            for index, (title, section) in enumerate(sections.items())
            for row, (name, size) in enumerate(section)
        ][:_MOST_LANES]
        with _figure() as figure, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # A layer can be named in any script.
            _draw_bars(figure, rows)
            source = _data_url(figure)
        title = f"What held the memory when it ran out{f' on rank {rank}' if name_ranks else ''}"
        words = "; ".join(f"{name}: {format_bytes(size)}" for _, _, name, size in rows)
        drawn.append(Chart(title, source, words))
    return drawn


def _shortened(name: str) -> str:
    name = printable(" ".join(name.split()))
    return name if len(name) <= _LONGEST_LABEL else f"…{name[1 - _LONGEST_LABEL :]}"


def _draw_bars(figure: Figure, rows: list[tuple[int, str, str, int]]) -> None:
    places = [row + 0.6 * section for row, (section, *_) in enumerate(rows)]
    sections, titles, names, sizes = zip(*rows, strict=True)
    figure.set_figheight(0.22 * (places[-1] + 1.4))
    axes = figure.add_axes((0.52, 0, 0.47, 1))
    colours = [_LINES[section % len(_LINES)] for section in sections]
    bars = axes.barh(places, [float(size) for size in sizes], 0.7, color=colours)
    axes.bar_label(bars, [format_bytes(size) for size in sizes], padding=4)
    axes.set(xlim=(0, max(sizes) * 1.18), ylim=(places[-1] + 0.7, -0.7), xticks=[])
    axes.set_yticks(places, names)
    axes.tick_params(axis="y", length=0, labelcolor="#1c2330")
    axes.spines["bottom"].set_visible(False)
    along = axes.get_yaxis_transform()
    for place, title in zip(places, titles, strict=True):
        axes.text(-1.1, place, title, transform=along, va="center", color=_GREY)


def thin(x: pd.Series, y: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest point of each stretch, so that no spike is lost.

    The line breaks where ``x`` goes back, as it does when a run is resumed.
    """
    known = y.notna().to_numpy()
    xs, ys = x.to_numpy(float)[known], y.to_numpy(float)[known]
    if len(xs) > 2 * _BUCKETS:
        stretches = np.array_split(np.arange(len(xs)), _BUCKETS)
        extremes = [at[pick(ys[at])] for at in stretches for pick in (np.argmin, np.argmax)]
        kept = np.unique([0, *extremes, len(xs) - 1])
        xs, ys = xs[kept], ys[kept]
    breaks = np.flatnonzero(np.diff(xs) < 0) + 1
    return np.insert(xs, breaks, np.nan), np.insert(ys, breaks, np.nan)


@contextmanager
def _figure() -> Iterator[Figure]:
    with matplotlib.style.context(["default", _STYLE]):
        yield Figure(figsize=(9.6, 2.6))


def _draw(
    figure: Figure,
    panel: _Panel,
    columns: list[str],
    samples: pd.DataFrame,
    events: pd.DataFrame,
    axis: str,
) -> None:
    is_memory, is_main = panel.is_memory, panel.limit is not None
    kinds = list(events["kind"].unique()[:_MOST_LANES]) if is_main else []
    axes, lanes = _lay_out(figure, 2.0 if is_main else 1.1, len(kinds))
    top = float(samples[columns].max().max())
    unit, scale = ("GiB", 1024) if top >= 2048 else ("MiB", 1)
    if not is_memory:
        unit, scale = "rows a pass", 1
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    for index, (label, rows, column) in enumerate(_lines(panel, columns, samples)):
        x, y = thin(rows[axis], rows[column] / scale)
        axes.plot(
            x,
            y,
            label=label,
            color=_LINES[index],
            linewidth=1.3,
            marker="o" if len(x) < 30 else "",
            markersize=4,
            drawstyle="default" if is_memory else "steps-post",
        )
    if panel.limit in samples and samples[panel.limit].notna().any():
        top = _draw_limit(axes, float(samples[panel.limit].dropna().iloc[-1]), top, scale)
    axes.set(ylim=(0, top / scale * 1.16), ylabel=unit)
    axes.grid(axis="y")
    if is_memory or len(axes.lines) > 1:
        axes.legend(
            loc="lower left", bbox_to_anchor=(0, 1), ncols=6, borderaxespad=0.1, borderpad=0
        )

    bottom = lanes or axes
    marks = events[axis].astype(float)
    first, last = pd.concat([samples[axis].astype(float), marks]).agg(["min", "max"])
    margin = (last - first) * 0.015 or 0.5
    bottom.set(xlim=(first - margin, last + margin), xlabel=axis)
    if axis == "step":
        bottom.xaxis.set_major_locator(
            MaxNLocator(10, steps=[1, 2, 5], integer=True, min_n_ticks=1)
        )
        bottom.xaxis.set_major_formatter(lambda step, _: f"{step:,.0f}" if step >= 0 else "")
    if lanes is not None:
        _draw_events(axes, lanes, {kind: marks[events["kind"] == kind] for kind in kinds})


def _lay_out(figure: Figure, inches: float, lane_count: int) -> tuple[Axes, Axes | None]:
    """Fixed margins, so that a step lies at the same place in every chart."""
    below, above, lanes = 0.45, 0.28, 0.17 * lane_count + 0.08 * bool(lane_count)
    height = below + lanes + inches + above
    figure.set_figheight(height)
    left, width = 0.135, 0.84
    axes = figure.add_axes((left, (below + lanes) / height, width, inches / height))
    if not lane_count:
        return axes, None
    axes.tick_params(axis="x", length=0, labelbottom=False)
    return axes, figure.add_axes((left, below / height, width, lanes / height), sharex=axes)


def _lines(
    panel: _Panel, columns: list[str], samples: pd.DataFrame
) -> list[tuple[str, pd.DataFrame, str]]:
    """Every column of a lone rank, or the main column of each of the fullest ranks."""
    by_rank = samples.groupby("rank")
    if by_rank.ngroups == 1:
        return [(panel.series[column], samples, column) for column in columns]
    column = columns[0]
    # The smallest micro-batch is on the rank that is short of memory.
    load = by_rank[column].max() if panel.is_memory else -by_rank[column].min()
    ranks = sorted(load.nlargest(_MOST_RANKS).index)
    return [(f"rank {rank}", by_rank.get_group(rank), column) for rank in ranks]


def _title(panel: _Panel, columns: list[str], samples: pd.DataFrame) -> str:
    count = samples["rank"].nunique()
    title = panel.title
    if count > 1 and panel.limit:
        title += f" ({panel.series[columns[0]]})"
    if count > _MOST_RANKS:
        title += f", the {_MOST_RANKS} fullest of {count} ranks"
    return title


def _draw_limit(axes: Axes, limit_mib: float, top_mib: float, scale: int) -> float:
    """Mark the limit, and give the top of the scale. A far limit would flatten the lines."""
    label = f"limit {format_mib(limit_mib)}"
    if limit_mib > 4 * top_mib:
        note = f"↑ {label}, off the scale"
        axes.text(1, 0.99, note, transform=axes.transAxes, ha="right", va="top", color=_RED)
        return top_mib
    axes.axhline(limit_mib / scale, color=_RED, linestyle="--", linewidth=1)
    along = axes.get_yaxis_transform()
    axes.text(0.005, limit_mib / scale * 1.01, label, transform=along, va="bottom", color=_RED)
    return max(top_mib, limit_mib)


def _draw_events(axes: Axes, lanes: Axes, marks: Mapping[str, pd.Series]) -> None:
    """A lane of ticks for each kind, and a line through the chart where the kind first came."""
    first, last = lanes.get_xlim()
    tick = (last - first) / (2 * _BUCKETS)
    for lane, (kind, places) in enumerate(marks.items()):
        colour = _KINDS.get(kind, "#b45309")
        distinct = places.groupby((places / tick).round()).first()
        lanes.plot(distinct, [lane] * len(distinct), "|", color=colour, markersize=8, mew=1.5)
        axes.axvline(places.iloc[0], color=colour, linewidth=0.8, linestyle=":", zorder=1)
    lanes.set_yticks(range(len(marks)), list(marks), fontsize=8)
    lanes.set_ylim(len(marks) - 0.3, -0.7)
    lanes.tick_params(axis="y", length=0)
    lanes.set_facecolor("#f6f7f9")


def _data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
