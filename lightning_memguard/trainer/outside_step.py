"""Carries what runs outside a step through out-of-memory errors: the update, hooks, checkpoints.

Such code runs only once, so it is watched beforehand: wherever an allocation can fail, unless
memory is known to suffice for it.
"""

import math
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, UntypedStorage

from lightning_memguard._compat import outside_step as lightning
from lightning_memguard._compat.dispatch import tensors_in
from lightning_memguard._compat.failure_phase import places_of
from lightning_memguard._compat.interpreter import with_stack_reserve
from lightning_memguard._compat.patch import Patch
from lightning_memguard.diagnosis.advice.tensors import for_overflow
from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.events import EventKind
from lightning_memguard.offloading.offloader import Offloader, Usage
from lightning_memguard.offloading.spill_file import SpillFile
from lightning_memguard.probes.budget import Budgeted
from lightning_memguard.probes.free_memory import free_bytes, own_limits
from lightning_memguard.recovery.options import Options
from lightning_memguard.reporting.tally import RecoveryTally
from lightning_memguard.trainer.checkpoint import stream_checkpoint
from lightning_memguard.trainer.oom_report.measuring import FailureContext
from lightning_memguard.trainer.strategies import can_be_watched
from lightning_memguard.units import MIB, format_bytes

if sys.platform == "linux":
    import resource

    # On a CPU, no allocation that could overflow fails without this limit. No Python runs here.
    _data_limits = partial(resource.getrlimit, resource.RLIMIT_DATA)
else:
    _data_limits = partial(tuple, (-1, -1))

# Watching costs about this much an operator. In each place it may take this share of a healthy
# run's time, after a first allowance, and so few operators a call are not counted at all.
_OPERATOR_S, _TIME_SHARE, _ALLOWANCE_S, _UNCOUNTED_OPERATORS = 30e-6, 0.01, 0.25, 4
# For the allocator's rounding and fragmentation, and the workspaces of libraries.
_NEED_FACTOR, _MARGIN_BYTES = 2, 32 * MIB


@dataclass
class _Place:
    """A function, and what its watched calls have shown."""

    key: str
    description: str
    # The optimizer's need is steady. A hook's next call can need anything.
    is_steady: bool = False
    wanted_bytes: float = math.inf
    least_free_bytes: float = math.inf
    usual_s: float | None = None
    affordable_at: float = -math.inf

    def should_watch(self, free: float, has_failed: bool) -> bool:
        if has_failed or self.wanted_bytes == math.inf:
            return not (self.is_steady and self.wanted_bytes <= free < math.inf)
        is_affordable = not self.is_steady and time.monotonic() >= self.affordable_at
        return is_affordable or free < min(self.wanted_bytes, self.least_free_bytes)

    def record(self, usage: Usage, free: float, seconds: float) -> None:
        self.wanted_bytes = _NEED_FACTOR * usage.allocated_bytes + _MARGIN_BYTES
        if not (usage.failures or usage.overflow_bytes):
            self.least_free_bytes, self.usual_s = min(self.least_free_bytes, free), seconds
        cost_s = max(0, usage.operators - _UNCOUNTED_OPERATORS) * _OPERATOR_S
        earliest = time.monotonic() - _ALLOWANCE_S / _TIME_SHARE
        self.affordable_at = max(self.affordable_at, earliest) + cost_s / _TIME_SHARE


_UPDATE = _Place("optimizer", "the optimizer's update", is_steady=True)


class OutsideStep:
    """Patches one call of ``fit``, ``validate``, ``test`` or ``predict``. Make it in ``setup``."""

    def __init__(
        self,
        trainer: Trainer,
        options: Options,
        offloader: Offloader | None,
        emit: Callable[[EventKind, str], None],
        tally: RecoveryTally,
    ) -> None:
        self._trainer, self._options, self._emit, self._tally = trainer, options, emit, tally
        strategy, always = trainer.strategy, options.offload == "always"
        self._offloader = offloader if always or can_be_watched(trainer) else None
        self._has_failed, self._can_fail = always, always or strategy.root_device.type != "cpu"
        self._read_free = Budgeted(
            partial(free_bytes, strategy.root_device), share=_TIME_SHARE, burst_s=0.01
        )
        self._free, self._limits = math.inf, own_limits(strategy.root_device)
        self._update_place, self._gradient_count = replace(_UPDATE), 0
        self._is_watching = self._is_past_backward = False
        self._unfinished: Usage | None = None
        self._emitted: set[str] = set()
        self._undo, self._update_watch = ExitStack(), ExitStack()

        self._patch(*lightning.run_method(trainer), with_stack_reserve)
        self._patch(*lightning.update_method(trainer), self._update)
        if type(strategy.checkpoint_io).__name__ == "TorchCheckpointIO":
            self._patch(strategy.checkpoint_io, "save_checkpoint", self._save)
            if offloader is not None:
                self._patch(strategy.checkpoint_io, "load_checkpoint", self._load)
        if self._offloader is not None:
            for owner, name, key, description in lightning.watched_methods(trainer):
                self._patch(owner, name, partial(self._call, _Place(key, description)))
            if self._can_fail and not lightning.has_transfer_hooks(trainer):
                self._patch(strategy, "batch_to_device", self._transfer)

    def close(self) -> None:
        """Leave the Trainer, the model and the callbacks as they were."""
        self._undo.close()

    def note_recovery(self) -> None:
        """Something has run out of memory: watch more, and name an earlier run that is kept."""
        self._has_failed = self._can_fail = True
        frames = traceback.walk_tb(getattr(sys, "last_traceback", None))
        if any(frame.f_code.co_name == "_call_and_handle_interrupt" for frame, _ in frames):
            text = (
                "an earlier run is still in memory, since the last error holds it. To free it, "
                "set sys.last_traceback, sys.last_value and sys.last_exc to None."
            )
            self._emit_once("notice", "last error", text)

    def add_to(self, context: FailureContext, error: BaseException) -> FailureContext:
        """Add what is known here about the error that ends the run."""
        # The user's `optimizer_step` can fail after the optimizer has stepped.
        if self._is_past_backward and "before_update" not in places_of(error):
            context = replace(context, in_update=True)
        if (usage := self._unfinished) is None or context.phase is not None:
            return context
        problems = [f"Tensors could not be offloaded: {usage.problem}."] if usage.problem else []
        return replace(
            context,
            attempts=("Tried: offloading.", *problems),
            failed_operator=usage.failed_operator,
            offloaded_bytes=usage.overflow_bytes,
        )

    def _patch(self, owner: object, name: str, function: Callable[..., Any]) -> None:
        self._undo.callback(Patch(owner, name, function).remove)

    def _should_watch(self, place: _Place) -> bool:
        # Lightning's batch size finder takes the callbacks away while it provokes failures.
        if self._is_watching or self._offloader is None or not vars(self._trainer)["callbacks"]:
            return False
        before, self._limits = self._limits, own_limits(self._trainer.strategy.root_device)
        is_tight = self._has_failed or self._free < place.wanted_bytes
        self._free = self._read_free(fresh=is_tight or self._limits != before)
        return place.should_watch(self._free, self._has_failed)

    def _call(self, place: _Place, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (self._can_fail or _data_limits()[0] >= 0) and self._should_watch(place):
            with self._watch(place):
                return call(*args, **kwargs)
        return call(*args, **kwargs)

    def _update(self, step: Any, batch_idx: int, closure: Callable[[], Any]) -> None:
        """Watch ``optimizer_step``, less its closure, which runs the forward and backward."""
        try:
            step(batch_idx, partial(self._run_closure, closure))
        except BaseException:
            self._update_watch.__exit__(*sys.exc_info())
            raise
        if self._is_watching:
            self._update_watch.close()
        self._is_past_backward = False

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        if self._is_watching:  # LBFGS calls it again.
            self._update_watch.close()
        loss = closure()
        self._is_past_backward = True
        if self._can_fail or _data_limits()[0] >= 0:
            groups = self._trainer.optimizers[0].param_groups
            count = sum([each.grad is not None for group in groups for each in group["params"]])
            if count > self._gradient_count:  # Layers that were unfrozen get their state now.
                self._update_place, self._gradient_count = replace(_UPDATE), count
            if self._should_watch(self._update_place):
                self._update_watch.enter_context(self._watch(self._update_place))
        return loss

    def _transfer(self, transfer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Lightning's own transfer has no effects, so it needs watching only once it has failed."""
        try:
            return transfer(*args, **kwargs)
        except Exception as error:
            place = _Place("transfer_batch_to_device", "the batch's transfer")
            if not (_is_out_of_memory(error) and self._should_watch(place)):
                raise
        with self._watch(place):
            return transfer(*args, **kwargs)

    def _save(self, save: Any, checkpoint: dict[str, Any], path: Any, **options: Any) -> Any:
        try:
            return save(checkpoint, path, **options)
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
        stream_checkpoint(checkpoint, str(path))
        return self._emit_recovery("saving a checkpoint", "Wrote it straight to its file")

    def _load(self, load: Any, path: Any, /, **options: Any) -> Any:
        try:
            return load(path, **options)
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
        file = SpillFile(self._options.offload_dir, self._options.host_limit_bytes)

        def spill(storage: UntypedStorage, location: str) -> Any:
            return file.allocate(storage.nbytes()).copy_(storage) if storage.nbytes() else storage

        checkpoint = load(path, **{**options, "map_location": spill})
        self._report_overflow(_Place("checkpoint", "loading the checkpoint"), file.used_bytes, 0.0)
        return checkpoint

    @contextmanager
    def _watch(self, place: _Place) -> Iterator[None]:
        assert self._offloader is not None
        start, self._is_watching = time.perf_counter(), True
        try:
            with lightning.tolerating_other_modes(self._offloader.watch()) as usage:
                self._unfinished = usage
                yield
        finally:
            self._is_watching = False
        self._unfinished, seconds = None, time.perf_counter() - start
        if usage.offloaded_bytes:
            self._report_overflow(place, usage.overflow_bytes, seconds)
        elif usage.failures:
            self._emit_recovery(place.description, "Freed what was garbage, and went on")
        place.record(usage, self._free, seconds)

    def _report_overflow(self, place: _Place, size_bytes: int, seconds: float) -> None:
        trainer, size, usual_s = self._trainer, format_bytes(size_bytes), place.usual_s
        self._tally.add_overflow(place.key, size_bytes, max(0.0, seconds - (usual_s or seconds)))
        # An idle call of a hook is nothing to compare with.
        ratio = seconds / usual_s if usual_s and place.is_steady else None
        slowdown = f", and it took {ratio:.1f} times as long" if ratio else ""
        optimizer = "".join(type(each).__name__ for each in trainer.optimizers[:1])
        cure = for_overflow(place.key, optimizer, can_shard=trainer.num_devices > 1)
        text = (
            "tensors now move to slower memory when they do not fit. "
            f"For {place.description} that was {size}{slowdown}. {cure}"
        )
        self._emit_once("offload_enabled", "offload", text)
        self._emit_recovery(place.description, f"Went on with {size} in slower memory")

    def _emit_recovery(self, description: str, remedy: str) -> None:
        text = f"out of memory in {description}. {remedy}. The result is unchanged."
        self._emit_once("oom_recovered", description, text)

    def _emit_once(self, kind: EventKind, topic: str, text: str) -> None:
        if topic not in self._emitted:
            self._emitted.add(topic)
            self._emit(kind, text)


def long_lived_tensors(trainer: Trainer) -> Iterator[Tensor]:
    """What the run's ``Offloader`` may move: buffers, weights, gradients and optimizer state."""
    module = trainer.lightning_module
    yield from (*module.buffers(), *module.parameters())
    yield from (each.grad for each in module.parameters() if each.grad is not None)
    yield from tensors_in([getattr(optimizer, "state", None) for optimizer in trainer.optimizers])


def _is_out_of_memory(error: BaseException | None) -> bool:
    """When ``torch.save`` runs out, closing its archive fails too, and that error comes last."""
    while error is not None and classify(error) is None:
        error = error.__context__
    return error is not None
