"""One change that a step made to the module, which can be undone and made again."""

import contextlib
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_memguard.recovery.rollback.tracked_modules import Role

ABSENT: Any = object()


@dataclass(frozen=True)
class Change:
    """One thing that a step changed.

    Attributes:
        owner: The name of the module that it belongs to, ending in a dot.
        role: What kind of state it is.
        how: Whether a key was set, a tensor grown by ``cat`` or edited, a list extended, a
            list or a set rewritten, or a random generator drawn from.
        target: The container or tensor; for ``draw``, the function that sets the state.
        key: For ``set`` and ``grow``, the key.
        old: The value before; absent for a new key, and for a tensor with no copy.
        new: The value after; for ``grow`` and ``extend``, the new entries.
    """

    owner: str
    role: Role
    how: Literal["set", "grow", "edit", "extend", "rewrite", "draw"]
    target: Any
    key: Any
    old: Any
    new: Any

    @property
    def can_undo(self) -> bool:
        """Whether the old value is known."""
        return self.how == "set" or self.old is not ABSENT

    def apply(self, value: Any) -> None:
        """Make the change again, with this value."""
        if self.how == "extend":
            self.target.extend(value)
        elif self.how == "draw":
            self.target(value)
        elif value is self.target:
            return
        elif isinstance(self.target, set):
            self.target.clear()
            self.target.update(value)
        elif self.how == "rewrite":
            self.target.clear()
            self.target.extend(value)
        elif self.how == "edit":
            overwrite(self.target, value)
        elif self.how == "grow":
            self.target[self.key] = torch.cat([self.target[self.key], value])
        elif value is ABSENT:
            self.target.pop(self.key, None)
        else:
            self.target[self.key] = value

    def undo(self) -> None:
        """Go back to the old value, if it is known."""
        if self.how == "extend" and self.old is not None:
            self.target.clear()
            self.target.extend(self.old)
        elif self.how == "extend":
            for _ in self.new:
                self.target.pop()
        elif self.how == "grow":
            self.target[self.key] = self.old
        elif self.can_undo:
            self.apply(self.old)


Changes = dict[str, Change]


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Give a tensor another value and shape in place, and cut it from its graph."""
    if tensor.grad_fn is not None:
        with contextlib.suppress(RuntimeError):  # A view cannot let go of its graph.
            tensor.detach_()
    with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
        if tensor.shape == value.shape:
            tensor.copy_(value)
        else:
            tensor.data = value.to(tensor.device, copy=True)


def redo(changes: Changes) -> None:
    """Make changes again after ``roll_back``."""
    for change in changes.values():
        change.apply(change.new)
