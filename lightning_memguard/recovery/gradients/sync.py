"""How a step's gradients reach the other ranks."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from lightning_memguard.recovery.gradients.ledgers import Ledger, VersionLedger


class GradientSync:
    """A batch's first whole attempt runs *with* the other ranks, and any other runs *alone*.

    This class serves a single process. ``trainer/ddp.py`` overrides it for DDP.

    Attributes:
        why_run_once: Why the first attempt at this batch must be whole, and cannot be repeated.
    """

    why_run_once: str | None = None

    def begin_batch(self) -> None:
        """Do what the ranks do together before a step, so that a rollback does not undo it."""

    def is_reducing(self) -> bool:
        """Whether this batch's gradients go to the other ranks."""
        return False

    def look_for_collectives(self) -> None:
        """Have the next forward pass note them again, since it may take another branch."""

    def run_forward(self, forward: Callable[[Any], Any], argument: Any) -> Any:
        """Run a step's forward pass, and note its collectives."""
        return forward(argument)

    def ledger(self, parameters: Sequence[Tensor], *, are_cleared: bool) -> Ledger:
        """Start counting what a backward pass with the other ranks adds to each gradient."""
        return VersionLedger(parameters, are_cleared=are_cleared)

    def interrupt(
        self, error: BaseException, output: Any, parameters: Sequence[Tensor], ledger: Ledger | None
    ) -> str | None:
        """Note how far a failed attempt came, while its graph is alive.

        Returns:
            Why this rank cannot finish the batch alone, if it cannot.
        """
        return None

    def is_refusal(self, error: BaseException) -> bool:
        """Whether an error is its own refusal to let this rank do something alone."""
        return False

    def alone(self, parameters: Sequence[Tensor]) -> AbstractContextManager[Sequence[Tensor]]:
        """Run passes that the other ranks do not notice. Gives the tensors that get gradients."""
        return nullcontext(parameters)

    def no_collectives(self) -> AbstractContextManager[object]:
        """Make a collective raise, where the other ranks would not join it."""
        return nullcontext()

    def before_logs(self) -> None:
        """Alone: join the collectives that the other ranks run before those of their logs."""

    def reduce(self, parameters: Sequence[Tensor]) -> None:
        """Hand the gradients that were made alone to the other ranks."""

    def why_not_skip(self) -> str | None:
        """Why the other ranks could not go on if this rank left its batch out."""
        return None

    def skip(self) -> None:
        """Join the collectives that the other ranks' steps run before their backward pass."""
