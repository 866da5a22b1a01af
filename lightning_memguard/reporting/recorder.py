"""Takes a run's samples, and hands them and its events to the run files and the loggers."""

import contextlib
import functools
import itertools
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer

from lightning_memguard._compat.exchange import from_rank_zero
from lightning_memguard._compat.workers import is_worker_death
from lightning_memguard.events import Event, EventKind
from lightning_memguard.probes.footprint import Footprint
from lightning_memguard.probes.sampler import Columns, column_readers, high_water_marks
from lightning_memguard.reporting.dashboards import Outbox, log_events
from lightning_memguard.reporting.run_files import RunWriter
from lightning_memguard.reporting.step_peak import StepPeak
from lightning_memguard.reporting.tally import RecoveryTally
from lightning_memguard.user_text import headline

T = TypeVar("T")

_WRITE, _PEAK, _FOOTPRINT = "write its run files", "measure a step's peak", "measure the footprint"
_TALLY_EVERY_S = 10.0
_LATE_RISE = 1.05


class RunRecorder:
    """Records all the calls of one Trainer, since they share a step axis and its loggers.

    A task that fails is reported once through ``emit``, and raises nothing.
    """

    def __init__(self, emit: Callable[[Trainer, EventKind, str], None]) -> None:
        self.footprint = Footprint(torch.device("cpu"), complete=True)
        self.is_running = self._has_fitted = False
        self._emit, self._outbox = emit, Outbox()
        self._failed_tasks: set[str] = set()
        self._early_events: deque[Event] = deque(maxlen=100)
        self._thread: int | None = None
        self._step_peak: StepPeak | None = None
        self._writer: RunWriter | None = None
        self._readers: dict[str, Callable[[], Columns]] = {}
        self._last_row: dict[str, Any] = {}
        self._tally_due = 0.0

    def start(self, trainer: Trainer, stage: str, *, run_files: bool) -> Path | None:
        """Begin a call of the Trainer, and return the folder of the run files."""
        device = trainer.strategy.root_device
        self._readers = column_readers(device)
        # A test after a fit would put its own smaller figures in the same columns.
        self.footprint = Footprint(device, complete=stage != "fit" and self._has_fitted)
        self._has_fitted |= stage == "fit"
        self._step_peak = self._step_peak or self._attempt(trainer, _PEAK, StepPeak, device)
        self._thread, self.is_running = threading.get_ident(), True
        if run_files and self._writer is None:
            self._attempt(trainer, _WRITE, self._open_files, trainer)
        self.measure(trainer, Footprint.before_setup)
        return self._writer.folder if self._writer else None

    @contextlib.contextmanager
    def finishing(
        self, trainer: Trainer, tally: RecoveryTally, error: BaseException | None
    ) -> Iterator[None]:
        """After the last sample, even a failed one, send what still waits and close the files."""
        try:
            yield
        finally:
            self.is_running, self._tally_due, self._last_row = False, 0.0, {}
            if self._step_peak is not None:
                self._step_peak.close()
                self._step_peak = None
            self.write_tally(trainer, tally)
            self._log_events(trainer)
            self._write(trainer, RunWriter.close, error)

    def measure(self, trainer: Trainer, stage: Callable[..., None], *args: Any) -> None:
        """Call a method of the footprint, until that is complete or has failed."""
        if not self.footprint.complete:
            self._attempt(trainer, _FOOTPRINT, stage, self.footprint, *args)
            self.footprint.complete |= _FOOTPRINT in self._failed_tasks

    def measure_update(self, trainer: Trainer) -> bool:
        """Measure the footprint after an optimizer step. Whether this has completed it."""
        if self.footprint.complete:
            return False
        may_skip = getattr(trainer.precision_plugin, "scaler", None) is not None
        after_step = functools.partial(Footprint.after_step, may_skip=may_skip)
        self.measure(trainer, after_step, trainer.lightning_module, trainer.optimizers)
        return self.footprint.complete

    def measure_next_step(self, trainer: Trainer, is_wanted: bool) -> None:
        """Begin to measure a step's peak for the next sample, or call that off."""
        if self._step_peak is not None:
            self._step_peak.is_measuring = False
            if is_wanted:
                self._attempt(trainer, _PEAK, self._step_peak.begin)

    def read_peak(self, trainer: Trainer) -> None:
        if self._step_peak is not None:
            self._attempt(trainer, _PEAK, self._step_peak.read)

    def sample(
        self,
        trainer: Trainer,
        step: int,
        gauges: Iterable[Callable[[], Columns]],
        *,
        log: bool = True,
        in_full: bool = False,
    ) -> dict[str, Any]:
        """Read, write and log a row. The gauges' columns win over the probes'.

        With ``in_full``, the loggers also get the values that have not changed.
        """
        read: dict[str, float | None] = {}
        for source, reader in [*self._readers.items(), *(("a gauge", each) for each in gauges)]:
            read.update(self._attempt(trainer, f"read {source}", reader) or {})
        values = {name: value for name, value in read.items() if value is not None}
        if self._step_peak is not None and self._step_peak.is_measuring:
            values |= self._step_peak.end(values)
        footprint = self.footprint.take()
        stage = getattr(trainer.state.stage, "value", "train").replace("sanity_check", "validate")
        row = {"step": step, "time": time.time(), "epoch": trainer.current_epoch, "stage": stage}
        row |= {"rank": trainer.global_rank, **values, **footprint}
        self._write(trainer, RunWriter.sample, row)
        self._outbox.held |= footprint
        if log and trainer.loggers:
            metrics = self._outbox.metrics(values, in_full=in_full)
            self._log(trainer, lambda logger: logger.log_metrics(metrics, step))
            if not trainer.training:  # CSVLogger flushes by the step, which now stands still.
                self._log(trainer, lambda logger: logger.save())
            self._log_events(trainer)
        self._last_row = row
        return row

    def step_of_late_peak(self, trainer: Trainer) -> int | None:
        """The last sample's step, if a peak has risen since, as by the last checkpoint."""
        self.measure_next_step(trainer, False)
        last, device = self._last_row, trainer.strategy.root_device
        marks = self._attempt(trainer, "read the peaks", high_water_marks, device) if last else None
        is_higher = any(mib > _LATE_RISE * last.get(k, mib) for k, mib in (marks or {}).items())
        return last["step"] if is_higher else None

    def write_tally(self, trainer: Trainer, tally: RecoveryTally) -> None:
        """Record how the steps have run: at the end, and now and then for a run that is killed."""
        if tally and time.monotonic() >= self._tally_due:
            self._tally_due = time.monotonic() + _TALLY_EVERY_S
            self._write(trainer, RunWriter.tally, tally)

    def event(self, trainer: Trainer, event: Event) -> None:
        """Record an event, from any thread, also before the start and after the end."""
        if self._writer is None:
            self._early_events.append(event)
        self._write(trainer, RunWriter.event, event)
        self._outbox.add_event(event)
        # Otherwise it waits for a sample: loggers are slow, and not made for other threads.
        if not self.is_running and threading.get_ident() == self._thread:
            self._log_events(trainer)

    def _attempt(self, trainer: Trainer, task: str, call: Callable[..., T], *args: Any) -> T | None:
        """The call's result, or ``None`` if it fails."""
        try:
            return call(*args)
        except Exception as error:
            # torch raises this from a signal handler, wherever the main thread happens to be.
            if self.is_running and is_worker_death(error):
                raise
            if task not in self._failed_tasks:
                self._failed_tasks.add(task)
                problem = f"MemoryMonitor could not {task} ({headline(error)})."
                self._emit(trainer, "notice", f"{problem} Training is not affected.")
            return None

    def _open_files(self, trainer: Trainer) -> None:
        claimed = None
        if trainer.is_global_zero:
            claimed = self._attempt(trainer, _WRITE, _claim_folder, trainer)
        if folder := from_rank_zero(trainer, "folder", str(claimed or "")):
            self._writer = RunWriter(Path(folder), trainer.global_rank)
            while self._early_events:
                self._writer.event(self._early_events.popleft())

    def _write(self, trainer: Trainer, method: Callable[[RunWriter, T], None], value: T) -> None:
        if self._writer is not None:
            self._attempt(trainer, _WRITE, method, self._writer, value)

    def _log(self, trainer: Trainer, call: Callable[..., None], *args: Any) -> None:
        for logger in trainer.loggers:
            self._attempt(trainer, f"log to {type(logger).__name__}", call, logger, *args)

    def _log_events(self, trainer: Trainer) -> None:
        earlier, new = self._outbox.take_events()
        if new and trainer.is_global_zero:
            self._log(trainer, log_events, earlier, new)


def _claim_folder(trainer: Trainer) -> Path:
    """Create a folder that no other run has. If that fails, the writer will warn.

    Not by ``trainer.log_dir``: it is a collective, and for most loggers the same for every run.
    """
    root = (_local(trainer.default_root_dir) or Path.cwd()) / "memguard"
    own = None
    if (logger := trainer.logger) is not None:  # Where `ModelCheckpoint` would save.
        version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
        base = logger.save_dir or trainer.default_root_dir
        own = _local(logger.log_dir or os.path.join(base, str(logger.name), version))
    for number in itertools.count():
        suffix = f"_{number}" if number else ""
        folder = own / f"memguard{suffix}" if own else root / f"version_{number}"
        try:
            folder.mkdir(parents=True)
        except OSError:
            if os.path.lexists(folder):
                continue
        break
    return folder


def _local(location: str | os.PathLike[str]) -> Path | None:
    """``None`` for an object store, where appending a line would not outlive a kill."""
    path = re.sub(r"^(file|local):(//)?", "", os.fspath(location))
    return None if "://" in path else Path(os.path.abspath(os.path.expanduser(path)))
