"""Run files: each rank's samples and events as JSON Lines, and its tally."""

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
from typing import TYPE_CHECKING, Any, get_args, get_origin

from lightning_memguard.events import Event, Sections
from lightning_memguard.reporting.tally import RecoveryTally
from lightning_memguard.units import GIB, MIB

if TYPE_CHECKING:
    import pandas as pd

FORMAT, VERSION, FINISHED = "lightning-memguard", 1, "finished"
EVENT_COLUMNS = [field.name for field in dataclasses.fields(Event)]
_UNITS = ("_mib", "_count", "_pct", "_flag", "_rows")
# Beyond any real value, and within what pandas and timedelta can hold.
_LARGEST, _LATEST = 1e18, 1e13
_encode = json.JSONEncoder(separators=(",", ":"), default=float).encode

Record = dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """What ``load_run`` returns."""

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
    frames, events, tallies = [], [], {}
    endings: dict[int, str | None] = {}
    for path in home.glob("samples-rank*.jsonl"):
        records = _records(path, _is_sample)
        # In chunks, because a million dicts take ten times the memory of their frame.
        while chunk := list(islice(records, 20_000)):
            endings |= {rank: None for rank, record in chunk if "format" in record}
            rows = [record | {"rank": rank} for rank, record in chunk if "format" not in record]
            frames += [pd.DataFrame(rows)] if rows else []
    for path in home.glob("events-rank*.jsonl"):
        for rank, record in _records(path, _is_event_or_end):
            if "kind" in record and "format" not in record:
                events.append(record)
            else:
                endings[rank] = None if "format" in record else record["ended"]
    for path in sorted(home.glob("steps-rank*.json")):
        for rank, record in _records(path, lambda record: False):
            try:
                tallies[rank] = _as_type(record, RecoveryTally)
            except ValueError:
                warnings.warn(f"{path}: skipped, since it is damaged.", stacklevel=1)
    frames.sort(key=lambda frame: int(frame["rank"].iloc[0]))
    events.sort(key=lambda event: event["time"])
    samples = pd.concat(frames or [pd.DataFrame(columns=["step", "rank"])], ignore_index=True)
    table = pd.DataFrame(events, columns=EVENT_COLUMNS)
    return Run(samples, table, dict(sorted(endings.items())), home, breakdowns_in(events), tallies)


def breakdowns_in(events: Iterable[Record]) -> dict[int, Sections]:
    """By rank, the breakdown of the latest fatal event, if that has a sound one."""
    latest = {event["rank"]: event for event in events if event["kind"] == "oom_fatal"}
    breakdowns = {}
    for rank, event in sorted(latest.items()):
        with contextlib.suppress(ValueError):
            breakdowns[rank] = _as_type(event.get("breakdown"), Sections)
    return {rank: sections for rank, sections in breakdowns.items() if any(sections.values())}


def _find_run(folder: Path) -> Path:
    for depth in range(5):
        paths = folder.glob("*/" * depth + "*-rank*.jsonl")
        homes = {path.parent for path in paths if path.name.startswith(("samples-", "events-"))}
        if len(homes) > 1:
            names = "".join(f"\n  {home}" for home in sorted(homes))
            raise ValueError(f"{folder} holds {len(homes)} runs. Name one of them:{names}")
        if homes:
            return homes.pop()
    advice = "Name the run's log folder, such as lightning_logs/version_0."
    raise FileNotFoundError(f"No run files (samples-rank0.jsonl) in {folder}. {advice}")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    if not path.is_file():
        raise ValueError(f"{path} is not a run file: it is no regular file.")
    if path.stat().st_size > GIB:
        advice = "Copy its first line and the lines that you need."
        raise ValueError(f"{path} is too large: a run file may have at most 1 GiB. {advice}")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(16 * MIB), ""), 1):
            if len(line) == 16 * MIB:
                raise ValueError(f"{path} is not a run file: line {number} is longer than 16 MiB.")
            if not line.isspace():
                yield number, line


def _records(path: Path, is_valid: Callable[[Record], bool]) -> Iterator[tuple[int, Record]]:
    """Each sound line of a file, headers included, with the rank that wrote it."""
    rank, is_torn = None, False
    damaged: list[int] = []
    for number, line in _lines(path):
        record = _parse(line)
        if record is not None and "format" in record:
            rank = _rank_in_header(path, record)
            # A kill tears the last line. After a restart, that is the line before a header.
            damaged = damaged[:-1] if is_torn else damaged
            yield rank, record
        elif rank is None and (record is not None or damaged):
            raise ValueError(f"{path} is not a run file: its first line is not a header.")
        elif rank is not None and record is not None and is_valid(record):
            yield rank, record
        elif record is not None or line.endswith("\n"):
            damaged.append(number)
        is_torn = record is None
    if damaged:
        text = f"{path}: skipped {len(damaged)} damaged line(s), the first at line {damaged[0]}."
        warnings.warn(text, stacklevel=1)


def _parse(line: str) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict):
        return None
    # Searching the line first spares the usual one a second pass over its values.
    if "null" in line or "true" in line or "false" in line:
        flags = {k: int(v) for k, v in record.items() if type(v) is bool and k.endswith("_flag")}
        return {name: value for name, value in record.items() if value is not None} | flags
    return record


def _rank_in_header(path: Path, header: Record) -> int:
    if header["format"] != FORMAT or not _is_number(header.get("rank"), int):
        raise ValueError(f"{path} is not a run file: its header is {header!s:.200}.")
    if (version := header.get("version")) != VERSION:
        advice = f"This release reads version {VERSION}. Upgrade lightning-memguard."
        raise ValueError(f"{path} has format version {version!r}. {advice}")
    return int(header["rank"])


def _is_number(value: Any, kind: type = float, bound: float = _LARGEST) -> bool:
    """False also for booleans, NaN and the infinities."""
    return type(value) in (int, kind) and -bound < value < bound


def _is_sample(record: Record) -> bool:
    """Keys that this release does not know may hold anything."""
    return (
        _is_number(record.get("step"), int)
        and _is_number(record.get("epoch", 0), int)
        and _is_number(record.get("time", 0), bound=_LATEST)
        and isinstance(record.get("stage", ""), str)
        and all(_is_number(value) for name, value in record.items() if name.endswith(_UNITS))
    )


def _is_event_or_end(record: Record) -> bool:
    if "kind" not in record:
        return isinstance(record.get("ended"), str)
    return (
        all(isinstance(record.get(name), str) for name in ("kind", "message"))
        and all(_is_number(record.get(name), int) for name in ("step", "rank"))
        and _is_number(record.get("time"), bound=_LATEST)
        and record["kind"].isprintable()
    )


def _as_type(value: Any, hint: Any) -> Any:
    """A JSON value as the annotated type, with no number below 0, or else a ``ValueError``."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is dict and isinstance(value, dict):
        return {key: _as_type(item, parts[1]) for key, item in value.items()}
    if origin in (list, tuple) and isinstance(value, list | tuple):
        parts = parts * len(value) if origin is list else parts
        return origin(_as_type(*pair) for pair in zip(value, parts, strict=True))
    if fields := isinstance(value, dict) and getattr(hint, "__dataclass_fields__", None):
        return hint(**{name: _as_type(value.get(name), each.type) for name, each in fields.items()})
    is_count = hint in (int, float) and _is_number(value, hint) and value >= 0
    if is_count or (hint in (str, bool) and type(value) is hint):
        return value
    raise ValueError(f"expected {hint}")


class RunWriter:
    """Appends to one rank's files, from any thread.

    Each line reaches the operating system in one unbuffered write, so it outlives a SIGKILL.
    The files open on first use. If they cannot be written, one warning says so and writing stops.
    """

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self._rank = folder, rank
        self._header = {"format": FORMAT, "version": VERSION, "rank": rank}
        self._files: dict[str, io.FileIO] = {}
        self._lock = threading.RLock()
        self._has_ended = self._has_failed = False

    def sample(self, row: Mapping[str, Any]) -> None:
        """Write a row of ``history()``, without its unknown values (``None`` and NaN)."""
        self._write("samples", {name: v for name, v in row.items() if v is not None and v == v})

    def event(self, event: Event) -> None:
        self._write("events", event_record(event))

    def tally(self, tally: RecoveryTally) -> None:
        if not self._has_failed:
            text = _encode(self._header | dataclasses.asdict(tally))
            replace_file(self.folder / f"steps-rank{self._rank}.json", text)

    def close(self, error: BaseException | None = None) -> None:
        """Record how the run ended, and close the files. A later sample opens them again."""
        with self._lock:
            if self._files:
                self._write("events", {"ended": describe_ending(error), "time": time.time()})
                self._has_ended = True
            self._close_files()

    def _write(self, name: str, record: Record) -> None:
        with self._lock:
            try:
                if self._has_failed:
                    return
                if self._has_ended and name == "events":
                    with self._open(name) as file:
                        return _append(file, record)
                if not self._files:
                    self._start()
                _append(self._files[name], record)
            except OSError as error:
                self._has_failed = True
                self._close_files()
                text = f"lightning-memguard cannot write its run files in {self.folder} ({error})."
                warnings.warn(f"{text} The run goes on without them.", stacklevel=1)

    def _open(self, name: str) -> io.FileIO:
        return io.FileIO(self.folder / f"{name}-rank{self._rank}.jsonl", "a")

    def _start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._has_ended = False
        for name in ("samples", "events"):
            file = self._files[name] = self._open(name)
            if file.tell():
                file.write(b"\n")  # An earlier process may have died in mid-line.
            _append(file, self._header)

    def _close_files(self) -> None:
        while self._files:
            with contextlib.suppress(OSError):
                self._files.popitem()[1].close()


def _append(file: io.FileIO, record: Record) -> None:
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


def event_record(event: Event) -> Record:
    """An event's fields, without the user's data."""
    return dataclasses.asdict(event) | {"message": event.shareable_message}


def describe_ending(error: BaseException | None) -> str:
    """``"finished"``, or an error's type and where it was raised. Its text may hold user data."""
    if error is None:
        return FINISHED
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        place = f": raised in {code.co_name} ({os.path.basename(code.co_filename)}, line {line})"
    return type(error).__name__ + place
