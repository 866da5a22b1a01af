"""The step axis that ``self.log`` uses, and the count of optimizer steps."""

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
