"""Samples memory for the loggers, the run files and ``history()``."""

import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_memguard._compat.steps import is_accumulating, logged_step
from lightning_memguard.callbacks.base import GuardCallback, guards_of, tally_of
from lightning_memguard.events import Event
from lightning_memguard.options import check_choice
from lightning_memguard.probes.footprint import Footprint
from lightning_memguard.probes.sampler import high_water_marks
from lightning_memguard.reporting.history import SampleHistory
from lightning_memguard.reporting.recorder import RunRecorder

if TYPE_CHECKING:
    import pandas as pd

_MEASURE = "measure the footprint"
# A high-water mark that rises this much after the last sample gets one more.
_LATE_RISE = 1.05


class MemoryMonitor(GuardCallback):
    """Logs host and device memory every ``log_every_n_steps`` steps and at the end of each epoch.

    Keys read ``memory/<name>_<unit>``, such as ``memory/host_rss_mib``, and lie on the step axis
    of ``self.log``; ``docs/metrics.md`` lists them. It needs no logger, never synchronises the
    device, and reports a failing probe once without raising.

    Args:
        run_files: Write samples and events, as they happen, to a ``memguard`` folder in the run's
            log folder. ``lightning-memguard report`` reads them, even after the job was killed.

    Example::

        monitor = MemoryMonitor()
        Trainer(callbacks=[monitor]).fit(model)
        monitor.history().plot(x="step", y="host_rss_mib")
    """

    def __init__(self, *, run_files: bool = True) -> None:
        check_choice("run_files", run_files, True, False)
        super().__init__()
        self._run_files = run_files
        self._history = SampleHistory()
        self._folder: Path | None = None
        self._trainer: weakref.ref[Trainer] | None = None
        self._recorder = RunRecorder(self._emit)
        self._footprint = Footprint(torch.device("cpu"), complete=True)
        self._has_fitted = False
        self._interval = sys.maxsize
        self._last_row: dict[str, Any] = {}

    def history(self) -> "pd.DataFrame":
        """This rank's samples, a row each, oldest first.

        The columns are ``step``, ``time``, ``epoch``, ``stage``, ``rank`` and the logged keys
        without their prefix. A long run is thinned to 4,096 rows or fewer that keep its peaks.
        """
        return self._history.frame()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_trainer": None}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._listen(trainer, on_before_backward=True, on_after_backward=True)
        self._follow(trainer)
        self._last_row = {}
        self._history.keep_rank(trainer.global_rank)
        run_files = self._run_files and not trainer.fast_dev_run  # type: ignore[attr-defined]
        self._recorder.start(trainer, run_files=run_files)
        self._folder = self._recorder.folder
        self._interval = trainer.log_every_n_steps or sys.maxsize  # type: ignore[attr-defined]
        # A test after a fit would put its own smaller figures in the same columns.
        self._footprint = Footprint(
            trainer.strategy.root_device, complete=stage != "fit" and self._has_fitted
        )
        self._has_fitted |= stage == "fit"
        self._measure(trainer, self._footprint.before_setup)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measure(trainer, self._footprint.model_on_device, pl_module)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._prepare_step(trainer, logged_step(trainer))

    @override
    def on_before_backward(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._measure(trainer, self._footprint.after_forward)
        self._recorder.read_peak(trainer)

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measure(trainer, self._footprint.after_backward, pl_module)

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        step = logged_step(trainer)
        # Only a sampled step and the one before it have anything to do.
        if ((step + 2) % self._interval > 1 and self._footprint.complete) or is_accumulating(
            trainer
        ):
            return
        due, is_first = (step + 1) % self._interval == 0, not self._footprint.complete
        self._measure(trainer, self._measure_step, trainer)
        if is_first and self._footprint.complete:
            # It goes on record at once, for a run that is killed before it logs.
            self._listen(trainer, on_after_backward=False)
            self._sample(trainer, step, log=due)
        elif due:
            self._sample(trainer, step)
        self._prepare_step(trainer, step + 1)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recorder.measure_next_step(trainer, False)
        # Lightning has counted the last batch, and steps back to log the epoch's values.
        self._sample(trainer, max(logged_step(trainer) - 1, 0), in_full=True)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._measure(trainer, self._footprint.model_on_device, pl_module)
        self._prepare_step(trainer, 0)

    @override
    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not self._footprint.complete and trainer.state.fn != "fit":
            self._measure(trainer, self._footprint.after_evaluation_batch, pl_module)
        if (batch_idx + 2) % self._interval > 1 or trainer.sanity_checking:
            return
        if (batch_idx + 1) % self._interval == 0:
            self._sample(trainer, logged_step(trainer))
        self._prepare_step(trainer, batch_idx + 1)

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recorder.measure_next_step(trainer, False)
        if not trainer.sanity_checking:
            self._sample(trainer, logged_step(trainer), in_full=True)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._prepare_step(trainer, logged_step(trainer) + (not is_accumulating(trainer)))

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        try:
            if self._recorder.running:
                self._sample(trainer, logged_step(trainer), in_full=True)
        finally:
            self._finish(trainer, exception)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        try:
            self._sample_late_peak(trainer)
        finally:
            self._finish(trainer, None)

    @override
    def _on_event(self, trainer: Trainer, event: Event) -> None:
        self._follow(trainer)
        self._recorder.event(trainer, event)

    @override
    def _results(self) -> dict[str, Any]:
        return {**super()._results(), "_history": self._history, "_folder": self._folder}

    def _peaks(self) -> dict[str, float]:
        """The maximum of each column."""
        return self._history.peaks()

    def _follow(self, trainer: Trainer) -> None:
        """Each Trainer is a run of its own, with its own files."""
        if self._trainer is None or self._trainer() is not trainer:
            self._trainer = weakref.ref(trainer)
            self._recorder = RunRecorder(self._emit)
            self._has_fitted = False

    def _measure(self, trainer: Trainer, stage: Callable[..., None], *args: Any) -> None:
        if not self._footprint.complete:
            self._recorder.attempt(trainer, _MEASURE, stage, *args)
            self._footprint.complete |= _MEASURE in self._recorder.failures

    def _measure_step(self, trainer: Trainer) -> None:
        may_skip = getattr(trainer.precision_plugin, "scaler", None) is not None
        self._footprint.after_step(trainer.lightning_module, trainer.optimizers, may_skip=may_skip)

    def _listen(self, trainer: Trainer, **hooks: bool) -> None:
        """Switch hooks on or off. One that is not callable costs a step nothing."""
        for name, is_on in hooks.items():
            if is_on == (getattr(self, name) is not None):
                continue
            if is_on:
                delattr(self, name)
            else:
                setattr(self, name, None)
            for guard in guards_of(trainer):
                guard._route(name)

    def _prepare_step(self, trainer: Trainer, step: int) -> None:
        """Measure the peak of the step that comes next, if it is to be sampled."""
        is_first = not self._footprint.complete
        is_sampled = is_first or (step + 1) % self._interval == 0
        self._recorder.measure_next_step(trainer, is_sampled)
        # The host may have queued and freed all of a device's activations between two readings.
        is_queued = trainer.strategy.root_device.type != "cpu"
        self._listen(trainer, on_before_backward=is_first or (is_sampled and is_queued))

    def _finish(self, trainer: Trainer, error: BaseException | None) -> None:
        self._recorder.tally(trainer, tally_of(trainer), is_final=True)
        self._recorder.finish(trainer, error)

    def _sample(
        self, trainer: Trainer, step: int, *, log: bool = True, in_full: bool = False
    ) -> None:
        guards = guards_of(trainer)
        gauges = [guard._gauges for guard in guards]
        self._last_row = self._recorder.sample(
            trainer, step, gauges, self._footprint.take(), log=log, in_full=in_full
        )
        if any(guard._tally for guard in guards):
            self._recorder.tally(trainer, tally_of(trainer), is_final=False)
        for monitor in self._with_originals():
            monitor._history.add(self._last_row)

    def _sample_late_peak(self, trainer: Trainer) -> None:
        """Record a peak that came after the last sample, as when the last checkpoint was saved."""
        last, device = self._last_row, trainer.strategy.root_device
        if not last or not self._recorder.running:
            return
        marks = self._recorder.attempt(trainer, "read the peaks", high_water_marks, device) or {}
        if any(mark > _LATE_RISE * last.get(name, mark) for name, mark in marks.items()):
            self._recorder.measure_next_step(trainer, False)
            self._sample(trainer, last["step"], log=False)
