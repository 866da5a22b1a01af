"""Samples memory for the loggers, the run files and ``history()``."""

import sys
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_memguard._compat.steps import is_accumulating, logged_step
from lightning_memguard.callbacks.base import GuardCallback, guards_of, tally_of
from lightning_memguard.events import Event
from lightning_memguard.options import check_choice
from lightning_memguard.probes.footprint import Footprint
from lightning_memguard.reporting.history import SampleHistory
from lightning_memguard.reporting.recorder import RunRecorder

if TYPE_CHECKING:
    import pandas as pd


class MemoryMonitor(GuardCallback):
    """Logs host and device memory every ``log_every_n_steps``, after each epoch and on an error.

    Keys such as ``memory/host_rss_mib`` lie on the step axis of ``self.log``. It needs no logger,
    never synchronises the device, and reports a failing probe once without raising.

    Args:
        run_files: Write samples and events, as they happen, to a ``memguard`` folder in the run's
            log folder. ``lightning-memguard report`` reads them, even after the job was killed.

    Example::

        monitor = MemoryMonitor()
        Trainer(callbacks=[monitor]).fit(model)
        monitor.history().plot(x="step", y="host_rss_mib")
    """

    _for_parent = ("_events", "_history", "_folder")

    def __init__(self, *, run_files: bool = True) -> None:
        check_choice("run_files", run_files, True, False)
        super().__init__()
        self._run_files, self._interval = run_files, sys.maxsize
        self._history, self._recorder = SampleHistory(), RunRecorder(self._emit)
        self._folder: Path | None = None
        self._trainer: weakref.ref[Trainer] | None = None

    def history(self) -> "pd.DataFrame":
        """This rank's samples, a row each, oldest first, with the logged keys as columns."""
        return self._history.frame()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_trainer": None, "_recorder": RunRecorder(self._emit)}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._switch(trainer, on_before_backward=True, on_after_backward=True)
        self._follow(trainer)
        run_files = self._run_files and not trainer.fast_dev_run  # type: ignore[attr-defined]
        self._folder = self._recorder.start(trainer, stage, run_files=run_files)
        self._interval = trainer.log_every_n_steps or sys.maxsize  # type: ignore[attr-defined]

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recorder.measure(trainer, Footprint.model_on_device, pl_module)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._prepare_step(trainer, logged_step(trainer))

    @override
    def on_before_backward(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._recorder.measure(trainer, Footprint.after_forward)
        self._recorder.read_peak(trainer)

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recorder.measure(trainer, Footprint.after_backward, pl_module)

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        step, footprint = logged_step(trainer), self._recorder.footprint
        # Only the first step, a sampled one and the one before it have anything to do.
        if ((step + 2) % self._interval > 1 and footprint.complete) or is_accumulating(trainer):
            return
        is_due = (step + 1) % self._interval == 0
        # The footprint goes on record at once, for a run that is killed before it logs.
        if self._recorder.measure_update(trainer) or is_due:
            self._switch(trainer, on_after_backward=not footprint.complete)
            self._sample(trainer, step, log=is_due)
        self._prepare_step(trainer, step + 1)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recorder.measure_next_step(trainer, False)
        # Lightning has counted the last batch, and steps back to log the epoch's values.
        self._sample(trainer, max(logged_step(trainer) - 1, 0), in_full=True)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._recorder.measure(trainer, Footprint.model_on_device, pl_module)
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
        if not self._recorder.footprint.complete and trainer.state.fn != "fit":
            self._recorder.measure(trainer, Footprint.after_evaluation_batch, pl_module)
        if (batch_idx + 2) % self._interval <= 1 and not trainer.sanity_checking:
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
        with self._recorder.finishing(trainer, tally_of(trainer), exception):
            if self._recorder.is_running:
                self._sample(trainer, logged_step(trainer), in_full=True)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        with self._recorder.finishing(trainer, tally_of(trainer), None):
            if (step := self._recorder.step_of_late_peak(trainer)) is not None:
                self._sample(trainer, step, log=False)

    @override
    def _on_event(self, trainer: Trainer, event: Event) -> None:
        self._follow(trainer)
        self._recorder.event(trainer, event)

    def _follow(self, trainer: Trainer) -> None:
        """Each Trainer is a run of its own, with its own files."""
        if self._trainer is None or self._trainer() is not trainer:
            self._trainer, self._recorder = weakref.ref(trainer), RunRecorder(self._emit)

    def _switch(self, trainer: Trainer, **hooks: bool) -> None:
        """Switch hooks on or off. One that is ``None`` costs a step nothing."""
        for name, is_on in hooks.items():
            if is_on != (getattr(self, name) is not None):
                setattr(self, name, None)
                if is_on:
                    delattr(self, name)
                for guard in guards_of(trainer):
                    guard._route(name)

    def _prepare_step(self, trainer: Trainer, step: int) -> None:
        """Measure the peak of the step that comes next, if it is to be sampled."""
        is_first = not self._recorder.footprint.complete
        is_sampled = is_first or (step + 1) % self._interval == 0
        self._recorder.measure_next_step(trainer, is_sampled)
        # The host may have queued and freed all of a device's activations between two readings.
        is_queued = trainer.strategy.root_device.type != "cpu"
        self._switch(trainer, on_before_backward=is_first or (is_sampled and is_queued))

    def _sample(self, trainer: Trainer, step: int, **options: bool) -> None:
        gauges = [guard._gauges for guard in guards_of(trainer)]
        row = self._recorder.sample(trainer, step, gauges, **options)
        self._recorder.write_tally(trainer, tally_of(trainer))
        for monitor in self._with_originals():
            monitor._history.add(row)
