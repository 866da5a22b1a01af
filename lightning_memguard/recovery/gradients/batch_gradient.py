"""Builds one batch's gradient, however many attempts that takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_memguard.offloading.store import Store, Stored
from lightning_memguard.recovery.gradients.ledgers import Counts, Ledger, dropping_first, rescale
from lightning_memguard.recovery.step import Step


class BatchGradient:
    """The first attempt adds to ``.grad`` as the loop would. Any other works *apart*.

    Working apart, the gradients of earlier batches are set aside, without a copy. So an attempt
    that fails or is rejected is simply discarded, and one that is good can be rescaled before
    ``commit`` adds it to them.

    Attributes:
        ledger: Follows the first attempt's backward pass, once that has begun.
        has_begun: Whether a backward pass has begun and not ended.
        received: The additions of a failed first attempt that could not be taken back. Later
            attempts leave those out.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self.ledger: Ledger | None = None
        self.received, self.has_begun = Counts(), False
        self._reached: set[int] = set()
        self._targets: Sequence[Tensor] = ()
        self._earlier: list[Tensor | Stored | None] = []
        self._new: list[Tensor | Stored | None] = []
        self._store: Store | None = None

    def backward_in_place(self, loss: Tensor) -> None:
        """The loop's own backward pass, ready for ``take_back``."""
        self.has_begun = True
        step = self._step
        self.ledger = step.sync.ledger(step.parameters(), are_cleared=step.clears_all_gradients)
        self._step.backward(loss)

    def take_back(self) -> None:
        """Undo a failed ``backward_in_place``, as far as that needs no copy."""
        ledger, self.ledger, self.has_begun = self.ledger, None, False
        if ledger is not None:
            self._reached |= ledger.visited().keys()
            # Gradients that DDP has begun to reduce must stay.
            is_reducing = self._step.sync.is_reducing()
            self.received = ledger.received() if is_reducing else ledger.take_back()

    def set_aside(self, targets: Sequence[Tensor], store: Store | None) -> None:
        """Start to work apart.

        Args:
            targets: The parameters, or the aliases that stand in for them.
            store: Where the earlier gradients wait, if they are to leave the device.
        """
        self._targets, self._store = targets, store
        self._earlier = [target.grad for target in targets]
        for index, target in enumerate(targets):
            target.grad = None
            self._earlier[index] = self._park(self._earlier[index])

    def backward(self, loss: Tensor, weight: float) -> None:
        """Add to the gradient that is being made apart."""
        self.has_begun = True
        with dropping_first(self._targets, self.received), self._step.sync.no_collectives():
            self._step.backward(loss if weight == 1 else loss * weight)
        self.has_begun = False

    def rescale(self, factor: float) -> None:
        """Multiply the gradient that is being made apart."""
        rescale(self._targets, factor)

    def restart(self) -> None:
        """Discard the gradient that is being made apart."""
        for index, target in enumerate(self._targets):
            if target.grad is not None:
                self._reached.add(index)
                target.grad = None

    def is_finite(self) -> bool:
        """Whether the gradient that is being made apart has not overflowed."""
        sums = [target.grad.sum().cpu() for target in self._targets if target.grad is not None]
        return all(total.isfinite() for total in sums)

    def put_back(self, *, keep_new: bool) -> None:
        """Give the parameters their earlier gradients again, and keep or discard the new one."""
        self._new = []
        if not self._targets:
            return
        for target in self._targets if keep_new else ():
            self._new.append(self._park(target.grad))
            target.grad = None
        self.restart()
        for target, earlier in zip(self._targets, self._earlier, strict=True):
            target.grad = _on_device(earlier)
        self._targets, self._earlier = (), []

    def commit(self) -> None:
        """Add the gradient that was made apart to the parameters' own."""
        with torch.no_grad():
            for index, parameter in enumerate(self._step.parameters() if self._new else ()):
                new, self._new[index] = _on_device(self._new[index]), None
                if new is None:
                    continue
                if parameter.grad is None:
                    parameter.grad = new
                elif parameter.grad.is_sparse and not new.is_sparse:
                    parameter.grad = new.add_(parameter.grad)
                else:
                    parameter.grad.add_(new)
        self.close()

    def fill_with_zeros(self) -> None:
        """For a skipped batch: DDP expects a gradient wherever a failed attempt has left one."""
        for index, parameter in enumerate(self._step.parameters()):
            if index in self._reached and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def close(self) -> None:
        """Let go of what is left of the attempts."""
        store, self._store, self._new = self._store, None, []
        if store is not None:
            store.close()

    def _park(self, gradient: Tensor | Stored | None) -> Tensor | Stored | None:
        if self._store is None or not isinstance(gradient, Tensor) or gradient.is_sparse:
            return gradient
        # A view into DDP's bucket would free nothing, and must stay the same tensor.
        is_view = gradient.untyped_storage().nbytes() > gradient.nbytes
        return gradient if is_view else self._store.put(gradient)


def _on_device(gradient: Tensor | Stored | None) -> Tensor | None:
    return gradient if gradient is None or isinstance(gradient, Tensor) else gradient.load()
