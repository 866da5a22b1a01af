"""Walks the objects that some roots lead to, to find out later what has changed, and undo it."""

import io
import math
import random
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from operator import is_, ne
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

from lightning_memguard._compat.dispatch import unobserved
from lightning_memguard._compat.graphs import MODULE_TABLES
from lightning_memguard._compat.modules import SET_BY_LIGHTNING, is_uninitialised
from lightning_memguard.snapshot.changes import Change, Reference, Undo, chain_to, change_at
from lightning_memguard.snapshot.records import Lengths, TensorRecord, storage_key
from lightning_memguard.snapshot.user_code import is_library_file, is_library_module
from lightning_memguard.snapshot.values import (
    ABSENT,
    CONTAINERS,
    GENERATORS,
    PLAIN,
    VARS,
    Location,
    Saved,
    bind,
    is_same,
    overwrite,
    save,
)
from lightning_memguard.units import MIB

_MOST_OBJECTS = 100_000
# In mid-step, only containers up to this length are compared entry by entry.
_LONGEST_COMPARED = 256
_LARGEST_ARRAY_BYTES = MIB
# The packages and classes that are not entered. These lead to the whole program.
_FRAMEWORK = frozenset(
    {"lightning_memguard", "logging", "IPython", "_pytest", "Trainer", "Fabric", "Strategy"}
)
# Other threads or the garbage collector change these, so they are never wound back.
_SERVICES = frozenset(
    {"threading", "queue", "multiprocessing", "concurrent", "asyncio", "tqdm", "rich", "wandb"}
    | {"weakref", "tensorboard", "Logger", "ProgressBar", "DataLoader", "SummaryWriter"}
)
_UNINITIALISED = (nn.UninitializedParameter, nn.UninitializedBuffer)
_PLAIN_CONTAINERS = frozenset({dict, OrderedDict, set})


class Snapshot:
    """The attributes, containers, closures, arrays and generators that can be reached, as they are.

    A tensor's values are kept only by ``before_edit`` or ``save_tensor``. Loggers, loaders, the
    Trainer, iterators and files are not entered.

    Args:
        roots: The objects to start from, by name.
        save_tensor: Gets each tensor, and may return a function that puts its values back.
        skipped: Objects to leave out.
        largest_kept: The elements of the largest tensor whose memory is held on to, in case the
            tensor gets other ``data``.
        longest_entered: The entries of a longer container are only compared by identity.

    Attributes:
        is_complete: False if there were too many objects.
        with_graph: The tensors that autograd has computed, by identity.
        functions: The user's functions that were found, by the identity of their code.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        save_tensor: Callable[[Tensor], Undo | None] | None = None,
        skipped: Iterable[object] = (),
        largest_kept: float = math.inf,
        longest_entered: int = 2048,
    ) -> None:
        self.is_complete = True
        self.functions: dict[int, list[Any]] = {}
        self._save_tensor, self._skipped = save_tensor, set(map(id, skipped))
        self._largest_kept, self._longest_entered = largest_kept, longest_entered
        self._seen: dict[int, Reference] = {}
        self._visitors: dict[type, Callable[[Reference], Iterable[Reference]]] = {}
        self._attributes: list[tuple[Reference, dict[Any, Any]]] = []
        self._contents: list[tuple[Reference, Saved]] = []
        self._empty: list[Reference] = []
        self._lengths = Lengths()
        self._tensors: dict[object, list[TensorRecord]] = {}
        self._unsaved: list[Reference] = []
        self._unsaved_ids: set[int] = set()
        self.with_graph: dict[int, Reference] = {}
        for name, root in roots.items():
            self.add(name, root)

    @property
    def objects(self) -> list[Any]:
        """All that was reached, also what was not entered."""
        return [reference.value for reference in self._seen.values()]

    @property
    def tensors(self) -> list[Tensor]:
        """Those of ``objects``."""
        return [record.reference.value for records in self._tensors.values() for record in records]

    def __contains__(self, value: object) -> bool:
        return id(value) in self._seen

    def add(self, name: str, root: object) -> None:
        """Take in what else can be reached from one more object."""
        self._walk([Reference(root, key=name)])

    def add_namespace(self, name: str, table: dict[str, Any], keys: Collection[str]) -> None:
        """Take in a table of globals or attributes, and enter only the values of ``keys``."""
        if (reference := self._seen.get(id(table))) is None:
            reference = self._seen[id(table)] = Reference(table, key=name)
            self._attributes.append((reference, table.copy()))
        for key in keys:
            value = table.get(key)
            if isinstance(value, types.ModuleType) and not is_library_module(value.__name__):
                if id(vars(value)) not in self._seen:
                    self.add_namespace(key, vars(value), keys)
            elif type(value) not in PLAIN:
                self._walk([Reference(value, reference, key)])

    def before_edit(self, tensor: Tensor, copy: Callable[[Tensor], Tensor | None]) -> list[Tensor]:
        """Note an operator's edit, which also shows those through ``.data`` and batch norm's.

        Returns:
            The snapshot's tensors that share the memory. ``copy`` is asked once for each.
        """
        records = self._tensors.get(storage_key(tensor), ())
        for record in records:
            target = record.reference.value
            is_unsaved = record.restore_values is None and not record.is_edited
            if is_unsaved and (values := copy(target)) is not None:
                record.restore_values = partial(overwrite, target, values)
            record.is_edited = True
        return [record.reference.value for record in records]

    def changes(self) -> list[Change]:
        """What differs now."""
        found = list(self._rebindings())
        for reference in self._empty:
            if reference.value:
                found.append(change_at(reference, reference.value.clear))
        with unobserved():
            for reference, saved in self._contents:
                if saved.has_changed():
                    is_append = saved.has_only_grown()
                    found.append(change_at(reference, saved.restore, is_append=is_append))
            for records in self._tensors.values():
                for record in records:
                    is_swap = record.is_swapped or record.was_replaced()
                    if is_swap or record.was_edited():
                        undo = record.undo if record.can_undo() else None
                        found.append(replace(change_at(record.reference, undo), is_swap=is_swap))
        return found

    def edited_containers(self, *, or_entries: bool) -> Iterator[Reference]:
        """Those with another length, which is quick to ask, or small ones with other entries."""
        lengths = self._lengths
        yield from compress(lengths.references, map(ne, map(len, lengths.values), lengths.before))
        for reference, saved in self._contents if or_entries else ():
            value = reference.value
            is_small = isinstance(value, CONTAINERS) and len(value) <= _LONGEST_COMPARED
            if is_small and saved.has_changed():
                yield reference

    def note_swaps(self) -> Iterator[Tensor]:
        """The tensors that have other ``data`` now. They count as changed from here on."""
        for records in self._tensors.values():
            for record in records:
                if not record.is_swapped and record.was_replaced():
                    record.is_swapped = True
                    yield record.reference.value

    def restore(self) -> None:
        """Undo every change that can be undone. The snapshot stays valid."""
        for change in self.changes():
            if change.undo is not None:
                change.undo()

    def unsaved(self, names: Collection[str]) -> list[Change]:
        """The lazy layers, and what these attribute names lead to and the walk has not entered."""
        found = []
        for reference in self._unsaved:
            attributes = [each.key for each in chain_to(reference) if each.is_attribute]
            is_named = attributes[-1] in names or (len(attributes) == 2 and "getattr" in names)
            if is_named or isinstance(reference.value, nn.Module):
                found.append(change_at(reference, None))
        return found

    def named(self, assigned: set[str], used: set[str]) -> Iterator[Change]:
        """What would change if code that assigns and uses these names were to run."""
        for reference, table in self._attributes if assigned or used else ():
            for key in assigned & table.keys():
                yield change_at(Reference(table[key], reference, key), None, is_rebinding=True)
            for key in used & table.keys():
                value = table[key]
                if value is None or type(value) is Tensor or isinstance(value, CONTAINERS):
                    is_append = not isinstance(value, (dict, set, deque))
                    yield change_at(Reference(value, reference, key), None, is_append=is_append)
        for reference, _ in self._contents:
            if isinstance(reference.value, GENERATORS) and used & {"random", reference.key}:
                yield change_at(reference, None)

    def attribute(self, table: dict[str, Any], key: str) -> Change | None:
        """The change that an assignment in a table of attributes would be."""
        if (reference := self._seen.get(id(table))) is None or key in SET_BY_LIGHTNING:
            return None
        return change_at(Reference(table.get(key), reference, key), None, is_rebinding=True)

    def _rebindings(self) -> Iterator[Change]:
        for reference, before in self._attributes:
            holder = reference.value
            now = holder if isinstance(holder, dict) else _fields(holder)
            if len(now) == len(before) and all(map(is_, now.values(), before.values())):
                continue
            for key in {**before, **now}:
                old = before.get(key, ABSENT)
                is_ours = key in SET_BY_LIGHTNING or (key[:2] == key[-2:] == "__")
                if not is_ours and not is_same(old, now.get(key, ABSENT)):
                    undo = partial(bind, holder, key, old)
                    yield change_at(Reference(old, reference, key), undo, is_rebinding=True)

    def _walk(self, queue: list[Reference]) -> None:
        seen, visitors = self._seen, self._visitors
        with unobserved():
            for reference in queue:  # It grows meanwhile. Breadth first gives the shortest names.
                value = reference.value
                if id(value) in seen or id(value) in self._skipped:
                    if id(value) in self._unsaved_ids:  # The step may know it by this name.
                        self._note_unsaved(reference)
                    continue
                if len(seen) > _MOST_OBJECTS:
                    self.is_complete = False
                    return
                seen[id(value)] = reference
                if (visit := visitors.get(type(value))) is None:
                    visit = visitors[type(value)] = self._visitor(type(value))
                try:
                    queue += visit(reference)
                except Exception:  # Looking at the user's objects must never end a run.
                    self._note_unsaved(reference)

    def _visitor(self, kind: type) -> Callable[[Reference], Iterable[Reference]]:
        if (names := _library_names(kind)) & (_FRAMEWORK | _SERVICES):
            return _no_children if names & _FRAMEWORK else self._note_unsaved
        for kinds, visit in (
            ((types.ModuleType, random.SystemRandom, *_UNINITIALISED), None),
            (Tensor, self._visit_tensor),
            ((*CONTAINERS, tuple), self._visit_container),
            ((np.ndarray, *GENERATORS), self._visit_array_or_generator),
            ((Iterator, io.IOBase), self._note_unsaved),
            (types.FunctionType, self._visit_function),
            ((types.MethodType, types.BuiltinMethodType, partial, Optimizer), _visit_wrapper),
            ((type, types.CellType), self._visit_fields),
        ):
            if issubclass(kind, kinds):
                return visit or _no_children
        return self._visit_object

    def _visit_object(self, reference: Reference) -> Iterable[Reference]:
        value = reference.value
        if is_uninitialised(value):
            return self._note_unsaved(reference)
        try:
            table = object.__getattribute__(value, "__dict__")
        except AttributeError:
            visit = self._note_unsaved if _is_opaque(type(value)) else self._visit_fields
            return visit(reference)
        children = self._visit_table(Reference(table, reference, VARS, False))
        if isinstance(value, ScriptModule):  # It keeps them in C++.
            tensors = (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False))
            children += [Reference(tensor, reference, name) for name, tensor in tensors]
        if id(type(value)) not in self._seen:
            children += [Reference(base, key=base.__name__) for base in type(value).__mro__]
        return children

    def _visit_table(self, reference: Reference) -> list[Reference]:
        table, children = reference.value, []
        self._seen[id(table)] = reference
        self._attributes.append((reference, dict(table)))
        for key, value in table.items():
            kind = type(value)
            if kind in PLAIN:
                continue
            is_table = key in MODULE_TABLES and isinstance(value, dict)
            child = Reference(value, reference, key, not is_table)
            if kind in _PLAIN_CONTAINERS and not value:  # Each module has a dozen, for its hooks.
                self._empty.append(child)
                self._lengths.add(child)
            elif is_table:
                children += self._visit_table(child)
            else:
                children.append(child)
        return children

    def _visit_fields(self, reference: Reference) -> Iterable[Reference]:
        value = reference.value
        if isinstance(value, type) and is_library_module(value.__module__):
            return ()
        if not (fields := _fields(value)):
            return ()
        self._attributes.append((reference, fields))
        return [Reference(v, reference, k) for k, v in fields.items() if type(v) not in PLAIN]

    def _visit_container(self, reference: Reference) -> Iterable[Reference]:
        value = reference.value
        if len(value) > _MOST_OBJECTS:
            return self._note_unsaved(reference)
        if not isinstance(value, tuple):
            self._contents.append((reference, save(value)))
            self._lengths.add(reference)
        children = self._visit_attributes(reference)
        items = dict.items(value) if isinstance(value, dict) else enumerate(value)
        if len(value) > self._longest_entered:
            parts = (part for _, v in items for part in (v if isinstance(v, tuple) else (v,)))
            return children if PLAIN.issuperset(map(type, parts)) else self._note_unsaved(reference)
        if isinstance(value, set):  # No key leads to a member, so each is a root.
            return [Reference(v, key=type(v).__name__) for v in value if type(v) not in PLAIN]
        entries = (Reference(v, reference, k, False) for k, v in items if type(v) not in PLAIN)
        return [*children, *entries]

    def _visit_attributes(self, reference: Reference) -> list[Reference]:
        """Those that a container or a tensor has beside its contents."""
        table = getattr(type(reference.value), "__dictoffset__", 0) and vars(reference.value)
        if not table or table is reference.value:
            return []
        return self._visit_table(Reference(table, reference, VARS, False))

    def _visit_tensor(self, reference: Reference) -> Iterable[Reference]:
        tensor = reference.value
        is_small = tensor.layout is torch.strided and tensor.numel() <= self._largest_kept
        record = TensorRecord(reference, keeps_memory=is_small and not tensor.is_nested)
        self._tensors.setdefault(record.storage, []).append(record)
        if self._save_tensor is not None:
            record.restore_values = self._save_tensor(tensor)
        if tensor.grad_fn is not None:
            self.with_graph[id(tensor)] = reference
        return self._visit_attributes(reference) if type(tensor) in (Tensor, nn.Parameter) else ()

    def _visit_array_or_generator(self, reference: Reference) -> Iterable[Reference]:
        value = reference.value
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            return ()
        if isinstance(value, np.ndarray) and value.nbytes > _LARGEST_ARRAY_BYTES:
            return self._note_unsaved(reference)
        self._contents.append((reference, save(value)))
        return ()

    def _visit_function(self, reference: Reference) -> Iterable[Reference]:
        """Its closure and globals are taken in only if it runs. A decorator's lead to it."""
        function = reference.value
        if not is_library_file(function.__code__.co_filename):
            self.functions.setdefault(id(function.__code__), []).append(function)
        wrapped = vars(function).get("__wrapped__")
        return [Reference(wrapped, key=function.__name__)] if wrapped else ()

    def _note_unsaved(self, reference: Reference) -> Iterable[Reference]:
        self._unsaved.append(reference)
        self._unsaved_ids.add(id(reference.value))
        return ()


def is_service(value: object) -> bool:
    """Whether it is a logger or the like, whose state a snapshot does not follow."""
    return bool(_library_names(type(value)) & _SERVICES)


def _library_names(kind: type) -> set[str]:
    """Those of its bases that come from libraries, and of their packages."""
    bases = [base for base in kind.__mro__ if is_library_module(str(base.__module__))]
    return {name for base in bases for name in (base.__name__, str(base.__module__).split(".")[0])}


def _no_children(reference: Reference) -> Iterable[Reference]:
    return ()


def _visit_wrapper(reference: Reference) -> Iterable[Reference]:
    names = ("__self__", "__func__", "func", "args", "keywords", "param_groups", "state")
    parts = {name: getattr(reference.value, name, None) for name in names}
    return [Reference(part, reference, name) for name, part in parts.items() if part is not None]


def _is_opaque(kind: type) -> bool:
    """Whether it keeps its state in C, as a database connection does, and is no mere value."""
    is_value = any(vars(base).get("__hash__") for base in kind.__mro__[:-1])
    is_value |= hasattr(kind, "__slots__") or hasattr(kind, "__get__")
    return not is_value and kind.__module__.partition(".")[0] not in ("builtins", "torch", "numpy")


def _fields(value: Any) -> dict[str, Any]:
    """The attributes of a class, a closure's cell or an object with ``__slots__``."""
    if isinstance(value, type):
        return dict(vars(value))
    kinds = type(value).__mro__
    slots = [name for kind in kinds for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    names = ["cell_contents"] if isinstance(value, types.CellType) else slots
    found = {name: Location(value, (name,)).resolve() for name in names}
    return {name: field for name, field in found.items() if field is not ABSENT}
