"""Writes each rank's samples and events as JSON Lines, as they happen."""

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
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_memguard.events import Event
from lightning_memguard.reporting.run_files import FINISHED, FORMAT, TALLY_FIELDS, VERSION
from lightning_memguard.reporting.tally import RecoveryTally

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
        values = {name: getattr(tally, name) for name in TALLY_FIELDS}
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
