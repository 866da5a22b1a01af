"""The callback that carries a run through out-of-memory errors."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_memguard._compat.loops import check_lightning
from lightning_memguard._compat.tensors import version_of
from lightning_memguard.callbacks.base import GuardCallback, guards_of
from lightning_memguard.callbacks.host_guard import HostGuard
from lightning_memguard.events import Event
from lightning_memguard.offloading.offloader import Offloader
from lightning_memguard.options import check_choice, check_count
from lightning_memguard.recovery.options import Options
from lightning_memguard.recovery.state import RecoveryState
from lightning_memguard.recovery.step import Stage
from lightning_memguard.reporting.tally import RecoveryTally
from lightning_memguard.trainer.checkpoint import track_fit
from lightning_memguard.trainer.fatal import give_up, oom_error_in
from lightning_memguard.trainer.oom_report.measuring import FailureContext
from lightning_memguard.trainer.other_ranks import spare_other_ranks
from lightning_memguard.trainer.outside_step import OutsideStep, long_lived_tensors
from lightning_memguard.trainer.patches import TrainerPatches
from lightning_memguard.units import MIB

_OF_ONE_RUN = ("_patches", "_outside_step", "_offloader")


class OOMRecovery(GuardCallback):
    """Carries a run through out-of-memory errors, to the results that enough memory would give.

    A batch runs as micro-batches if its step is known to be splittable. Otherwise it runs whole,
    with activation checkpointing or with tensors in slower memory, which also serves the optimizer,
    hooks and checkpoints. What changes the result comes last, with an event. If nothing fits, a
    checkpoint is saved, and the error is raised with an OOM report.

    Args:
        amp: Whether mixed precision may be switched on when nothing exact is left.
        recompute: Whether activation checkpointing may be used.
        offload: Whether tensors that do not fit may go to host memory or a file. ``"always"``
            watches the operators of every step and hook, so that none has to fail first.
        offload_dir: Where tensors go when host memory is what has run out. The default is the
            system's temporary folder.
        strict: Take no step that differs from a run with enough memory by more than rounding: no
            new random draws, no unverified or inexact split, no mixed precision and no skip. Stop
            with a checkpoint instead.
        allow_inexact_split: When no whole batch can run, allow micro-batches even though their
            loss, logged values or outputs are seen to differ, or the step writes files.
        max_skipped_batches: How many batches of training or prediction that nothing can fit may
            be left out.
        min_micro_batch: The fewest rows that a micro-batch may have.
        split_batch: For batches whose rows cannot be found, such as time-first ones: a function
            from ``(batch, count)`` to a list of at most ``count`` batches, in order.
        loss_weight: What the loss averages over, if that cannot be found out: ``"mean"`` over
            rows, ``"sum"``, or a function from a batch to its count, such as its tokens.

    Raises:
        ValueError: If an option has no valid value, or ``strict`` meets ``allow_inexact_split``.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[OOMRecovery(strict=True)])  # doctest: +SKIP
    """

    def __init__(
        self,
        *,
        amp: bool = True,
        recompute: bool = True,
        offload: bool | Literal["always"] = True,
        offload_dir: str | os.PathLike[str] | None = None,
        strict: bool = False,
        allow_inexact_split: bool = False,
        max_skipped_batches: int = 0,
        min_micro_batch: int = 1,
        split_batch: Callable[[Any, int], Sequence[Any]] | None = None,
        loss_weight: Literal["mean", "sum"] | Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__()
        check_choice("amp", amp, True, False)
        check_choice("recompute", recompute, True, False)
        check_choice("offload", offload, True, False, "always")
        check_choice("strict", strict, True, False)
        check_choice("allow_inexact_split", allow_inexact_split, True, False)
        if strict and allow_inexact_split:
            raise ValueError("strict=True forbids what allow_inexact_split=True allows; pass one")
        check_count("max_skipped_batches", max_skipped_batches, least=0)
        check_count("min_micro_batch", min_micro_batch)
        if offload_dir is not None and not isinstance(offload_dir, str | os.PathLike):
            raise ValueError(f"offload_dir must be None or a folder's path; got {offload_dir!r}")
        if split_batch is not None and not callable(split_batch):
            raise ValueError(
                f"split_batch must be None or a function of (batch, count); got {split_batch!r}"
            )
        if not callable(loss_weight) and loss_weight not in (None, "mean", "sum"):
            raise ValueError(
                "loss_weight must be None, 'mean', 'sum' or a function of a batch; "
                f"got {loss_weight!r}"
            )
        self._options = Options(
            amp=amp,
            recompute=recompute,
            offload=offload,
            offload_dir=offload_dir,
            strict=strict,
            allow_inexact_split=allow_inexact_split,
            max_skipped_batches=max_skipped_batches,
            min_micro_batch=min_micro_batch,
            split_batch=split_batch,
            loss_weight=loss_weight,
        )
        self._state = RecoveryState()
        self._tally: RecoveryTally = RecoveryTally()
        self._patches: TrainerPatches | None = None
        self._offloader: Offloader | None = None
        self._outside_step: OutsideStep | None = None
        # What was found out holds for one model only.
        self._module: Callable[[], LightningModule | None] | None = None
        self._half_updated: list[int | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        module = None if self._module is None else _no_module
        return {**super().__getstate__(), **dict.fromkeys(_OF_ONE_RUN), "_module": module}

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._state.to_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The Tuner puts its own checkpoint back in mid-run.
        if self._patches is None:
            self._state = RecoveryState.from_dict(state_dict)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        check_lightning(trainer)
        spare_other_ranks()
        self._close()
        if self._module is not None and self._module() is not pl_module:
            self._state, self._half_updated = RecoveryState(), None
        self._module = weakref.ref(pl_module)
        emit = partial(self._emit, trainer)
        track_fit(trainer, emit)
        limits = (g._limit_bytes for g in guards_of(trainer) if isinstance(g, HostGuard))
        self._options = options = replace(self._options, host_limit_bytes=next(limits, None))
        if options.offload:
            self._offloader = Offloader(
                directory=options.offload_dir,
                host_limit_bytes=options.host_limit_bytes,
                long_lived=partial(long_lived_tensors, trainer),
            )
        self._outside_step = OutsideStep(trainer, options, self._offloader, emit, self._tally)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._half_updated is not None and self._half_updated == _versions(pl_module):
            raise RuntimeError(
                "These weights were left half updated when the optimizer ran out of memory. "
                "Resume with ckpt_path, or load a state_dict first."
            )
        self._half_updated = None
        self._begin(trainer, "train")

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, "train")

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, "validate")

    @override
    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, "test")

    @override
    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, "predict")

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        try:
            if oom_error_in(exception) is not None:
                self._give_up(trainer, pl_module, exception)
        finally:
            self._close()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    @override
    def _gauges(self) -> Mapping[str, float]:
        state = self._state
        gauges: dict[str, float] = {
            "recoveries_count": state.recoveries,
            "skipped_batches_count": state.skipped_batches,
            "amp_flag": int(state.amp is not None),
            "recompute_flag": int(state.recompute),
        }
        if (patches := self._patches) is not None:
            in_step = patches.latest.offloaded_bytes if patches.latest else 0
            lasting = self._offloader.overflow_bytes if self._offloader else 0
            gauges["offloaded_mib"] = max(in_step, lasting) / MIB
            if (rows := patches.micro_batch_rows()) is not None:
                gauges["micro_batch_rows"] = rows
        return gauges

    @override
    def _on_event(self, trainer: Trainer, event: Event) -> None:
        if event.kind == "oom_recovered" and self._outside_step is not None:
            self._outside_step.note_recovery()

    def _begin(self, trainer: Trainer, stage: Stage) -> None:
        if self._patches is None:
            emit = partial(self._emit, trainer)
            self._patches = TrainerPatches(
                trainer, self._options, self._state, emit, self._offloader, self._tally
            )
        self._patches.begin(stage)

    def _give_up(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        events = (event for guard in guards_of(trainer) for event in guard.events)
        leak = next((event.message for event in events if event.kind == "leak"), None)
        context = FailureContext(leak=leak)
        if self._patches is not None:
            context = self._patches.failure_context(error, leak)
        if self._outside_step is not None:
            context = self._outside_step.add_to(context, error)
        if context.in_update:
            self._half_updated = _versions(module)
        report = give_up(trainer, error, context)
        self._emit(
            trainer, "oom_fatal", report.text, shown=report.shown, breakdown=report.breakdown
        )

    def _close(self) -> None:
        parts = [getattr(self, name) for name in _OF_ONE_RUN]
        vars(self).update(dict.fromkeys(_OF_ONE_RUN))
        for part in filter(None, parts):
            part.close()


def _no_module() -> None:
    """Stands for a model that did not come along when the callback was pickled."""


def _versions(module: LightningModule) -> list[int | None]:
    return [version_of(parameter) for parameter in module.parameters()]
