"""Records the module before a step, to find what the step does to it beside its gradients."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace
from itertools import filterfalse
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memguard._compat.modules import BUFFERS, BUILT_IN_ATTRIBUTES, buffers_of
from lightning_memguard._compat.tensors import flatten, is_readable, version_of
from lightning_memguard.containers import detached
from lightning_memguard.recovery.errors import can_retry
from lightning_memguard.recovery.rollback.changes import ABSENT, Change, Changes
from lightning_memguard.recovery.rollback.objects import generator_state, holds_state, is_meter
from lightning_memguard.recovery.rollback.tracked_modules import Role, TrackedModule

# Larger tensors are copied only once they are known to change, and longer containers never.
_SMALL_TENSOR = 65_536
_SMALL_CONTAINER = 256
_SMALL_QUEUE = 4096
_DEPTH = 2
_is_built_in = BUILT_IN_ATTRIBUTES.__contains__
_WALKED = (list, dict, set, deque, np.ndarray, Tensor)
_PLAIN = frozenset({bool, int, float, str, type(None), tuple})

# The name of a value's module, the value's role, and its own name.
Place = tuple[str, Role, str]


class Snapshot:
    """The attributes, lists, buffers and metric states of some modules, as they are now.

    Args:
        modules: The modules.
        large: The names of the large tensors to copy.
        others: More to record, by name: optimizers, schedulers and frozen parameters.
        all_metrics: Whether to copy every metric's state, however large.
    """

    def __init__(
        self,
        modules: Iterable[TrackedModule],
        large: AbstractSet[str] = frozenset(),
        others: Mapping[str, object] | None = None,
        *,
        all_metrics: bool = False,
    ) -> None:
        self._large, self._all_metrics = large, all_metrics
        self._exempt: frozenset[str] = frozenset()
        self._seen: set[int] = set()
        self._tables: list[tuple[Place, dict[Any, Any], dict[Any, Any], bool]] = []
        self._lists: list[tuple[Place, Any, int, list[Any] | None, Any]] = []
        self._sets: list[tuple[Place, set[Any], set[Any]]] = []
        self._generators: list[tuple[Place, Any, Any]] = []
        self._watched: list[tuple[Place, Tensor, int | None]] = []
        self._copied: dict[Any, list[tuple[Place, Tensor, torch.Size]]] = {}
        for name, value in (others or {}).items():
            if isinstance(value, nn.Parameter):
                self._copy_later(("", "buffer", name), value)
            else:
                self._record(("", "attribute", name), value, _DEPTH)
        for module in modules:
            self._record_module(module)
        self._copies = [_copy([entry[1] for entry in group]) for group in self._copied.values()]

    def _record_module(self, module: TrackedModule) -> None:
        name, table = module.name, module.attributes
        if table.get(BUFFERS, True) and (buffers := buffers_of(module.module)):
            role: Role = "buffer" if module.role == "attribute" else module.role
            self._record_table((name, role, name), buffers, 0)
        if module.role == "buffer":
            return
        if len(table) != module.size or not module.own.keys() <= table.keys():
            module.size = len(table)
            module.own = dict.fromkeys(filterfalse(_is_built_in, table))
        before: dict[str, Any] = {}
        self._tables.append(((name, module.role, name), table, before, True))
        for key, stateless_type in module.own.items():
            before[key] = value = table[key]
            if type(value) is stateless_type:
                continue
            if isinstance(value, _WALKED) or holds_state(type(value)):
                self._record((name, module.role, f"{name}{key}"), value, _DEPTH)
            else:
                module.own[key] = type(value)

    def _record_table(self, place: Place, table: dict[Any, Any], depth: int) -> None:
        self._tables.append((place, table, table.copy(), False))
        owner, role, prefix = place
        for key, value in table.items():
            if type(value) not in _PLAIN:
                self._record((owner, role, f"{prefix}{key}"), value, depth)

    def _record(self, place: Place, value: Any, depth: int) -> None:
        if id(value) in self._seen:
            return  # Under two names, one change would be made twice.
        self._seen.add(id(value))
        owner, role, name = place
        if isinstance(value, Tensor):
            self._record_tensor(place, value)
        elif isinstance(value, list | deque):
            self._record_list(place, value, depth)
        elif isinstance(value, set):
            if len(value) <= _SMALL_CONTAINER:
                # Like a metric, it gathers entries from one micro-batch to the next.
                self._sets.append(((owner, "metric", name), value, set(value)))
        elif isinstance(value, np.ndarray):
            if value.dtype.kind in "bif" and value.flags.carray and value.dtype.isnative:
                self._record_tensor(place, torch.from_numpy(value))
        elif isinstance(value, dict):
            if depth and len(value) <= _SMALL_CONTAINER:
                self._record_table((owner, role, f"{name}."), value, depth - 1)
        elif isinstance(value, Optimizer):
            for index, group in enumerate(value.param_groups):
                self._tables.append(((owner, role, f"{name}.{index}."), group, {**group}, False))
        elif holds_state(type(value)):
            if (state := generator_state(value)) is not None:
                # Like a metric, it carries on from one micro-batch to the next.
                self._generators.append(((owner, "metric", name), value, state))
            elif depth and len(table := getattr(value, "__dict__", {})) <= _SMALL_CONTAINER:
                inner: Role = "metric" if is_meter(type(value)) else role
                self._record_table((owner, inner, f"{name}."), table, depth - 1)

    def _record_list(self, place: Place, items: list[Any] | deque[Any], depth: int) -> None:
        owner, role, name = place
        most = _SMALL_QUEUE if getattr(items, "maxlen", None) else _SMALL_CONTAINER
        kept = list(items) if len(items) <= most else None
        self._lists.append((place, items, len(items), kept, items[-1] if items else None))
        if depth and kept and (isinstance(kept[0], list) or holds_state(type(kept[0]))):
            for index, item in enumerate(kept):
                self._record((owner, role, f"{name}.{index}"), item, depth - 1)

    def _record_tensor(self, place: Place, tensor: Tensor) -> None:
        if type(tensor) is not Tensor or tensor.layout != torch.strided:
            return
        if tensor.is_nested or tensor.is_meta or tensor.is_quantized or not is_readable(tensor):
            return
        is_wanted = place[2] in self._large or (self._all_metrics and place[1] == "metric")
        if is_wanted or tensor.numel() <= _SMALL_TENSOR:
            self._copy_later(place, tensor)
        else:
            self._watched.append((place, tensor, version_of(tensor)))

    def _copy_later(self, place: Place, tensor: Tensor) -> None:
        """Tensors of one type are copied together, in one kernel."""
        group = self._copied.setdefault((tensor.dtype, tensor.device), [])
        group.append((place, tensor, tensor.shape))

    def changes(self) -> Changes:
        """What has changed since, by name."""
        edits = ((name, _with_copy(change)) for name, change in self._edits())
        return _by_name((*self._list_changes(), *self._rebindings(), *self._draws(), *edits))

    def keep_lone_flags(self) -> frozenset[str]:
        """After a failure, leave raised each flag that is the only change to its module.

        Such a flag marks something that was done once and stays done, like a message printed.
        """
        rebound = [(name, c) for name, c in self._rebindings() if c.role == "attribute"]
        for name, change in rebound:
            is_alone = sum(other.owner == change.owner for _, other in rebound) == 1
            if is_alone and change.new is True and change.old is not True:
                self._exempt |= {name}
        return self._exempt

    def roll_back(self, *, keep_metrics: bool = False, containers_only: bool = False) -> Changes:
        """Undo what has changed since. It can be called again and again.

        Returns:
            What was undone, without the new values, which would keep their memory.
        """
        undone = []
        # The containers go first: that needs no memory, and frees what they hold.
        finders = self._list_changes, self._rebindings, self._draws, self._edits
        for find in finders[:2] if containers_only else finders:
            for name, change in list(find()):
                if not (keep_metrics and change.role == "metric"):
                    change.undo()
                    undone.append((name, replace(change, new=None)))
        return _by_name(undone)

    def take_changes(self) -> Changes:
        """Undo what has changed since, and return it for ``redo``, holding no graph."""
        taken = {name: replace(c, new=detached(c.new)) for name, c in self.changes().items()}
        self.roll_back()
        return taken

    def _rebindings(self) -> Iterator[tuple[str, Change]]:
        for (owner, role, prefix), table, before, is_module in self._tables:
            for key in {**before, **table}:
                old, new = before.get(key, ABSENT), table.get(key, ABSENT)
                if old is new or (is_module and key in BUILT_IN_ATTRIBUTES):
                    continue
                name = f"{prefix}{key}"
                if role == "attribute" and _has_grown(old, new):
                    yield name, Change(owner, role, "grow", table, key, old, new[len(old) :])
                elif name not in self._exempt:
                    yield name, Change(owner, role, "set", table, key, old, new)

    def _list_changes(self) -> Iterator[tuple[str, Change]]:
        for (owner, role, name), members, old_members in self._sets:
            if members != old_members:
                yield name, Change(owner, role, "rewrite", members, None, old_members, set(members))
        for (owner, role, name), live, length, before, last in self._lists:
            pairs = enumerate(zip(before or (), live, strict=False))
            replaced = [index for index, (old, new) in pairs if old is not new]
            if before is not None and isinstance(live, list) and len(live) == length:
                for i in replaced:
                    yield f"{name}.{i}", Change(owner, role, "set", live, i, before[i], live[i])
            elif before and replaced and (added := _pushed(before, live)):
                yield name, Change(owner, role, "extend", live, None, before, added)
            elif replaced or len(live) < length or (length and live[length - 1] is not last):
                old, new = (ABSENT, live) if before is None else (before, list(live))
                yield name, Change(owner, role, "rewrite", live, None, old, new)
            elif len(live) > length:
                added = [live[index] for index in range(length, len(live))]
                yield name, Change(owner, role, "extend", live, None, None, added)

    def _draws(self) -> Iterator[tuple[str, Change]]:
        for (owner, role, name), generator, before in self._generators:
            now = generator_state(generator)
            if now is not None and now.key != before.key:
                yield name, Change(owner, role, "draw", before.set, None, before.value, now.value)

    def _edits(self) -> Iterator[tuple[str, Change]]:
        for (owner, role, name), tensor, version in self._watched:
            if version_of(tensor) != version:
                yield name, Change(owner, role, "edit", tensor, None, ABSENT, tensor)
        for group, flat in zip(self._copied.values(), self._copies, strict=True):
            tensors = [entry[1] for entry in group]
            if len(group) > 1 and all(map(is_readable, tensors)) and _is_equal(flat, tensors):
                continue
            olds = torch.split(flat, [entry[2].numel() for entry in group])
            for ((owner, role, name), tensor, shape), old in zip(group, olds, strict=True):
                if is_readable(tensor) and (tensor.shape != shape or not _is_equal(old, [tensor])):
                    yield name, Change(owner, role, "edit", tensor, None, old.view(shape), tensor)


def _with_copy(edit: Change) -> Change:
    return replace(edit, new=edit.new.detach().clone()) if edit.can_undo else edit


def _pushed(before: list[Any], live: Any) -> list[Any]:
    """The entries that have pushed older ones out of a bounded queue."""
    if getattr(live, "maxlen", None) is None:
        return []
    now, known = list(live), set(map(id, before))
    added = [entry for entry in now if id(entry) not in known]
    is_shift = all(a is b for a, b in zip([*before, *added][-len(now) :], now, strict=False))
    return added if is_shift else []


def _has_grown(old: Any, new: Any) -> bool:
    """Whether ``new`` is ``torch.cat([old, ...])``."""
    if not (type(old) is type(new) is Tensor and old.ndim and new.ndim and len(new) > len(old) > 0):
        return False
    is_comparable = old.device == new.device and old.dtype == new.dtype and is_readable(old)
    return is_comparable and torch.equal(new[: len(old)], old)


def _by_name(changes: Iterable[tuple[str, Change]]) -> Changes:
    found: Changes = {}
    for name, change in changes:
        # A step can both edit a value and bind its name to another.
        found[f"{name} ({change.how})" if name in found else name] = change
    return found


def _copy(tensors: Sequence[Tensor]) -> Tensor:
    return flatten([t.detach() if t.requires_grad else t for t in tensors])


def _is_equal(flat: Tensor, tensors: Sequence[Tensor]) -> bool:
    """A rollback must work with no memory to spare, so "not equal" stands for "cannot tell"."""
    try:
        if len(tensors) > 1:
            now = _copy(tensors)
        else:
            flat, now = flat.view(tensors[0].shape), tensors[0]
        if torch.equal(flat, now):
            return True
        return flat.shape == now.shape and bool(
            ((flat == now) | (flat.isnan() & now.isnan())).all()
        )
    except RuntimeError as error:
        if can_retry(error):
            return False
        raise
