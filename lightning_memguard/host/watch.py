"""Checks host memory during one call of the Trainer, and warns, saves or stops under pressure."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_memguard._compat import exchange
from lightning_memguard._compat.steps import is_accumulating, optimizer_steps
from lightning_memguard._compat.workers import find_worker_death, is_worker_death
from lightning_memguard.diagnosis.advice import host as advice
from lightning_memguard.diagnosis.advice.leaks import WITHOUT_HOLDER, holder_cure
from lightning_memguard.events import EventKind
from lightning_memguard.host import loaders, pressure
from lightning_memguard.leaks.trainer_view import memory_share_bytes, other_children
from lightning_memguard.memory.owners import training_state
from lightning_memguard.probes.host import HostLimit, HostProbe, HostReading
from lightning_memguard.probes.workers import worker_pids
from lightning_memguard.trainer import checkpoint
from lightning_memguard.trainer.oom_report.holders import find_large_objects
from lightning_memguard.units import format_bytes
from lightning_memguard.user_text import attach, headline

_CHECKPOINT = "host_pressure"
_HORIZON_BATCHES = 4
_MANY_CHILDREN = 3


class HostWatch:
    """The state and decisions of ``HostGuard`` for one call of the Trainer."""

    def __init__(
        self,
        trainer: Trainer,
        emit: Callable[[EventKind, str], None],
        limit_bytes: int | None,
        *,
        stop: bool,
        reduce_workers: bool,
    ) -> None:
        self._trainer, self._emit, self._fitting = trainer, emit, trainer.state.fn == "fit"
        self._stops = stop and self._fitting
        self._probe, self._trend = HostProbe(limit_bytes), pressure.PressureTrend()
        self.reducer = loaders.LoaderReducer(fewer_workers=reduce_workers)
        self._batches = self._global_step = 0
        self._next_check = self._read_at = 0.0
        self._has_stepped = self._is_past_first_epoch = False
        self._under_pressure = self._checkpoint_pending = False
        self._first_children: int | None = None
        self._emitted: set[str] = set()
        self.last: HostReading | None = None
        with self._reporting_errors():
            # Clear an earlier fit's claim. No rank can claim before the barrier after `setup`.
            exchange.release(_CHECKPOINT)
            self._read()
        self._first = self.last
        self._queues = loaders.PrefetchQueues(self.last.shared if self.last else None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle as ``None``: a copied callback is not attached to this run."""
        return type(None), ()

    def start_loop(self) -> None:
        self._next_check, self._global_step = 0.0, optimizer_steps(self._trainer)

    def after_batch(self, batch: object, dataloader_idx: int) -> None:
        self._batches += 1
        if time.monotonic() >= self._next_check:
            self._sample(batch, dataloader_idx)

    def after_training_batch(self, batch: object) -> None:
        step = optimizer_steps(self._trainer)
        self._has_stepped, self._global_step = step != self._global_step, step
        self._batches += 1
        if time.monotonic() >= self._next_check:
            self._sample(batch, 0)
        if self._checkpoint_pending and self._is_at_optimizer_step():
            self._emit("notice", f"host memory is short. {self._save()}")
        if self._stops:
            self._stop_if_under_pressure()

    def end_epoch(self) -> None:
        if self._stops:
            self._stop_if_under_pressure()
        if self._under_pressure and not self.reducer.is_pending:
            with self._reporting_errors():
                self._check()

    def start_epoch(self) -> None:
        if self._is_past_first_epoch:  # The workers of a fit's first epoch have started already.
            with self._reporting_errors():
                if text := self.reducer.start_epoch(self._trainer):
                    self._emit("workers_reduced", text)
        self._is_past_first_epoch = True

    def explain_death(self, error: BaseException) -> None:
        """Report a dead worker, and add the report to the error that the user will see."""
        last, age_s = self.last, time.monotonic() - self._read_at
        if last and self._first and (found := find_worker_death(error)):
            with self._reporting_errors():
                is_killed = (self._read().oom_kills or 0) > (self._first.oom_kills or 0)
                death, exit_code = found
                text = loaders.describe_death(exit_code, last, age_s, is_killed)
                attach(death, text)
                self._emit("worker_died", text)

    def _is_at_optimizer_step(self) -> bool:
        return self._has_stepped and not is_accumulating(self._trainer)

    def _read(self, **options: bool) -> HostReading:
        self.last, self._read_at = self._probe.read(**options), time.monotonic()
        return self.last

    def _emit_once(self, kind: EventKind, message: str | None) -> None:
        if message and kind not in self._emitted:
            self._emitted.add(kind)
            self._emit(kind, message)

    def _sample(self, batch: object, dataloader_idx: int) -> None:
        self._next_check = time.monotonic() + pressure.LONGEST_PAUSE_S
        with self._reporting_errors():
            self._queues.measure(self._trainer, batch, dataloader_idx)
        with self._reporting_errors():
            self._check()

    def _check(self) -> None:
        trainer = self._trainer
        if self._first_children is None:
            self._first_children = len(other_children(trainer))
        horizon = _HORIZON_BATCHES + trainer.accumulate_grad_batches
        expected = loaders.workers_in_validation(trainer)
        running = len(worker_pids()) if expected else 0
        reading = self._read(with_workers=0 < running < expected or self._under_pressure)
        self._trend.add(self._batches, reading)
        if self._trend.pressure(horizon) and not self._under_pressure:
            # Between measurements the workers' memory is an estimate.
            reading = self._read(with_workers=True, fresh=True)
            self._trend.add(self._batches, reading)
        if limit := self._trend.pressure(horizon):
            self._act(limit, reading)
        if not self._under_pressure:
            self._next_check = time.monotonic() + self._trend.pause_s(horizon)
        ranks = trainer.num_devices
        if 0 < running < expected:
            text = pressure.joining_warning(reading, running, expected - running, ranks)
            self._emit_once("host_pressure", text)
        self._emit_once("shared_memory_low", self._queues.shortfall(reading.shared, ranks))

    def _act(self, limit: HostLimit, reading: HostReading) -> None:
        queued, outlook = self._queues.total_bytes, ""
        loading = (reading.workers_bytes or 0) + queued
        reducible = loading if self.reducer.fewer_workers else queued
        if self._fitting and pressure.is_large(reducible, reading, limit):
            outlook = self.reducer.request(self._trainer)
        if self._under_pressure:
            return
        self._under_pressure = True
        holders = pressure.describe_holders(reading)
        holders += f" Prefetched batches take up to {format_bytes(queued)}." if queued else ""
        lines = [self._trend.describe(limit), holders, self._save() if self._fitting else ""]
        with self._reporting_errors():
            lines.append(self._advice(limit, reading, loading))
        if self._stops:
            outlook = "Training stops at the next step that min_epochs and min_steps allow."
        self._emit("host_pressure", "\n  ".join(filter(None, [*lines, outlook])))

    def _advice(self, limit: HostLimit, reading: HostReading, loading_bytes: int) -> str:
        """What holds enough memory to matter: new children, the loaders, or an object."""
        trainer, before = self._trainer, self._first_children or 0
        children = other_children(trainer)
        size = memory_share_bytes(children) if len(children) >= before + _MANY_CHILDREN else 0
        if pressure.is_large(size, reading, limit):
            return (
                f"The number of child processes has grown from {before} to {len(children)}, and "
                f"they hold {format_bytes(size)}. {WITHOUT_HOLDER['children']}"
            )
        if pressure.is_large(loading_bytes, reading, limit):
            return f"{advice.FEWER_WORKERS}."
        state = training_state(trainer.lightning_module, trainer.optimizers)
        known = [each.tensor for each in state]
        for holder in find_large_objects(trainer, torch.device("cpu"), known, ()):
            if holder.size_bytes >= limit.used_bytes / 10 and holder.role != "dataset":
                cure = holder_cure(holder.held.kind, holder.held.amounts)
                return f"{holder.name} holds {format_bytes(holder.size_bytes)}. {cure}"
        return advice.MORE_HOST_MEMORY

    def _save(self) -> str:
        """Save the run's one checkpoint, or put that off. Returns what to tell the user."""
        if not checkpoint.can_save_alone(self._trainer):
            if self._stops:
                return "All ranks save a checkpoint as they stop."
            return "No checkpoint was saved: this strategy needs every rank, and so stop=True."
        is_lent = checkpoint.has_lent_weights(self._trainer)
        self._checkpoint_pending = is_lent or not self._is_at_optimizer_step()
        if self._checkpoint_pending:
            return "A checkpoint follows at the next optimizer step."
        # Ranks that share a limit reach it together, and writing takes memory too.
        if not exchange.claim(_CHECKPOINT):
            return "Another rank has taken on the checkpoint; its event has the path."
        try:
            return f"Saved a checkpoint to {checkpoint.save_checkpoint(self._trainer, _CHECKPOINT)}"
        except Exception as error:
            if is_worker_death(error):
                raise
            exchange.release(_CHECKPOINT)
            return f"The checkpoint could not be saved: {headline(error)}"

    def _stop_if_under_pressure(self) -> None:
        """Stop if any rank is under pressure. A collective: all ranks call it equally often."""
        trainer = self._trainer
        ready = self._under_pressure and self._is_at_optimizer_step()
        if trainer.world_size > 1:
            ready = trainer.strategy.reduce_boolean_decision(ready, all=False)
        if not ready:
            return
        self._stops, trainer.should_stop = False, True
        if not checkpoint.can_save_alone(trainer):
            path = checkpoint.save_checkpoint_on_all_ranks(trainer, _CHECKPOINT)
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
            self._emit_once("notice", f"HostGuard failed and will keep trying: {headline(error)}")
