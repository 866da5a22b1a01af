"""The callback that acts before the kernel kills a job for its host memory."""

import functools
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_memguard.callbacks.base import GuardCallback
from lightning_memguard.host.watch import HostWatch
from lightning_memguard.options import check_choice, parse_limit
from lightning_memguard.trainer.checkpoint import track_fit
from lightning_memguard.units import MIB


class HostGuard(GuardCallback):
    """Warns and saves a checkpoint when host memory nears its limit, and relieves the pressure.

    The kernel ends such a job with SIGKILL, which leaves no traceback and no checkpoint. Events:
    ``host_pressure``, ``workers_reduced``, ``shared_memory_low`` and ``worker_died``.

    Args:
        limit: What this process and its DataLoader workers may use, in bytes or as ``"16GiB"``.
            The limits of the machine, the job's cgroup and ``ulimit`` apply in any case.
        stop: Whether to end the fit cleanly after the checkpoint. With several ranks this adds one
            small collective to each batch, so every rank must have it.
        reduce_workers: Whether to halve ``num_workers`` from the next epoch on, when the workers
            hold much of the memory. Random augmentation then draws other numbers, and a dataset
            that reads ``get_worker_info()`` can give other samples. By default only
            ``prefetch_factor`` is halved, and only where that changes no sample.

    Example::

        Trainer(callbacks=[HostGuard(limit="16GiB", stop=True)])
    """

    def __init__(
        self,
        *,
        limit: int | float | str | None = None,
        stop: bool = False,
        reduce_workers: bool = False,
    ) -> None:
        super().__init__()
        check_choice("stop", stop, True, False)
        check_choice("reduce_workers", reduce_workers, True, False)
        self._limit_bytes = None if limit is None else parse_limit("limit", limit)
        self._options = {"stop": stop, "reduce_workers": reduce_workers}
        self._watch: HostWatch | None = None

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._close_watch()
        emit = functools.partial(self._emit, trainer)
        track_fit(trainer, emit)
        self._watch = HostWatch(trainer, emit, self._limit_bytes, **self._options)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._watch.start_loop()

    on_validation_start = on_train_start

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._watch.start_epoch()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch:
            self._watch.end_epoch()

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._watch:
            self._watch.after_training_batch(batch)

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
        if self._watch:
            self._watch.after_batch(batch, dataloader_idx)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    @override
    def teardown(self, *_: Any, **__: Any) -> None:
        self._close_watch()

    def _close_watch(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.reducer.restore()

    @override
    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        try:
            if self._watch:
                self._watch.explain_death(exception)
        finally:
            self._close_watch()

    @override
    def _gauges(self) -> Mapping[str, float]:
        """The ``limit`` option, unless the system has a lower one, which the monitor reads."""
        reading = self._watch.last if self._watch else None
        limits = reading.limits if reading else ()
        own = self._limit_bytes
        if own is None or any(limit.limit_bytes < own for limit in limits):
            return {}
        return {"host_limit_mib": own / MIB}
