"""Records what a step does to the module beside its gradients, to undo it or to do it once."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_memguard._compat.modules import (
    BUILT_IN_ATTRIBUTES,
    buffers_of,
    is_metric,
    keeps_statistics,
)
from lightning_memguard._compat.tensors import flatten, version_of
from lightning_memguard.recovery.tree import detached

# Larger tensors are copied only once they are known to change, and longer containers never.
_SMALL_TENSOR = 65_536
_SMALL_CONTAINER = 256
_ABSENT: Any = object()

Role = Literal["attribute", "buffer", "metric"]


@dataclass(frozen=True)
class Holder:
    """A module whose state is recorded.

    Attributes:
        name: Its path from the LightningModule, ending in a dot.
        module: The module.
        role: ``metric`` for torchmetrics; ``buffer`` for torch's own layers, whose other
            attributes are their own business.
    """

    name: str
    module: nn.Module
    role: Role


def holders_of(root: nn.Module) -> list[Holder]:
    """Every module under ``root``."""

    def role(module: nn.Module) -> Role:
        if is_metric(module):
            return "metric"
        return "buffer" if type(module).__module__.startswith("torch.") else "attribute"

    return [
        Holder(f"{name}." if name else "", module, role(module))
        for name, module in root.named_modules()
    ]


def always_changes(holder: Holder) -> bool:
    """Whether to record a module at every step, even if it was not seen to change."""
    return not holder.name or holder.role == "metric" or keeps_statistics(holder.module)


@dataclass(frozen=True)
class Change:
    """One thing that a step changed.

    Attributes:
        holder: The module that it belongs to.
        role: What kind of state it is.
        how: Whether a key was set, a tensor edited, or a list extended or rewritten.
        target: The dict, tensor or list.
        key: For ``set``, the key.
        old: The value before; absent for a new key, and for a tensor with no copy.
        new: The value after; for ``extend``, the new entries.
    """

    holder: Holder
    role: Role
    how: Literal["set", "edit", "extend", "rewrite"]
    target: Any
    key: Any
    old: Any
    new: Any

    @property
    def can_undo(self) -> bool:
        """Whether the old value is known."""
        return self.how == "set" or self.old is not _ABSENT

    def apply(self, value: Any) -> None:
        """Make the change again, with this value."""
        if self.how == "extend":
            self.target.extend(value)
        elif self.how == "rewrite":
            self.target.clear()
            self.target.extend(value)
        elif self.how == "edit":
            _write(self.target, value)
        elif value is _ABSENT:
            self.target.pop(self.key, None)
        else:
            self.target[self.key] = value

    def undo(self) -> None:
        """Go back to the old value, if it is known."""
        if self.how == "extend":
            for _ in self.new:
                self.target.pop()
        elif self.can_undo:
            self.apply(self.old)


Changes = dict[str, Change]


def _write(tensor: Tensor, value: Tensor) -> None:
    if tensor.grad_fn is not None:
        with contextlib.suppress(RuntimeError):  # A view cannot let go of its graph.
            tensor.detach_()
    with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
        if tensor.shape == value.shape:
            tensor.copy_(value)
        else:
            tensor.data = value.clone()


class Snapshot:
    """The attributes, lists, buffers and metric states of some modules, as they are now.

    Args:
        holders: The modules.
        large: The names of the large tensors to copy.
    """

    def __init__(self, holders: Iterable[Holder], large: set[str]) -> None:
        self._large = large
        self._tables: list[tuple[Holder, Role, str, dict[Any, Any], dict[Any, Any]]] = []
        self._lists: list[tuple[Holder, Role, str, Any, int, list[Any] | None]] = []
        self._watched: list[tuple[Holder, Role, str, Tensor, int | None]] = []
        self._copied: dict[Any, list[tuple[Holder, Role, str, Tensor, torch.Size]]] = {}
        for holder in holders:
            if buffers := buffers_of(holder.module):
                role: Role = "metric" if holder.role == "metric" else "buffer"
                self._record(holder, role, holder.name, buffers, buffers)
            if holder.role != "buffer":
                table = vars(holder.module)
                keys = table.keys() - BUILT_IN_ATTRIBUTES
                self._record(holder, holder.role, holder.name, table, keys)
        self._copies = [_copy([entry[3] for entry in group]) for group in self._copied.values()]

    def _record(
        self,
        holder: Holder,
        role: Role,
        prefix: str,
        table: dict[Any, Any],
        keys: Iterable[Any],
        depth: int = 2,
    ) -> None:
        self._tables.append((holder, role, prefix, table, table.copy()))
        for key in keys:
            value = table[key]
            if isinstance(value, Tensor):
                self._record_tensor(holder, role, f"{prefix}{key}", value)
            elif isinstance(value, (list, deque)):
                # A bounded queue drops its oldest entries, so its length does not describe it.
                whole = len(value) <= _SMALL_CONTAINER or getattr(value, "maxlen", None)
                kept = list(value) if whole else None
                self._lists.append((holder, role, f"{prefix}{key}", value, len(value), kept))
            elif isinstance(value, dict) and depth and len(value) <= _SMALL_CONTAINER:
                self._record(holder, role, f"{prefix}{key}.", value, value, depth - 1)

    def _record_tensor(self, holder: Holder, role: Role, name: str, tensor: Tensor) -> None:
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
            return
        if tensor.numel() <= _SMALL_TENSOR or role == "metric" or name in self._large:
            group = self._copied.setdefault((tensor.dtype, tensor.device), [])
            group.append((holder, role, name, tensor, tensor.shape))
        else:
            self._watched.append((holder, role, name, tensor, version_of(tensor)))

    def changes(self) -> Changes:
        """What has changed since, by name."""
        return _by_name((*self._list_changes(), *self._rebindings(), *self._edits()))

    def roll_back(self, *, keep_metrics: bool = False) -> Changes:
        """Undo what has changed since.

        Returns:
            What was undone, holding no graph.
        """
        undone = []
        # The containers go first: that needs no memory, and frees what they hold.
        for find in (self._list_changes, self._rebindings, self._edits):
            for name, change in list(find()):
                if not (keep_metrics and change.role == "metric"):
                    change.undo()
                    undone.append((name, replace(change, new=detached(change.new))))
        return _by_name(undone)

    def _rebindings(self) -> Iterator[tuple[str, Change]]:
        for holder, role, prefix, table, before in self._tables:
            for key in {**before, **table}:
                old, new = before.get(key, _ABSENT), table.get(key, _ABSENT)
                if old is new or (key in BUILT_IN_ATTRIBUTES and table is vars(holder.module)):
                    continue
                # A flag marks work that was done once and stays done, such as a lazy start.
                if role != "attribute" or not isinstance(new, bool):
                    yield f"{prefix}{key}", Change(holder, role, "set", table, key, old, new)

    def _list_changes(self) -> Iterator[tuple[str, Change]]:
        for holder, role, name, live, length, before in self._lists:
            intact = len(live) >= length and all(
                a is b for a, b in zip(before or (), live, strict=False)
            )
            if not intact:
                old = _ABSENT if before is None else before
                yield name, Change(holder, role, "rewrite", live, None, old, list(live))
            elif len(live) > length:
                added = [live[index] for index in range(length, len(live))]
                yield name, Change(holder, role, "extend", live, None, None, added)

    def _edits(self) -> Iterator[tuple[str, Change]]:
        for holder, role, name, tensor, version in self._watched:
            if version_of(tensor) != version:
                yield name, Change(holder, role, "edit", tensor, None, _ABSENT, tensor)
        for group, flat in zip(self._copied.values(), self._copies, strict=True):
            if _is_equal(flat, _copy([entry[3] for entry in group])):
                continue
            olds = torch.split(flat, [entry[4].numel() for entry in group])
            for (holder, role, name, tensor, shape), old in zip(group, olds, strict=True):
                if not _is_equal(old.view(shape), tensor):
                    new = tensor.detach().clone()
                    yield name, Change(holder, role, "edit", tensor, None, old.view(shape), new)


def _by_name(changes: Iterable[tuple[str, Change]]) -> Changes:
    found: Changes = {}
    for name, change in changes:
        # A step can both edit a value and bind its name to another.
        found[f"{name} ({change.how})" if name in found else name] = change
    return found


def _copy(tensors: list[Tensor]) -> Tensor:
    return flatten([t.detach() if t.requires_grad else t for t in tensors])


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or (
        a.shape == b.shape and bool(((a == b) | (a != a) & (b != b)).all())
    )


def redo(changes: Changes) -> None:
    """Make changes again after ``roll_back``."""
    for change in changes.values():
        change.apply(change.new)
