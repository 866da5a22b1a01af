"""Checks host memory during one call of the Trainer, and warns, saves or stops under pressure."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_memguard._compat import store
from lightning_memguard._compat.steps import is_accumulating, optimizer_steps
from lightning_memguard._compat.worker_errors import is_worker_death, worker_exit_code
from lightning_memguard.events import EventKind
from lightning_memguard.host import messages
from lightning_memguard.host.loaders import PrefetchQueues, WorkerReducer
from lightning_memguard.host.pressure import (
    LONGEST_PAUSE_S,
    Pressure,
    PressureTrend,
    loading_is_large,
)
from lightning_memguard.probes.host import HostProbe, HostReading
from lightning_memguard.trainer.checkpoint import can_save_alone, save_checkpoint
from lightning_memguard.user_text import attach

_CHECKPOINT = "host_pressure"
_HORIZON_BATCHES = 4


class HostWatch:
    """The state and decisions of ``HostGuard`` for one call of the Trainer."""

    def __init__(
        self,
        trainer: Trainer,
        emit: Callable[[EventKind, str], None],
        *,
        limit_bytes: int | None,
        stop: bool,
        reduce_workers: bool,
    ) -> None:
        self._trainer, self._emit = trainer, emit
        self._fitting = trainer.state.fn == "fit"
        self._stops = stop and self._fitting
        self._reduces = reduce_workers and self._fitting
        self._probe, self._trend, self._reducer = (
            HostProbe(limit_bytes),
            PressureTrend(),
            WorkerReducer(),
        )
        self._batches = 0
        self._next_check = self._read_at = 0.0
        self._global_step = 0
        self._has_stepped = self._epoch_ended = False
        self._under_pressure = self._checkpoint_pending = self._reduction_pending = False
        self._reported_shared = self._reported_failure = False
        self.last: HostReading | None = None
        with self._reporting_errors():
            # Clear an earlier fit's claim. No rank can claim before the barrier after `setup`.
            store.release(_CHECKPOINT)
            self._read()
        self._first = self.last
        self._queues = PrefetchQueues(self.last.shared if self.last else None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle as ``None``: a copied callback is not attached to this run."""
        return type(None), ()

    @property
    def _at_optimizer_step(self) -> bool:
        return self._has_stepped and not is_accumulating(self._trainer)

    def check_soon(self) -> None:
        """Check after the next batch, however recent the last check is."""
        self._next_check = 0.0

    def start_training(self) -> None:
        self._global_step = optimizer_steps(self._trainer)
        self.check_soon()

    def after_batch(self, batch: object, dataloader_idx: int) -> None:
        self._batches += 1
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + LONGEST_PAUSE_S
            with self._reporting_errors():
                self._queues.measure(self._trainer, batch, dataloader_idx)
            with self._reporting_errors():
                self._check()

    def after_training_batch(self, batch: object) -> None:
        step = optimizer_steps(self._trainer)
        self._has_stepped, self._global_step = step != self._global_step, step
        self.after_batch(batch, 0)
        if self._checkpoint_pending and self._at_optimizer_step:
            self._emit("notice", f"host memory is short. {self._save()}")
        if self._stops:
            self._stop_if_under_pressure()

    def end_epoch(self) -> None:
        self._epoch_ended = True
        if self._stops:
            self._stop_if_under_pressure()
        if self._under_pressure and self._reduces and not self._reduction_pending:
            with self._reporting_errors():
                self._check()

    def start_epoch(self) -> None:
        # The workers of a fit's first epoch have started already.
        if self._epoch_ended:
            halve, self._reduction_pending = self._reduction_pending, False
            with self._reporting_errors():
                if changes := self._reducer.start_epoch(self._trainer, halve=halve):
                    epoch = self._trainer.current_epoch
                    self._emit("workers_reduced", messages.describe_reduction(epoch, changes))

    def explain_death(self, death: RuntimeError) -> None:
        """Report a dead worker, and add the report to the error that the user will see."""
        last, age_s = self.last, time.monotonic() - self._read_at
        if last is None or self._first is None:
            return
        with self._reporting_errors():
            killed = (self._read().oom_kills or 0) > (self._first.oom_kills or 0)
            text = messages.describe_death(worker_exit_code(death), last, age_s, killed)
            attach(death, text)
            self._emit("worker_died", text)

    def close(self) -> None:
        self._reducer.restore()

    def _read(self, **options: bool) -> HostReading:
        self.last, self._read_at = self._probe.read(**options), time.monotonic()
        return self.last

    def _check(self) -> None:
        trainer = self._trainer
        horizon = _HORIZON_BATCHES + trainer.accumulate_grad_batches
        reading = self._read(with_workers=self._under_pressure and self._reduces)
        self._trend.add(self._batches, reading)
        pressure = self._trend.pressure(horizon)
        if pressure and not self._under_pressure:
            # Between measurements the workers' memory is an estimate.
            reading = self._read(with_workers=True, fresh=True)
            self._trend.add(self._batches, reading)
            pressure = self._trend.pressure(horizon)
        if pressure:
            self._act(pressure, reading)
        if not self._under_pressure:
            self._next_check = time.monotonic() + self._trend.pause_s(horizon)
        warning = self._queues.shortfall(reading.shared, trainer.num_devices)
        if warning and not self._reported_shared:
            self._reported_shared = True
            self._emit("shared_memory_low", warning)

    def _act(self, pressure: Pressure, reading: HostReading) -> None:
        queued = self._queues.total_bytes
        large = loading_is_large(reading, pressure, queued)
        obstacle = self._reducer.obstacle(self._trainer) if large and self._reduces else None
        reduces = large and self._reduces and obstacle is None
        self._reduction_pending |= reduces
        if self._under_pressure:
            return
        self._under_pressure = True
        lines = [messages.describe_pressure(pressure, reading, queued)]
        if self._fitting:
            lines.append(self._save())
        if self._stops:
            lines.append(
                "Training stops at the next optimizer step that min_epochs and min_steps allow."
            )
        elif reduces:
            lines.append("The next epoch, if there is one, runs with fewer workers.")
        elif large:
            why = f" HostGuard leaves the workers alone: {obstacle}." if obstacle else ""
            lines.append(f"{messages.FEWER_WORKERS}.{why}")
        else:
            lines.append(
                "Ask for more memory, or keep less in it; a `leak` event names what grows."
            )
        self._emit("host_pressure", "\n  ".join(lines))

    def _save(self) -> str:
        """Save the run's one checkpoint, or put that off. Returns what to tell the user."""
        if not can_save_alone(self._trainer):
            if self._stops:
                return "All ranks save a checkpoint as they stop."
            return (
                "No checkpoint was saved, as this strategy needs every rank for it. "
                "HostGuard(stop=True) has the ranks save together and stop."
            )
        self._checkpoint_pending = not self._at_optimizer_step
        if self._checkpoint_pending:
            return "A checkpoint follows at the next optimizer step."
        # Ranks that share a limit reach it together, and writing takes memory too.
        if not store.claim(_CHECKPOINT):
            return "Another rank has taken on the checkpoint; its event has the path."
        try:
            return f"Saved a checkpoint to {save_checkpoint(self._trainer, _CHECKPOINT)}"
        except Exception as error:
            if is_worker_death(error):
                raise
            store.release(_CHECKPOINT)
            return f"The checkpoint could not be saved: {error!r}"

    def _stop_if_under_pressure(self) -> None:
        """Stop if any rank is under pressure. A collective: all ranks call it equally often."""
        trainer = self._trainer
        ready = self._under_pressure and self._at_optimizer_step
        if trainer.world_size > 1:
            ready = trainer.strategy.reduce_boolean_decision(ready, all=False)
        if not ready:
            return
        self._stops, trainer.should_stop = False, True
        if not can_save_alone(trainer):
            path = f"{trainer.default_root_dir}/{_CHECKPOINT}.ckpt"
            trainer.save_checkpoint(path)
            self._emit("notice", f"host memory is short. Saved a checkpoint to {path}")
        elif not self._under_pressure:
            self._emit("notice", "training stops, as another rank is short of host memory.")

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # torch raises this from a signal handler, and so also in the middle of our code.
            if is_worker_death(error):
                raise
            if not self._reported_failure:
                self._reported_failure = True
                self._emit("notice", f"HostGuard failed and will keep trying: {error!r}")
