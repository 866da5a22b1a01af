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
    """What one loop has done since a ``BatchCounter`` was made.

    The counts are negative once Lightning winds its own back, after the sanity check or a tuner.

    Attributes:
        begun: The batches that it has fetched and started.
        ended: Those whose step has returned.
        number: Which batch of its epoch it began last, from 1 on and over all its loaders.
    """

    begun: int = 0
    ended: int = 0
    number: int = 0


class BatchCounter:
    """Counts from now on. Restoring a checkpoint moves Lightning's counts, so make it after."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._before = {loop: _totals(loop) for loop in _loops(trainer)}

    def training(self) -> Batches:
        """The batches of the training loop."""
        return self._since(self._trainer.fit_loop.epoch_loop)

    def running(self) -> Batches:
        """The batches of the loop that is running."""
        loop = self._trainer._active_loop
        return self.training() if loop is self._trainer.fit_loop else self._since(loop)

    def _since(self, loop: Any) -> Batches:
        if loop not in self._before:
            return Batches()
        (begun, ended), (begun_before, ended_before) = _totals(loop), self._before[loop]
        return Batches(
            begun - begun_before, ended - ended_before, loop.batch_progress.current.ready
        )


def batch_totals(trainer: Trainer) -> tuple[tuple[int, int], ...]:
    """The batches that each loop has begun and ended. They move also when no callback is called."""
    return tuple(map(_totals, _loops(trainer)))


def _loops(trainer: Trainer) -> tuple[Any, ...]:
    fit = trainer.fit_loop.epoch_loop
    return fit, fit.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop


def _totals(loop: Any) -> tuple[int, int]:
    total = loop.batch_progress.total
    return total.ready, total.processed
