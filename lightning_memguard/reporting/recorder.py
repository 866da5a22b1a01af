"""Takes a run's samples, and hands them and its events to the run files and the loggers."""

import itertools
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from lightning.pytorch import Trainer

from lightning_memguard._compat.store import from_rank_zero
from lightning_memguard._compat.workers import is_worker_death
from lightning_memguard.events import Event, EventKind
from lightning_memguard.probes.sampler import Columns, column_readers
from lightning_memguard.reporting.dashboards import Outbox, log_events
from lightning_memguard.reporting.run_writer import RunWriter
from lightning_memguard.reporting.step_peak import StepPeak
from lightning_memguard.reporting.tally import RecoveryTally
from lightning_memguard.user_text import headline

T = TypeVar("T")

_WRITE, _MEASURE_PEAK = "write its run files", "measure a step's peak"
_TALLY_EVERY_S = 10.0


class RunRecorder:
    """Records all the calls of one Trainer, since they share a step axis and its loggers.

    Args:
        emit: Reports a failure. Each is reported once, and none is raised.

    Attributes:
        folder: Where the run files are, if there are any.
        running: Whether the Trainer is between set-up and its end.
        failures: The tasks that have failed.
    """

    def __init__(self, emit: Callable[[Trainer, EventKind, str], None]) -> None:
        self.folder: Path | None = None
        self.running = False
        self.failures: set[str] = set()
        self._emit = emit
        self._readers: Mapping[str, Callable[[], Columns]] = {}
        self._outbox = Outbox()
        self._writer: RunWriter | None = None
        self._early_events: deque[Event] = deque(maxlen=100)
        self._thread: int | None = None
        self._step_peak: StepPeak | None = None
        self._tally_due = 0.0

    def start(self, trainer: Trainer, *, run_files: bool) -> None:
        """Begin a ``fit``, ``validate``, ``test`` or ``predict``."""
        device = trainer.strategy.root_device
        self._readers = column_readers(device)
        self._stop_measuring()
        self._step_peak = self.attempt(trainer, _MEASURE_PEAK, StepPeak, device)
        self._thread = threading.get_ident()
        self.running = True
        if run_files and self._writer is None:
            self.attempt(trainer, _WRITE, self._open_files, trainer)

    def finish(self, trainer: Trainer, error: BaseException | None) -> None:
        """Send the events that still wait, and close the files."""
        self.running = False
        self._stop_measuring()
        self._log_events(trainer)
        if self._writer is not None:
            self.attempt(trainer, _WRITE, self._writer.close, error)

    def measure_next_step(self, trainer: Trainer, is_wanted: bool) -> None:
        """Begin to measure a step's peak for the next sample, or call that off."""
        if self._step_peak is not None:
            self._step_peak.is_measuring = False
            if is_wanted:
                self.attempt(trainer, _MEASURE_PEAK, self._step_peak.begin)

    def read_peak(self, trainer: Trainer) -> None:
        if self._step_peak is not None:
            self.attempt(trainer, _MEASURE_PEAK, self._step_peak.read)

    def sample(
        self,
        trainer: Trainer,
        step: int,
        gauges: Iterable[Callable[[], Columns]],
        footprint: Mapping[str, float],
        *,
        log: bool,
        in_full: bool,
    ) -> dict[str, Any]:
        """Read, write and log a row, and return it.

        Args:
            step: The row's place on the step axis.
            gauges: Give further columns, which win over the probes'.
            footprint: Values that are measured once. The loggers get them with their next row.
            log: Whether the loggers get this row.
            in_full: Whether they also get the values that have not changed.
        """
        read: dict[str, float | None] = {}
        for source, reader in self._readers.items():
            read.update(self.attempt(trainer, f"read {source}", reader) or {})
        for reader in gauges:
            read.update(self.attempt(trainer, "read a callback's gauges", reader) or {})
        values = {name: value for name, value in read.items() if value is not None}
        if self._step_peak is not None:
            values |= self._step_peak.end(values)
        row = {
            "step": step,
            "time": time.time(),
            "epoch": trainer.current_epoch,
            "stage": _stage(trainer),
            "rank": trainer.global_rank,
            **values,
            **footprint,
        }
        if self._writer is not None:
            self.attempt(trainer, _WRITE, self._writer.sample, row)
        self._outbox.hold(footprint)
        if log and trainer.loggers:
            self._log_metrics(trainer, self._outbox.metrics(values, in_full=in_full), step)
            self._log_events(trainer)
        return row

    def tally(self, trainer: Trainer, tally: RecoveryTally, *, is_final: bool) -> None:
        """Record how the steps have run: at the end, and now and then for a run that is killed."""
        if tally and self._writer is not None and (is_final or time.monotonic() >= self._tally_due):
            self._tally_due = time.monotonic() + _TALLY_EVERY_S
            self.attempt(trainer, _WRITE, self._writer.tally, tally)

    def event(self, trainer: Trainer, event: Event) -> None:
        """Record an event, from any thread, also before the start and after the end."""
        if self._writer is None:
            self._early_events.append(event)
        else:
            self.attempt(trainer, _WRITE, self._writer.event, event)
        self._outbox.add_event(event)
        # Otherwise it waits for a sample: loggers are slow, and not made for other threads.
        if not self.running and threading.get_ident() == self._thread:
            self._log_events(trainer)

    def attempt(
        self, trainer: Trainer, task: str, action: Callable[..., T], *args: Any
    ) -> T | None:
        """The action's result, or ``None`` if it fails."""
        try:
            return action(*args)
        except Exception as error:
            # torch raises this from a signal handler, wherever the main thread happens to be.
            if self.running and is_worker_death(error):
                raise
            if task not in self.failures:
                self.failures.add(task)
                self._emit(
                    trainer,
                    "notice",
                    f"MemoryMonitor could not {task} ({headline(error)}). "
                    "Training is not affected; some values will be missing.",
                )
            return None

    def _stop_measuring(self) -> None:
        step_peak, self._step_peak = self._step_peak, None
        if step_peak is not None:
            step_peak.close()

    def _open_files(self, trainer: Trainer) -> None:
        claimed = None
        if trainer.is_global_zero:
            claimed = self.attempt(trainer, _WRITE, _claim_run_folder, trainer)
        if folder := from_rank_zero(trainer, "folder", str(claimed or "")):
            self.folder = Path(folder)
            self._writer = RunWriter(folder, trainer.global_rank)
            while self._early_events:
                self._writer.event(self._early_events.popleft())

    def _log_metrics(self, trainer: Trainer, metrics: dict[str, float], step: int) -> None:
        for logger in trainer.loggers:
            task = f"log to {type(logger).__name__}"
            self.attempt(trainer, task, logger.log_metrics, metrics, step)
            if not trainer.training:  # CSVLogger flushes by the step, which now stands still.
                self.attempt(trainer, task, logger.save)

    def _log_events(self, trainer: Trainer) -> None:
        earlier, new = self._outbox.take_events()
        if new and trainer.is_global_zero:
            for logger in trainer.loggers:
                task = f"log to {type(logger).__name__}"
                self.attempt(trainer, task, log_events, logger, earlier, new)


def _stage(trainer: Trainer) -> str:
    if trainer.training:
        return "train"
    if trainer.testing or trainer.predicting:
        return "test" if trainer.testing else "predict"
    return "validate" if trainer.validating or trainer.sanity_checking else "train"


def _claim_run_folder(trainer: Trainer) -> Path:
    """Create a folder that no other run has. Only one rank may call this.

    ``trainer.log_dir`` is of no use here: it is a collective, and for most loggers it is the same
    for every run. A folder that cannot be created is returned too, for the writer to warn about.
    """
    own = _logger_folder(trainer)
    shared = (_local(trainer.default_root_dir) or Path.cwd()) / "memguard"
    for number in itertools.count():
        if own is None:
            folder = shared / f"version_{number}"
        else:
            folder = own / (f"memguard_{number}" if number else "memguard")
        try:
            folder.mkdir(parents=True)
        except OSError:
            if os.path.lexists(folder):
                continue
        break
    return folder


def _logger_folder(trainer: Trainer) -> Path | None:
    """The local folder in which ``ModelCheckpoint`` would put ``checkpoints``."""
    logger = trainer.logger
    if logger is None:
        return None
    if logger.log_dir:
        return _local(logger.log_dir)
    base = _local(logger.save_dir or trainer.default_root_dir)
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return None if base is None else base / str(logger.name) / version


def _local(location: str | os.PathLike[str]) -> Path | None:
    """``None`` for an object store, where appending a line would not outlive a kill."""
    path = re.sub(r"^(file|local):(//)?", "", os.fspath(location))
    return None if "://" in path else Path(os.path.abspath(os.path.expanduser(path)))
