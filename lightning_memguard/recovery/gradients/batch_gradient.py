"""Builds one batch's gradient, however many attempts that takes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_memguard.recovery.gradients.ledgers import Counts, Ledger, dropping_first, rescale
from lightning_memguard.recovery.step import Step


class BatchGradient:
    """The first attempt adds to ``.grad`` as the loop would. Any other works *apart*.

    Working apart, the gradients of earlier batches are set aside, without a copy. So an attempt
    that fails or is refused is simply discarded, and one that is good can be rescaled before
    ``commit`` adds it to them.

    Attributes:
        ledger: Follows the first attempt's backward pass, once that has begun.
        has_begun: Whether a backward pass has begun and not ended.
        received: The additions of a failed first attempt that could not be taken back. Later
            attempts leave those out.
    """

    ledger: Ledger | None = None
    has_begun = False
    received: Counts = Counter()  # noqa: RUF012 (it is replaced, and never edited)
    _reached: frozenset[int] = frozenset()
    _targets: Sequence[Tensor] = ()
    _earlier: Sequence[Tensor | None] = ()
    _new: Sequence[Tensor | None] = ()

    def __init__(self, step: Step) -> None:
        self._step = step

    def backward_in_place(self, loss: Tensor) -> None:
        """The loop's own backward pass, ready for ``discard``."""
        step, self.has_begun = self._step, True
        self.ledger = step.sync.ledger(step.parameters(), are_cleared=step.clears_all_gradients)
        step.backward(loss)

    @contextmanager
    def apart(self, targets: Sequence[Tensor]) -> Iterator[None]:
        """Make a gradient for ``commit``, on the parameters or on aliases of them."""
        self._targets = targets
        self._set_aside()
        try:
            yield
            self._new = [target.grad for target in targets]
        finally:
            self.restart()
            self._put_back()
            self._targets = ()

    def _set_aside(self) -> None:
        self._earlier = [target.grad for target in self._targets]
        for target in self._targets:
            target.grad = None

    def _put_back(self) -> None:
        earlier, self._earlier = self._earlier, ()
        for target, gradient in zip(self._targets, earlier, strict=False):
            target.grad = gradient

    def backward(self, loss: Tensor, weight: float) -> None:
        """Add to the gradient that is being made apart."""
        step, self.has_begun = self._step, True
        if not step.keeps_gradients() and step.backward_hook is None:
            # As in the loop, the last step's gradients are freed once a forward pass has run.
            self._put_back()
            step.zero_grad()
            self._set_aside()
        with dropping_first(self._targets, self.received), self._step.sync.no_collectives():
            self._step.backward(loss if weight == 1 else loss * weight)
        self.has_begun = False

    def rescale(self, factor: float) -> None:
        """Multiply the gradient that is being made apart."""
        rescale(self._targets, factor)

    def restart(self) -> None:
        """Drop the gradient that is being made apart."""
        self._reached |= {i for i, target in enumerate(self._targets) if target.grad is not None}
        for target in self._targets:
            target.grad = None

    def is_finite(self) -> bool:
        """Whether the gradient that was made apart has not overflowed."""
        return all(new.sum().isfinite() for new in self._new if new is not None)

    def discard(self) -> None:
        """Undo the latest attempt, as far as that needs no copy."""
        ledger, self.ledger, self.has_begun, self._new = self.ledger, None, False, ()
        if ledger is not None:
            self._reached |= ledger.visited().keys()
            # Gradients that DDP has begun to reduce must stay.
            is_reducing = self._step.sync.is_reducing()
            self.received = ledger.received() if is_reducing else ledger.take_back()

    def commit(self) -> None:
        """Add the gradient that was made apart to the parameters' own."""
        news, self._new = self._new, ()
        if not news:
            return
        with torch.no_grad():
            for parameter, new in zip(self._step.parameters(), news, strict=False):
                if new is None:
                    continue
                if parameter.grad is None:
                    parameter.grad = new
                elif parameter.grad.is_sparse and not new.is_sparse:
                    parameter.grad = new.add_(parameter.grad)
                else:
                    parameter.grad.add_(new)

    def fill_with_zeros(self) -> None:
        """For a skipped batch: DDP expects a gradient wherever a failed attempt has left one."""
        for index, parameter in enumerate(self._step.parameters()):
            if index in self._reached and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
