"""The callback that says where a run is stuck."""

import functools
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_memguard.callbacks.base import GuardCallback
from lightning_memguard.options import check_choice, check_positive
from lightning_memguard.stalls.watch import StallWatch


class StallWatchdog(GuardCallback):
    """Gives one ``stall`` event when a run stops making progress.

    The event says whether the run waits on data, on its own step or on other ranks, names known
    causes, and holds the stacks of the main thread and of the stuck DataLoader workers.

    Args:
        timeout: Seconds in which no batch or loop starts or ends. By default 5 minutes, with more
            for first batches, the work between epochs, compilation and checkpoints, and for a run
            that has come back from long pauses before.
        abort: Whether to end the process after the event, with exit code 124, so that a scheduler
            can requeue the job. No checkpoint is saved and no hook runs.

    Example::

        Trainer(callbacks=[StallWatchdog(timeout=600, abort=True)])
    """

    def __init__(self, *, timeout: float | None = None, abort: bool = False) -> None:
        super().__init__()
        if timeout is not None:
            check_positive("timeout", timeout)
        check_choice("abort", abort, True, False)
        self._timeout_s, self._abort = timeout, abort
        self._watch: StallWatch | None = None

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._close_watch()
        emit = functools.partial(self._emit, trainer)
        self._watch = StallWatch(trainer, emit, timeout_s=self._timeout_s, abort=self._abort)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._watch.boundaries += 1  # Set-up is over, but a resume may still move the counts.

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._watch.boundary()

    on_train_end = on_train_start
    on_validation_start = on_validation_epoch_end = on_validation_end = on_train_start
    on_test_start = on_test_epoch_end = on_test_end = on_train_start
    on_predict_start = on_predict_epoch_end = on_predict_end = on_train_start

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._watch.start_epoch()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._watch.end_epoch()

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_watch()
        super().on_fit_end(trainer, pl_module)

    @override
    def teardown(self, *_: Any, **__: Any) -> None:
        self._close_watch()

    def _close_watch(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.close()

    on_exception = teardown
