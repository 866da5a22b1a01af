"""All that recovery sees of a training loop. ``trainer/steps.py`` implements it for Lightning."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memguard.recovery.gradients.sync import GradientSync
from lightning_memguard.snapshot.objects import Snapshot

Stage = Literal["train", "validate", "test", "predict"]


class LoggedValue(Protocol):
    """One value that a step has logged, or with ``metric`` a torchmetrics object."""

    value: Any
    batch_size: int
    metric: Any

    @property
    def is_synced(self) -> bool:
        """Whether the other ranks wait for it."""

    def replaced(self, value: Any, batch_size: int) -> "LoggedValue":
        """The same call with another value."""

    def leave_out(self) -> None:
        """Log nothing under its key for this step."""


# Calls by their key, numbered in case a step logs a key more than once.
LoggedValues = dict[tuple[str, int], LoggedValue]


class Logs(Protocol):
    """What a step logs during one batch, kept so that it can be undone or merged."""

    def passing(self) -> AbstractContextManager[object]:
        """Let the calls through to the loop, ready for ``roll_back``."""

    def holding(self) -> AbstractContextManager[LoggedValues]:
        """Collect the calls, and keep them from the loop."""

    def muted(self) -> AbstractContextManager[object]:
        """Drop the calls."""

    def send(self, calls: LoggedValues) -> None:
        """Give held calls to the loop, ready for ``roll_back``."""

    def roll_back(self) -> None:
        """Leave the loop as if nothing had been logged."""

    def close(self) -> None:
        """End the batch. What has not been rolled back stands."""


class Step(Protocol):
    """One stage's step: the user's code, and the loop's work around it.

    Attributes:
        stage: Which loop it belongs to.
        module: The model, with all that the step may change on it.
        device: Where it runs.
        logs: What it logs.
        sync: How its gradients reach the other ranks.
        runs_backward: Whether recovery runs the backward pass. Not so in evaluation, nor where
            ``forward`` does everything itself, as under manual optimization.
        can_split: Whether the step can be run on a part of its batch.
        draws_batches: Whether it is given an iterator, and draws its batches itself.
        unrepeatable: Why the step can never be run twice, as under FSDP.
        backward_hook: The name of a hook of the user's between the forward and the backward pass.
        clears_all_gradients: Whether this batch's backward pass surely starts from none.
        is_mixed_precision: Whether the loop runs ``forward`` under autocast.
        is_fitting: Whether training steps may follow.
    """

    stage: Stage
    module: nn.Module
    device: torch.device
    logs: Logs
    sync: GradientSync
    runs_backward: bool
    can_split: bool = True
    draws_batches: bool = False
    unrepeatable: str | None = None
    backward_hook: str | None = None
    clears_all_gradients: bool = False
    is_mixed_precision: bool = False
    is_fitting: bool = True

    def forward(self, batch: Any) -> Any:
        """Run the user's step."""

    def loss(self, output: Any) -> Tensor | None:
        """What to run backward on, already divided for gradient accumulation."""

    def zero_grad(self) -> None:
        """Clear the gradients, if they are still due to be cleared for this batch."""

    def prepare_loss(self, loss: Tensor, *, hooks: bool) -> Tensor:
        """Scale the loss as the loop would, with or without its hooks before backward."""
        return loss

    def backward(self, loss: Tensor) -> None:
        """The backward pass alone."""

    def after_backward(self, loss: Tensor) -> None:
        """Run the loop's hooks on the finished gradients."""
        return None

    def keeps_gradients(self) -> bool:
        """Whether the gradients that are there now may be added to, rather than cleared."""

    def parameters(self) -> Sequence[Tensor]:
        """The tensors that get gradients."""

    def note_trained(self, tensors: Sequence[Tensor]) -> None:
        """From the next batch on, count these among ``parameters``, whoever owns them."""
        return None

    def optimizers(self) -> Sequence[Optimizer]:
        """The loop's own. Any other is state of the step's."""
        return ()

    def add_trainer(self, snapshot: Snapshot, names: Sequence[str]) -> None:
        """Add what code that uses these names can reach through the Trainer."""
        return None

    def why_not_again(self) -> str | None:
        """After a failure: what the step has done this time that cannot be taken back."""
        return None

    def precision(self) -> AbstractContextManager[object]:
        """The autocast that the loop puts around ``forward``."""
        return nullcontext()

    def full_precision(self) -> AbstractContextManager[object]:
        """Run ``forward`` without the loop's autocast."""
        return nullcontext()

    def on_draw(self, notify: Callable[[Any], None]) -> AbstractContextManager[object]:
        """If the step draws its batches, call a function with each."""
        return nullcontext()

    def loader_batch_size(self) -> int | None:
        """How many rows the loader puts in this batch, if that is known."""
        return None

    def is_default_collated(self) -> bool:
        """Whether torch's ``default_collate`` made the batch."""
        return False
