"""Lightning's own counts of steps and batches. Reading them takes no hook, from any thread."""

from typing import Any, NamedTuple

from lightning.pytorch import Trainer


def logged_step(trainer: Trainer) -> int:
    """The step at which Lightning logs the current training batch."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the current training batch only adds gradients, so that Lightning logs nothing."""
    return trainer.fit_loop.epoch_loop._should_accumulate()


def optimizer_steps(trainer: Trainer) -> int:
    """``trainer.global_step``, without the six calls that it takes."""
    loop = trainer.fit_loop.epoch_loop
    return (
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed
        + loop.manual_optimization.optim_step_progress.total.completed
    )


class Batches(NamedTuple):
    """A loop's totals, which a resume or a tuner can wind back, and its epoch's count so far."""

    begun: int = 0
    ended: int = 0
    in_epoch: int = 0


def batch_counts(trainer: Trainer) -> dict[str, Batches]:
    """By the value of ``trainer.state.stage``. They move also when no callback is called."""
    fit = trainer.fit_loop.epoch_loop
    validation = fit.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
    loops = {
        "train": fit,
        "sanity_check": validation,
        "validate": validation,
        "test": trainer.test_loop,
        "predict": trainer.predict_loop,
    }
    return {stage: _batches_of(loop) for stage, loop in loops.items()}


def _batches_of(loop: Any) -> Batches:
    progress = loop.batch_progress
    return Batches(progress.total.ready, progress.total.processed, progress.current.ready)
