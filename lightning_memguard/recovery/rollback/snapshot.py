"""Records the module before a step, to find what the step does to it beside its gradients."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_memguard._compat.modules import BUFFERS, BUILT_IN_ATTRIBUTES, buffers_of
from lightning_memguard._compat.tensors import flatten, version_of
from lightning_memguard.recovery.batches.tree import detached
from lightning_memguard.recovery.rollback.changes import ABSENT, Change, Changes
from lightning_memguard.recovery.rollback.tracked_modules import Role, TrackedModule

# Larger tensors are copied only once they are known to change, and longer containers never.
_SMALL_TENSOR = 65_536
_SMALL_CONTAINER = 256
_SMALL_QUEUE = 4096
_DEPTH = 2
_is_built_in = BUILT_IN_ATTRIBUTES.__contains__
_WALKED = (list, dict, deque, np.ndarray, Tensor)
_PLAIN = frozenset({bool, int, float, str, type(None), tuple})

# A value's module, its role and its name.
Place = tuple[TrackedModule, Role, str]


class Snapshot:
    """The attributes, lists, buffers and metric states of some modules, as they are now.

    Args:
        holders: The modules.
        large: The names of the large tensors to copy.
        all_metrics: Whether to copy every metric's state, however large.
    """

    _copies: Sequence[Tensor] = ()
    _exempt: frozenset[str] = frozenset()

    def __init__(
        self, holders: Iterable[TrackedModule], large: set[str], all_metrics: bool = False
    ) -> None:
        self._large, self._all_metrics = large, all_metrics
        self._tables: list[tuple[Place, dict[Any, Any], dict[Any, Any]]] = []
        self._lists: list[tuple[Place, Any, int, list[Any] | None, Any]] = []
        self._watched: list[tuple[Place, Tensor, int | None]] = []
        self._copied: dict[Any, list[tuple[Place, Tensor, torch.Size]]] = {}
        for holder in holders:
            table = holder.attributes
            if table.get(BUFFERS, True) and (buffers := buffers_of(holder.module)):
                role: Role = "buffer" if holder.role == "attribute" else holder.role
                self._record_table((holder, role, holder.name), buffers, buffers.copy(), 0)
            if holder.role == "buffer":
                continue
            if len(table) != holder.size or not holder.own.keys() <= table.keys():
                holder.size = len(table)
                holder.own = dict.fromkeys(filterfalse(_is_built_in, table))
            before: dict[str, Any] = {}
            self._tables.append(((holder, holder.role, holder.name), table, before))
            for key, inert in holder.own.items():
                before[key] = value = table[key]
                if type(value) is not inert:
                    self._record_attribute(holder, key, value)
        if self._copied:
            self._copies = [_copy([entry[1] for entry in group]) for group in self._copied.values()]

    def _record_attribute(self, holder: TrackedModule, key: str, value: Any) -> None:
        if isinstance(value, _WALKED) or _is_meter(value):
            self._record((holder, holder.role, f"{holder.name}{key}"), value, _DEPTH)
        else:
            holder.own[key] = type(value)

    def _record_table(
        self, place: Place, table: dict[Any, Any], before: dict[Any, Any], depth: int
    ) -> None:
        self._tables.append((place, table, before))
        holder, role, prefix = place
        for key, value in before.items():
            if type(value) not in _PLAIN:
                self._record((holder, role, f"{prefix}{key}"), value, depth)

    def _record(self, place: Place, value: Any, depth: int) -> None:
        holder, role, name = place
        if isinstance(value, Tensor):
            self._record_tensor(place, value)
        elif isinstance(value, (list, deque)):
            most = _SMALL_QUEUE if getattr(value, "maxlen", None) else _SMALL_CONTAINER
            kept = list(value) if len(value) <= most else None
            self._lists.append((place, value, len(value), kept, value[-1] if value else None))
            if depth and kept and (isinstance(kept[0], list) or _is_meter(kept[0])):
                for index, item in enumerate(kept):
                    self._record((holder, role, f"{name}.{index}"), item, depth - 1)
        elif isinstance(value, np.ndarray):
            if value.dtype.kind in "bif" and value.flags.carray and value.dtype.isnative:
                self._record_tensor(place, torch.from_numpy(value))
        elif depth and (isinstance(value, dict) or _is_meter(value)):
            table = value if isinstance(value, dict) else vars(value)
            if len(table) <= _SMALL_CONTAINER:
                inner: Role = role if isinstance(value, dict) else "metric"
                self._record_table((holder, inner, f"{name}."), table, table.copy(), depth - 1)

    def _record_tensor(self, place: Place, tensor: Tensor) -> None:
        if type(tensor) is not Tensor or tensor.layout != torch.strided:
            return
        if tensor.is_nested or tensor.is_meta or tensor.is_quantized:
            return
        is_wanted = place[2] in self._large or (self._all_metrics and place[1] == "metric")
        if is_wanted or tensor.numel() <= _SMALL_TENSOR:
            group = self._copied.setdefault((tensor.dtype, tensor.device), [])
            group.append((place, tensor, tensor.shape))
        else:
            self._watched.append((place, tensor, version_of(tensor)))

    def changes(self) -> Changes:
        """What has changed since, by name."""
        return _by_name((*self._list_changes(), *self._rebindings(), *self._edits()))

    def keep_lone_flags(self) -> frozenset[str]:
        """After a failure, exempt each flag that was raised with nothing else on its module.

        Such a flag marks something that was done once and stays done, like a message printed.
        """
        rebound = [(name, c) for name, c in self._rebindings() if c.role == "attribute"]
        for name, change in rebound:
            is_alone = sum(other.holder is change.holder for _, other in rebound) == 1
            if is_alone and change.new is True and change.old is not True:
                self._exempt |= {name}
        return self._exempt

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
        for (holder, role, prefix), table, before in self._tables:
            for key in {**before, **table}:
                old, new = before.get(key, ABSENT), table.get(key, ABSENT)
                if old is new or (key in BUILT_IN_ATTRIBUTES and table is vars(holder.module)):
                    continue
                name = f"{prefix}{key}"
                if role == "attribute" and _has_grown(old, new):
                    yield name, Change(holder, role, "grow", table, key, old, new[len(old) :])
                elif name not in self._exempt:
                    yield name, Change(holder, role, "set", table, key, old, new)

    def _list_changes(self) -> Iterator[tuple[str, Change]]:
        for (holder, role, name), live, length, before, last in self._lists:
            pairs = enumerate(zip(before or (), live, strict=False))
            replaced = [index for index, (old, new) in pairs if old is not new]
            if before is not None and isinstance(live, list) and len(live) == length:
                for i in replaced:
                    yield f"{name}.{i}", Change(holder, role, "set", live, i, before[i], live[i])
            elif before and replaced and (added := _pushed(before, live)):
                yield name, Change(holder, role, "extend", live, None, before, added)
            elif replaced or len(live) < length or (length and live[length - 1] is not last):
                old, new = (ABSENT, live) if before is None else (before, list(live))
                yield name, Change(holder, role, "rewrite", live, None, old, new)
            elif len(live) > length:
                added = [live[index] for index in range(length, len(live))]
                yield name, Change(holder, role, "extend", live, None, None, added)

    def _edits(self) -> Iterator[tuple[str, Change]]:
        for (holder, role, name), tensor, version in self._watched:
            if version_of(tensor) != version:
                yield name, Change(holder, role, "edit", tensor, None, ABSENT, tensor)
        for group, flat in zip(self._copied.values(), self._copies, strict=True):
            if _is_equal(flat, _copy([entry[1] for entry in group])):
                continue
            olds = torch.split(flat, [entry[2].numel() for entry in group])
            for ((holder, role, name), tensor, shape), old in zip(group, olds, strict=True):
                if not _is_equal(old.view(shape), tensor):
                    new = tensor.detach().clone()
                    yield name, Change(holder, role, "edit", tensor, None, old.view(shape), new)


def _pushed(before: list[Any], live: Any) -> list[Any]:
    """The entries that have pushed older ones out of a bounded queue."""
    if getattr(live, "maxlen", None) is None:
        return []
    now, known = list(live), set(map(id, before))
    added = [entry for entry in now if id(entry) not in known]
    is_shift = all(a is b for a, b in zip([*before, *added][-len(now) :], now, strict=False))
    return added if is_shift else []


def _is_meter(value: Any) -> bool:
    """Whether a plain object gathers values, like the usual ``AverageMeter``."""
    is_plain = hasattr(value, "__dict__") and not isinstance(value, torch.nn.Module)
    kind = type(value)
    is_meter = hasattr(kind, "reset") or kind.__name__.endswith("Meter")
    return is_plain and is_meter and hasattr(kind, "update") and "tqdm" not in kind.__module__


def _has_grown(old: Any, new: Any) -> bool:
    """Whether ``new`` is ``torch.cat([old, ...])``."""
    if not (type(old) is type(new) is Tensor and old.ndim and new.ndim and len(new) > len(old) > 0):
        return False
    return old.device == new.device and old.dtype == new.dtype and torch.equal(new[: len(old)], old)


def _by_name(changes: Iterable[tuple[str, Change]]) -> Changes:
    found: Changes = {}
    for name, change in changes:
        # A step can both edit a value and bind its name to another.
        found[f"{name} ({change.how})" if name in found else name] = change
    return found


def _copy(tensors: list[Tensor]) -> Tensor:
    return flatten([t.detach() if t.requires_grad else t for t in tensors])


def _is_equal(a: Tensor, b: Tensor) -> bool:
    if torch.equal(a, b):
        return True
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
