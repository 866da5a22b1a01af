"""The step axis that ``self.log`` uses."""

from lightning.pytorch import Trainer


def logged_step(trainer: Trainer) -> int:
    """The step at which Lightning logs the current training batch."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the current training batch only adds gradients, so that Lightning logs nothing."""
    return trainer.fit_loop.epoch_loop._should_accumulate()
