"""Builds one batch's gradient from any number of attempts, and fires its hooks once."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lightning_memguard._compat.loops import TrainingParts
from lightning_memguard._compat.tensors import has_gradient_hook
from lightning_memguard.recovery.gradients.collectives import no_collectives
from lightning_memguard.recovery.gradients.ledgers import Counts, HookLedger, VersionLedger


def _clears_as_usual(module: LightningModule, optimizer: Optimizer) -> bool:
    """Whether neither the module nor the optimizer has its own way to clear gradients."""
    own = type(module).optimizer_zero_grad.__module__.endswith("core.module")
    return own and type(optimizer).zero_grad is Optimizer.zero_grad


class Parameters:
    """The module's parameters and the optimizer's. Listing them at each step would be slow.

    Attributes:
        all: The list, as of the last ``refresh``.
        optimized: How many the optimizer had then.
        cleared: The ledger of a window's first batch, if ``zero_grad`` surely leaves no gradient.
        hooks: A ledger that counts every backward pass, where version counters cannot.
    """

    def __init__(self, module: LightningModule, needs_hooks: bool) -> None:
        self._module, self._needs_hooks = module, needs_hooks
        self.optimized = -1
        self.all: list[Tensor] = []
        self.cleared: VersionLedger | None = None
        self.hooks: HookLedger | None = None

    def refresh(self, optimizer: Optimizer) -> None:
        """List them anew."""
        optimized = [p for group in optimizer.param_groups for p in group["params"]]
        self.optimized = len(optimized)
        self.all = list(dict.fromkeys([*self._module.parameters(), *optimized]))
        is_sure = _clears_as_usual(self._module, optimizer) and not any(
            p.requires_grad for p in set(self.all) - set(optimized)
        )
        self.cleared = VersionLedger(self.all, empty=True) if is_sure else None
        self.close()
        self.hooks = HookLedger(self.all) if self._needs_hooks else None

    def close(self) -> None:
        """Remove the hooks."""
        if self.hooks is not None:
            self.hooks.close()


class Backward:
    """The backward passes of one batch. It serves batch after batch, until one needs a rescue.

    Attributes:
        hooks: What counts the whole batch's pass, where version counters cannot.
        parameters: Those that get the gradient.
        starts_window: Whether the gradients are cleared for this batch.
        is_announced: Whether ``on_before_backward`` has fired.
        before_logs: Whether a collective of ``self.log`` is still held back, so that one in a hook
            would overtake it.
        visited: The parameters that the pieces' passes have reached.
        last_loss: The loss of the last piece that has had a backward pass.
    """

    def __init__(self, parts: TrainingParts, listed: Parameters) -> None:
        self._parts, self._listed = parts, listed
        self.parameters: Sequence[Tensor] = listed.all
        self.hooks = listed.hooks
        self.starts_window = self.is_announced = self.before_logs = False
        self.last_loss: Tensor | None = None
        self.visited: Counts | None = None
        self._piece: Counts | None = None
        self._versions: VersionLedger | None = None

    def begin(self, optimizer: Optimizer, batch_idx: int, refresh: bool) -> None:
        """Start a batch. List the parameters anew on request, or if the optimizer has more."""
        listed, optimized = self._listed, 0
        for group in optimizer.param_groups:
            optimized += len(group["params"])
        if refresh or optimized != listed.optimized:
            listed.refresh(optimizer)
            self.parameters, self.hooks = listed.all, listed.hooks
        self._optimizer = optimizer
        self._zero_grad = self._parts.zero_grad(batch_idx, optimizer)
        self._whole = self._parts.backward(optimizer)
        self.starts_window = self._zero_grad is not None
        if self.hooks is not None:
            self.hooks.reset()

    @property
    def is_enabled(self) -> bool:
        """False while a callback such as weight averaging wants forward passes only."""
        return self._whole is not None

    def clear_once(self) -> None:
        """Clear the gradients if this batch starts a window: after a forward, as in Lightning."""
        if self._zero_grad is not None:
            if self.before_logs:
                with no_collectives(self._parts.world_size):
                    self._zero_grad()
            else:
                self._zero_grad()
            self._zero_grad = None

    def whole(self, loss: Tensor | None) -> None:
        """Clear and run Lightning's own backward pass, ready to say how far it came."""
        self.clear_once()
        if self._whole is None or loss is None:
            return
        if self.hooks is None:
            if self.starts_window and self._listed.cleared is not None:
                self._versions = self._listed.cleared
            elif self.starts_window or not loss.requires_grad:
                self._mark()
            else:
                # As late as can be, since `on_before_backward` may edit the earlier gradients.
                loss.register_hook(self._mark)  # type: ignore[no-untyped-call]
        self.is_announced = True
        self._whole(loss)
        self.is_announced, self._versions = False, None

    def _mark(self, *_: Any) -> None:
        self._versions = VersionLedger(self.parameters)

    def received_from_whole(self, *, may_drop: bool) -> Counts:
        """What ``whole`` added before it failed, less the new gradients if they may be dropped."""
        versions, self._versions = self._versions, None
        if versions is None:
            return Counts()
        return versions.take_back() if may_drop else versions.received()

    def is_fresh(self, module: LightningModule) -> bool:
        """Whether the gradients will hold nothing but what the pieces add from now on."""
        cleared: set[Tensor] = set()
        if self._zero_grad is not None and _clears_as_usual(module, self._optimizer):
            cleared = {p for group in self._optimizer.param_groups for p in group["params"]}
        return all(p.grad is None or p in cleared for p in self.parameters)

    def piece(self, loss: Tensor, weight: float, received: Counts) -> None:
        """Add a piece's gradient, except for the additions that earlier attempts have made."""
        with no_collectives(self._parts.world_size if self.before_logs else 1):
            scaled = self._parts.before_backward(loss, hooks=not self.is_announced)
        self.is_announced = True
        ledger = HookLedger(self.parameters)
        ledger.drop_first(received)
        # A hook of the user's can fail after an addition, and before the ledger's hook sees it.
        hooked = [i for i, parameter in enumerate(self.parameters) if has_gradient_hook(parameter)]
        versions = VersionLedger([self.parameters[index] for index in hooked])
        try:
            with no_collectives(self._parts.world_size):
                weighted = scaled if weight == 1 else scaled * weight
                self._parts.bare_backward(weighted, self._optimizer)
        finally:
            ledger.close()
            added = Counts({hooked[at]: count for at, count in versions.received().items()})
            self._piece = ledger.received | added
            self.visited = (self.visited or Counts()) + ledger.visited
        self.last_loss = loss.detach()

    def received_from_piece(self) -> Counts:
        """What the last ``piece`` added. It is reported once."""
        received, self._piece = self._piece, None
        return received or Counts()
