"""Run files: each rank's samples and events as JSON Lines, written as they happen."""

import contextlib
import dataclasses
import io
import json
import os
import shutil
import threading
import time
import traceback
import uuid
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
_TALLY_FIELDS = ("steps", "overflow_bytes", "seconds", "lost_seconds")
_UNITS = ("_mib", "_count", "_pct", "_flag", "_rows")
# Beyond any real value, and within what pandas and timedelta can hold.
_LARGEST, _LATEST = 1e18, 1e13
LARGEST_FILE_BYTES, LONGEST_LINE = GIB, 16 * MIB

_encode = json.JSONEncoder(separators=(",", ":"), default=float).encode


class RunWriter:
    """Appends to one rank's files. Thread-safe; a pickled copy starts closed.

    Each line reaches the operating system in one unbuffered write, so it outlives a SIGKILL.
    The files open on first use. If they cannot be written, one warning says so and writing stops.
    """

    def __init__(self, folder: str | os.PathLike[str], rank: int) -> None:
        self._folder, self._rank = Path(folder), rank
        self._files: dict[str, io.FileIO] = {}
        self._lock = threading.RLock()
        self._ended = self._failed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RunWriter, (self._folder, self._rank)

    def sample(self, row: Mapping[str, Any]) -> None:
        """Write a row of ``history()``, without its unknown values (``None`` and NaN)."""
        known = {name: value for name, value in row.items() if value is not None and value == value}
        self._write("samples", known)

    def event(self, event: Event) -> None:
        """Write an event. One that comes after ``close`` is kept, and leaves no file open."""
        self._write("events", event_record(event))

    def tally(self, tally: RecoveryTally) -> None:
        """Replace the file that says how the steps ran."""
        loaders = [vars(loader) for loader in tally.loaders]
        values = {name: getattr(tally, name) for name in _TALLY_FIELDS}
        record = {"format": FORMAT, "version": VERSION, "rank": self._rank, "loaders": loaders}
        if not self._failed:
            replace_file(self._folder / f"steps-rank{self._rank}.json", _encode(record | values))

    def close(self, error: BaseException | None = None) -> None:
        """Record how the run ended, and close the files. A later sample opens them again.

        Args:
            error: What ended the run. Pass it from ``on_exception``, or the report says "finished".
        """
        with self._lock:
            if self._files and not self._ended:
                self._write("events", {"ended": describe_ending(error), "time": time.time()})
                self._ended = True
            self._close_files()

    def _write(self, name: str, record: Mapping[str, Any]) -> None:
        with self._lock:
            if self._failed:
                return
            try:
                if self._ended and name == "events":
                    with self._open(name) as file:
                        _append(file, record)
                    return
                if not self._files:
                    self._start()
                _append(self._files[name], record)
            except OSError as error:
                self._failed = True
                self._close_files()
                warnings.warn(
                    f"lightning-memguard cannot write its run files in {self._folder} ({error}). "
                    "The run goes on without them.",
                    stacklevel=1,
                )

    def _open(self, name: str) -> io.FileIO:
        return io.FileIO(self._folder / f"{name}-rank{self._rank}.jsonl", "a")

    def _start(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._ended = False
        for name in ("samples", "events"):
            file = self._files[name] = self._open(name)
            if file.tell():
                file.write(b"\n")  # An earlier process may have died in mid-line.
            _append(file, {"format": FORMAT, "version": VERSION, "rank": self._rank})

    def _close_files(self) -> None:
        while self._files:
            with contextlib.suppress(OSError):
                self._files.popitem()[1].close()


def _append(file: io.FileIO, record: Mapping[str, Any]) -> None:
    line = f"{_encode(record)}\n".encode()
    while line:
        line = line[file.write(line) :]


def replace_file(path: Path, text: str) -> None:
    """Write a file. If that fails, the one that was there stays whole."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout.
        path.write_text(text, encoding="utf-8", errors="replace")
        return
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def event_record(event: Event) -> dict[str, Any]:
    """An event's fields, without the user's data."""
    return dataclasses.asdict(event) | {"message": event.shareable_message}


def describe_ending(error: BaseException | None) -> str:
    """``"finished"``, or an error's type and where it was raised. Its text may hold user data."""
    if error is None:
        return FINISHED
    places = [
        f": raised in {frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return type(error).__name__ + "".join(places[-1:])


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
            _is_like(record, {name: getattr(RecoveryTally(), name) for name in _TALLY_FIELDS})
            and isinstance(loaders, list)
            and all(_is_like(loader, vars(example)) for loader in loaders)
        ):
            known = [
                LoaderTally(**{name: each[name] for name in vars(example)}) for each in loaders
            ]
            yield rank, RecoveryTally(loaders=known, **{key: record[key] for key in _TALLY_FIELDS})
        else:
            warnings.warn(f"{path}: skipped, since it is damaged.", stacklevel=1)


def _is_like(record: Any, example: Mapping[str, Any]) -> bool:
    """Whether each of the example's keys has a value of its kind. Dicts hold counts."""

    def is_like(value: Any, model: Any) -> bool:
        if isinstance(model, dict):
            return isinstance(value, dict) and all(is_like(count, 0) for count in value.values())
        if isinstance(model, str):
            return isinstance(value, str)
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
