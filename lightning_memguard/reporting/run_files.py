"""The format of run files, and their reader."""

import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_memguard.events import Event, Sections
from lightning_memguard.reporting.tally import LoaderTally, RecoveryTally
from lightning_memguard.units import GIB, MIB, format_bytes

if TYPE_CHECKING:
    import pandas as pd

FORMAT = "lightning-memguard"
VERSION = 1
FINISHED = "finished"
EVENT_COLUMNS = [field.name for field in dataclasses.fields(Event)]
TALLY_FIELDS = ("steps", "overflow_bytes", "seconds", "lost_seconds")
_UNITS = ("_mib", "_count", "_pct", "_flag", "_rows")
# Beyond any real value, and within what pandas and timedelta can hold.
_LARGEST, _LATEST = 1e18, 1e13
LARGEST_FILE_BYTES, LONGEST_LINE = GIB, 16 * MIB


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """What the files of a run hold.

    Attributes:
        samples: A row per sample, with the columns of ``history()``, rank after rank.
        events: A row per event, with the fields of ``Event``, oldest first.
        endings: By rank, ``"finished"``, the type and place of the error that ended it, or
            ``None`` where no end was recorded: the process was killed or is still running.
        folder: Where the files are.
        breakdowns: By rank, what held the memory at its latest ``oom_fatal``.
        tallies: By rank, how the steps ran, if any needed recovery.
    """

    samples: "pd.DataFrame"
    events: "pd.DataFrame"
    endings: dict[int, str | None]
    folder: Path | None = None
    breakdowns: dict[int, Sections] = dataclasses.field(default_factory=dict)
    tallies: dict[int, RecoveryTally] = dataclasses.field(default_factory=dict)


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Read the run files of every rank into pandas.

    Args:
        folder: The folder of the files, or one up to four levels above that holds a single run.

    Returns:
        ``samples`` and ``events`` as DataFrames, and by rank ``endings`` (``"finished"``, an
        error's type and place, or ``None`` if killed or still running), ``breakdowns`` (what held
        the memory at a fatal error) and ``tallies``. ``folder`` is where the files were found.

    Raises:
        FileNotFoundError: If there are no run files.
        ValueError: If there are several runs, or a file is of another format, of a later version,
            or larger than 1 GiB.
    """
    import pandas as pd

    home = _find_run(Path(folder))
    frames, events = [], []
    endings: dict[int, str | None] = {}
    for path in home.glob("samples-rank*.jsonl"):
        rows = _samples(path, endings)
        # In chunks, because a million dicts take ten times the memory of their frame.
        while chunk := list(islice(rows, 20_000)):
            frames.append(pd.DataFrame(chunk))
    for path in home.glob("events-rank*.jsonl"):
        for rank, record in _records(path, _is_event_or_end):
            if "format" in record:
                endings[rank] = None
            elif "kind" in record:
                events.append(record)
            else:
                endings[rank] = record["ended"]
    frames.sort(key=lambda frame: int(frame["rank"].iloc[0]))
    return Run(
        pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=["step", "rank"]),
        pd.DataFrame(events, columns=EVENT_COLUMNS).sort_values(
            "time", kind="stable", ignore_index=True
        ),
        dict(sorted(endings.items())),
        home,
        breakdowns_in(events),
        dict(item for path in sorted(home.glob("steps-rank*.json")) for item in _tallies(path)),
    )


def _tallies(path: Path) -> Iterator[tuple[int, RecoveryTally]]:
    for rank, record in _records(path, lambda record: False):
        loaders = record.get("loaders")
        example = LoaderTally("", 0)
        if (
            _is_like(record, {name: getattr(RecoveryTally(), name) for name in TALLY_FIELDS})
            and isinstance(loaders, list)
            and all(_is_like(loader, vars(example)) for loader in loaders)
        ):
            known = [
                LoaderTally(**{name: each[name] for name in vars(example)}) for each in loaders
            ]
            yield rank, RecoveryTally(loaders=known, **{key: record[key] for key in TALLY_FIELDS})
        else:
            warnings.warn(f"{path}: skipped, since it is damaged.", stacklevel=1)


def _is_like(record: Any, example: Mapping[str, Any]) -> bool:
    """Whether each of the example's keys has a value of its kind. Dicts hold counts."""

    def is_like(value: Any, model: Any) -> bool:
        if isinstance(model, dict):
            return isinstance(value, dict) and all(is_like(count, 0) for count in value.values())
        if isinstance(model, str | bool):
            return type(value) is type(model)
        return (_is_integer if isinstance(model, int) else _is_number)(value) and value >= 0

    return isinstance(record, dict) and all(is_like(record.get(k), v) for k, v in example.items())


def breakdowns_in(events: Iterable[Mapping[str, Any]]) -> dict[int, Sections]:
    """By rank, the breakdown of the latest fatal event, if that has a sound one."""
    latest = {event["rank"]: event for event in events if event["kind"] == "oom_fatal"}
    return {
        rank: {title: [(name, size) for name, size in rows] for title, rows in sections.items()}
        for rank, event in sorted(latest.items())
        if _is_breakdown(sections := event.get("breakdown", {}))
    }


def _is_breakdown(sections: Any) -> bool:
    return (
        isinstance(sections, dict)
        and any(sections.values())
        and all(isinstance(rows, list) and all(map(_is_row, rows)) for rows in sections.values())
    )


def _is_row(row: Any) -> bool:
    is_pair = isinstance(row, list | tuple) and len(row) == 2
    return is_pair and isinstance(row[0], str) and _is_integer(row[1]) and row[1] > 0


def _find_run(folder: Path) -> Path:
    for depth in range(5):
        homes = sorted(
            {
                path.parent
                for path in folder.glob("*/" * depth + "*-rank*.jsonl")
                if path.name.startswith(("samples-", "events-"))
            }
        )
        if len(homes) > 1:
            names = "".join(f"\n  {home}" for home in homes)
            raise ValueError(f"{folder} holds {len(homes)} runs. Name one of them:{names}")
        if homes:
            return homes[0]
    raise FileNotFoundError(
        f"No run files (samples-rank0.jsonl) in {folder}. Name the run's log folder, "
        "such as lightning_logs/version_0."
    )


def _samples(path: Path, endings: dict[int, str | None]) -> Iterator[dict[str, Any]]:
    for rank, record in _records(path, _is_sample):
        if "format" in record:
            endings.setdefault(rank, None)
        else:
            record["rank"] = rank
            yield record


def _records(
    path: Path, is_valid: Callable[[dict[str, Any]], bool]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each sound line of a file, headers included, with the rank that wrote it."""
    rank = None
    damaged: list[int] = []
    torn = None
    if not path.is_file():
        raise ValueError(f"{path} is not a run file: it is no regular file.")
    if (size := path.stat().st_size) > LARGEST_FILE_BYTES:
        raise ValueError(
            f"{path} has {format_bytes(size)}, and a run file may have at most "
            f"{format_bytes(LARGEST_FILE_BYTES)}. Copy its first line and the lines that you need."
        )
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
            if len(line) == LONGEST_LINE:
                limit = format_bytes(LONGEST_LINE)
                raise ValueError(f"{path} is not a run file: line {number} is longer than {limit}.")
            if line.isspace():
                continue
            record = _parse(line)
            is_header = record is not None and "format" in record
            # A kill tears the last line. After a restart, that is the line before a header.
            if torn is not None and not is_header:
                damaged.append(torn)
            torn = number if record is None else None
            if record is not None and is_header:
                rank = _check_header(path, record)
            if rank is None and (record is not None or damaged):
                raise ValueError(f"{path} is not a run file: its first line is not a header.")
            if record is None or rank is None:
                continue
            if is_header or is_valid(record):
                yield rank, record
            else:
                damaged.append(number)
    if torn is not None and line.endswith("\n") and not line.isspace():
        damaged.append(torn)
    if damaged:
        warnings.warn(
            f"{path}: skipped {len(damaged)} damaged line(s), the first at line {damaged[0]}.",
            stacklevel=1,
        )


def _parse(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict):
        return None
    # Searching the line first spares the usual one a second pass over its values.
    if "null" in line or "true" in line or "false" in line:
        return {
            name: int(value) if isinstance(value, bool) and name.endswith("_flag") else value
            for name, value in record.items()
            if value is not None
        }
    return record


def _is_number(value: Any, bound: float = _LARGEST) -> bool:
    """False also for booleans, NaN and the infinities."""
    return type(value) in (int, float) and -bound < value < bound


def _is_integer(value: Any) -> bool:
    return type(value) is int and _is_number(value)


def _is_sample(record: Mapping[str, Any]) -> bool:
    """Keys that this release does not know may hold anything."""
    return (
        _is_integer(record.get("step"))
        and _is_integer(record.get("epoch", 0))
        and _is_number(record.get("time", 0), _LATEST)
        and isinstance(record.get("stage", ""), str)
        and all(_is_number(value) for name, value in record.items() if name.endswith(_UNITS))
    )


def _is_event_or_end(record: Mapping[str, Any]) -> bool:
    if "kind" not in record:
        return isinstance(record.get("ended"), str)
    return (
        isinstance(record["kind"], str)
        and record["kind"].isprintable()
        and isinstance(record.get("message"), str)
        and _is_integer(record.get("step"))
        and _is_integer(record.get("rank"))
        and _is_number(record.get("time"), _LATEST)
    )


def _check_header(path: Path, header: Mapping[str, Any]) -> int:
    if header["format"] != FORMAT or not _is_integer(header.get("rank")):
        raise ValueError(f"{path} is not a run file: its header is {header!s:.200}.")
    if header.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {header.get('version')!r}, and this release reads "
            f"version {VERSION}. Upgrade lightning-memguard."
        )
    return int(header["rank"])
