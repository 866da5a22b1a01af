"""Carries what runs outside a step through out-of-memory errors: the update, hooks, checkpoints."""

import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, UntypedStorage

from lightning_memguard._compat.dispatch import tensors_in
from lightning_memguard._compat.failure_phase import places_of
from lightning_memguard._compat.outside_step import (
    Method,
    has_transfer_hooks,
    lightning_methods,
    tolerating_other_modes,
    update_method,
    user_hooks,
)
from lightning_memguard._compat.patch import Patch
from lightning_memguard.diagnosis.advice.tensors import for_overflow
from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.events import EventKind
from lightning_memguard.offloading.offloader import Offloader, Usage
from lightning_memguard.offloading.spill_file import SpillFile
from lightning_memguard.recovery.options import Options
from lightning_memguard.reporting.tally import RecoveryTally
from lightning_memguard.trainer.checkpoint import stream_checkpoint
from lightning_memguard.trainer.oom_report.context import FailureContext
from lightning_memguard.trainer.strategies import can_be_watched
from lightning_memguard.trainer.watch_policy import CallHistory, WatchPolicy
from lightning_memguard.units import format_bytes


class OutsideStep:
    """Patches one call of ``fit``, ``validate``, ``test`` or ``predict``. Make it in ``setup``.

    Args:
        offloader: The run's. Without it, only checkpoints are streamed when they must be.
        is_short: Whether a step has run out of memory.
    """

    def __init__(
        self,
        trainer: Trainer,
        options: Options,
        offloader: Offloader | None,
        emit: Callable[[EventKind, str], None],
        tally: RecoveryTally,
        is_short: Callable[[], object],
    ) -> None:
        self._trainer, self._options, self._offloader = trainer, options, offloader
        self._emit, self._tally = emit, tally
        self._policy = WatchPolicy(trainer.strategy.root_device, is_short)
        self._undo, self._update_watch = ExitStack(), ExitStack()
        self._emitted: set[str] = set()
        self._is_watching = self._is_past_backward = False
        self._update_history, self._gradient_count = CallHistory(is_steady=True), 0
        self._failed: Usage | None = None

        strategy = trainer.strategy
        if type(strategy.checkpoint_io).__name__ == "TorchCheckpointIO":
            self._patch(strategy.checkpoint_io, "save_checkpoint", self._save)
            if offloader is not None:
                self._patch(strategy.checkpoint_io, "load_checkpoint", self._load)
        self._patch(*update_method(trainer), self._update)
        is_known = can_be_watched(trainer) or options.offload == "always"
        self._watches = offloader is not None and is_known
        if not self._watches:
            return
        for method in (*lightning_methods(trainer), *user_hooks(trainer)):
            self._patch(method.owner, method.name, partial(self._call, method, CallHistory()))
        if strategy.root_device.type != "cpu" and not has_transfer_hooks(trainer):
            self._patch(strategy, "batch_to_device", self._transfer)

    def close(self) -> None:
        """Leave the Trainer, the model and the callbacks as they were."""
        self._undo.close()

    def add_to(self, context: FailureContext, error: BaseException) -> FailureContext:
        """Add what is known here about the error that ends the run."""
        # The user's `optimizer_step` can fail after the optimizer has stepped.
        if self._is_past_backward and "before_update" not in places_of(error):
            context = replace(context, in_update=True)
        if (usage := self._failed) is None or context.phase is not None:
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

    def _is_free_to_watch(self) -> bool:
        # Lightning's batch size finder takes the callbacks away while it provokes failures.
        return not self._is_watching and bool(vars(self._trainer)["callbacks"])

    def _call(
        self, method: Method, history: CallHistory, call: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        policy = self._policy
        if not (policy.can_fail() and self._is_free_to_watch() and policy.should_watch(history)):
            return call(*args, **kwargs)
        with self._watch(method.key, method.description, history):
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
        if self._watches and self._policy.can_fail() and self._should_watch_update():
            watch = self._watch("optimizer", "the optimizer's update", self._update_history)
            self._update_watch.enter_context(watch)
        return loss

    def _should_watch_update(self) -> bool:
        if not self._is_free_to_watch():
            return False
        groups = self._trainer.optimizers[0].param_groups
        count = sum([each.grad is not None for group in groups for each in group["params"]])
        if count > self._gradient_count:  # Layers that were unfrozen get their state now.
            self._update_history, self._gradient_count = CallHistory(is_steady=True), count
        return self._policy.should_watch(self._update_history)

    def _transfer(self, transfer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Lightning's own transfer has no effects, so it needs watching only once it has failed."""
        try:
            return transfer(*args, **kwargs)
        except Exception as error:
            if not (_is_out_of_memory(error) and self._is_free_to_watch()):
                raise
        with self._watch("transfer_batch_to_device", "the batch's transfer", CallHistory()):
            return transfer(*args, **kwargs)

    def _save(self, save: Any, checkpoint: dict[str, Any], path: Any, **options: Any) -> None:
        try:
            return save(checkpoint, path, **options)  # type: ignore[no-any-return]
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
        stream_checkpoint(checkpoint, str(path))
        self._emit_once(
            "oom_recovered",
            "save",
            "out of memory while Lightning built a checkpoint in memory. Wrote it straight to its "
            "file instead. The file is the same.",
        )

    def _load(self, load: Any, path: Any, /, **options: Any) -> Any:
        try:
            return load(path, **options)
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
        file, sizes = SpillFile(self._options.offload_dir, self._options.host_limit_bytes), []

        def spill(storage: UntypedStorage, location: str) -> UntypedStorage:
            sizes.append(storage.nbytes())
            return file.allocate(sizes[-1]).copy_(storage) if sizes[-1] else storage

        checkpoint = load(path, **{**options, "map_location": spill})
        total = sum(sizes)
        usage = Usage(failures=1, offloaded_bytes=total, overflow_bytes=total)
        self._report("checkpoint", "loading the checkpoint", usage, None, 0.0)
        return checkpoint

    @contextmanager
    def _watch(self, key: str, description: str, history: CallHistory) -> Iterator[None]:
        assert self._offloader is not None
        start, self._is_watching = time.perf_counter(), True
        try:
            with tolerating_other_modes(self._offloader.watch()) as usage:
                self._failed = usage
                yield
        finally:
            self._is_watching = False
        self._failed, seconds = None, time.perf_counter() - start
        if usage.failures or usage.offloaded_bytes:
            self._report(key, description, usage, history.seconds, seconds)
        self._policy.record(history, usage, seconds)

    def _report(
        self, key: str, description: str, usage: Usage, usual_s: float | None, seconds: float
    ) -> None:
        remedy = "Freed what was garbage, and went on"
        if usage.offloaded_bytes:
            size = format_bytes(usage.overflow_bytes)
            remedy = f"Went on with {size} in slower memory"
            lost_s = 0.0 if usual_s is None else max(0.0, seconds - usual_s)
            self._tally.add_overflow(key, usage.overflow_bytes, lost_s)
            optimizer = "".join(type(each).__name__ for each in self._trainer.optimizers[:1])
            cure = for_overflow(key, optimizer, can_shard=self._trainer.num_devices > 1)
            # An idle call of a hook is nothing to compare with.
            ratio = seconds / usual_s if usual_s and key == "optimizer" else None
            slowdown = f", and it took {ratio:.1f} times as long" if ratio else ""
            self._emit_once(
                "offload_enabled",
                "offload",
                f"tensors now move to slower memory when they do not fit. For {description} that "
                f"was {size}{slowdown}. {cure}",
            )
        text = f"out of memory in {description}. {remedy}. The result is unchanged."
        self._emit_once("oom_recovered", description, text)

    def name_earlier_run(self) -> None:
        """An interactive session keeps the last error, and through it that run's tensors."""
        frames = traceback.walk_tb(getattr(sys, "last_traceback", None))
        if any(frame.f_code.co_name == "_call_and_handle_interrupt" for frame, _ in frames):
            self._emit_once(
                "notice",
                "last error",
                "an earlier run is still in memory, since the last error holds it. To free it, "
                "set sys.last_traceback, sys.last_value and sys.last_exc to None.",
            )

    def _emit_once(self, kind: EventKind, topic: str, text: str) -> None:
        if topic not in self._emitted:
            self._emitted.add(topic)
            self._emit(kind, text)


def long_lived_tensors(trainer: Trainer) -> Iterator[Tensor]:
    """What the run's ``Offloader`` may move: buffers, weights, gradients and optimizer state."""
    module = trainer.lightning_module
    yield from module.buffers()
    yield from module.parameters()
    yield from (each.grad for each in module.parameters() if each.grad is not None)
    yield from tensors_in([getattr(optimizer, "state", None) for optimizer in trainer.optimizers])


def _is_out_of_memory(error: BaseException | None) -> bool:
    """When ``torch.save`` runs out, closing its archive fails too, and that error comes last."""
    while error is not None and classify(error) is None:
        error = error.__context__
    return error is not None
