"""What the two kinds of attempt are given, and what they give back."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor

from lightning_memguard.offloading.store import Store
from lightning_memguard.recovery.batches.splitting import Splitter
from lightning_memguard.recovery.gradients.batch_gradient import BatchGradient
from lightning_memguard.recovery.options import Options
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.result import Caveat, Split
from lightning_memguard.recovery.rollback.transaction import Transaction
from lightning_memguard.recovery.step import Step


class Attempt(NamedTuple):
    """One try at one batch.

    Attributes:
        step: The step.
        options: What recovery may do.
        plan: How the batch is to run.
        transaction: The batch's record.
        gradient: The batch's gradient.
        splitter: Cuts the batch.
        around_forward: What the plan's fallbacks put around each forward pass.
    """

    step: Step
    options: Options
    plan: Plan
    transaction: Transaction
    gradient: BatchGradient
    splitter: Splitter
    around_forward: Callable[[], AbstractContextManager[object]]

    def run_hooks(self, loss: Tensor | None) -> Tensor | None:
        """What the loop does between forward and backward, once a batch. Gives the scaled loss."""
        if self.transaction.has_run_hooks:
            return None if loss is None else self.step.prepare_loss(loss, hooks=False)
        with self.transaction.running_hooks():
            self.step.zero_grad()
            return None if loss is None else self.step.prepare_loss(loss, hooks=True)

    def gradient_store(self) -> Store | None:
        """Where earlier batches' gradients wait during this attempt, if they leave the device."""
        if not self.plan.parks_gradients:
            return None
        return Store(self.options.offload_dir, host_limit_bytes=self.options.host_limit_bytes)


class Completed(NamedTuple):
    """An attempt that has run to its end. Its gradient has yet to be committed.

    Attributes:
        output: What the step returned.
        loss: The loss, if a backward pass has run.
        split: The micro-batches, if there were any.
        caveats: How the result differs from the whole batch's.
        has_overflowed: Whether a scaled gradient is not finite.
    """

    output: Any
    loss: Tensor | None
    split: Split | None = None
    caveats: tuple[Caveat, ...] = ()
    has_overflowed: bool = False
