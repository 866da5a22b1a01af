"""Adds up the memory that Python objects keep alive, in bounded time, changing nothing."""

import gc
import heapq
import io
import itertools
import mmap
import socket
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from subprocess import Popen
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric

from lightning_memguard._compat import graphs
from lightning_memguard._compat.running_loop import HYPERPARAMETER_ATTRIBUTES
from lightning_memguard._compat.storages import tensors_on
from lightning_memguard.leaks import objects

ObjectPath = tuple[str, ...]

_ATOMS = frozenset(map(id, (int, float, bool, complex, type(None))))
_CODE = (type, ModuleType, CodeType)
_DEEPEST = 24
_MOST_VISITS = 40_000  # For one attribute, so that it cannot starve the others.
_MOST_NODES = 2_000  # For one graph.
_MOST_HOPS = 100_000
_MOST_NAMED_KEYS = 32
_SAMPLE, _INNER_SAMPLE, _UNSCALED = 256, 24, 4
_NODE_BYTES = 512  # Roughly, for an autograd node or a tensor without its data.


@dataclass(frozen=True)
class Held:
    """What one object keeps alive.

    Attributes:
        amounts: Bytes under ``host``, ``device`` and ``shared``. Of those, ``unviewed`` are kept by
            slices beyond their own elements, and ``cycled`` by ``itertools.cycle``. Counts under
            ``descriptors``, ``children`` (processes), ``tensors``, ``arrays``, ``nodes`` (of
            graphs), ``figures`` and ``objects``. A large container or graph is sampled.
        kind: ``tensor``, ``metric``, ``figures``, ``predictions``, ``cache``, ``cycle``,
            ``hyperparameters``, ``profiler``, ``dict`` or ``other``.
        fill: For a bounded ``deque`` or ``lru_cache``, how full it is, from 0 to 1.
    """

    amounts: dict[str, float]
    kind: str = "other"
    fill: float | None = None


class ObjectSizer:
    """Measures objects in turn. What several of them share counts for the first.

    It refers to what it has measured, so drop it after use. Use it under ``plain_tensors``.

    Args:
        skipped: Objects not to enter, such as those that are measured under a name of their own.
    """

    def __init__(self, skipped: Iterable[object]) -> None:
        self.held: dict[ObjectPath, Held] = {}
        self.attributes = objects.AttributeReader()
        # The objects are kept so that a temporary's id cannot be used again.
        self._seen = {id(value): value for value in skipped}
        self._storages: set[int] = set()
        self._saved_fields: dict[type, list[str]] = {}
        self._total: defaultdict[str, float] = defaultdict(float)
        self._visits = 0

    def measure(self, path: ObjectPath, value: object) -> None:
        """Record in ``held`` what a value holds, and what its named parts do."""
        self._visits = _MOST_VISITS
        self._total.clear()
        self._named(path, value, 0, _SAMPLE)

    def _named(self, path: ObjectPath | None, value: Any, depth: int, sample: int) -> None:
        if path is None:
            return self._visit(None, value, depth, sample)
        base = objects.container_type(value)
        if id(type(value)) in _ATOMS or (base is not None and not base.__len__(value)):
            return None
        before = dict(self._total)
        self._visit(path, value, depth, sample)
        amounts = {key: total - before.get(key, 0) for key, total in self._total.items()}
        has_handles = amounts.get("descriptors") or amounts.get("children")
        if has_handles or amounts.get("host", 0) >= _NODE_BYTES:
            self.held[path] = _describe(path, value, amounts)
        return None

    def _visit(self, path: ObjectPath | None, value: Any, depth: int, sample: int) -> None:
        cls, total = type(value), self._total
        self._visits -= 1
        if id(cls) in _ATOMS:
            total["host"] += 24 * (cls is float)
            return
        if id(value) in self._seen or depth > _DEEPEST:
            return
        self._seen[id(value)] = value
        if cls is str or cls is bytes or cls is bytearray:
            total["host"] += sys.getsizeof(value)
        elif issubclass(cls, torch.Tensor):
            total["tensors"] += 1
            self._storage(value, is_kept=True)
            self._graph(graphs.node_of(value))
        elif issubclass(cls, np.ndarray):
            total["arrays"] += 1
            self._array(value, depth)
        elif (base := objects.container_type(value)) is not None:
            self._container(path, value, base, depth, sample)
        elif cls is mmap.mmap and not value.closed:
            total["shared"] += len(value)
            total["descriptors"] += 1
        elif (cls is io.FileIO and not value.closed) or (
            cls is socket.socket and value.fileno() >= 0
        ):
            total["descriptors"] += 1
        elif cls is itertools.cycle:
            before = _bytes_in(total)
            self._instance(None, value, depth, sample)
            total["cycled"] += _bytes_in(total) - before
        elif not (issubclass(cls, _CODE) or objects.is_ours(objects.home(cls))):
            self._instance(None if _is_profiler(cls) else path, value, depth, sample)

    def _instance(self, path: ObjectPath | None, value: Any, depth: int, sample: int) -> None:
        self._total["host"] += 64
        self._total["objects"] += 1
        if issubclass(type(value), BaseProcess | Popen):
            self._total["children"] += 1
        attributes = members(value, self.attributes)
        for name, member in attributes.items():
            if self._visits <= 0:
                return
            self._named(path and (*path, f".{name}"), member, depth + 1, sample)
        if type(value) is not FunctionType and not issubclass(type(value), torch.nn.Module):
            # What has no name: a cell's content, the results in an `lru_cache`, a frame's locals.
            rest = gc.get_referents(value)
            self._sampled(objects.entries(rest, sample), len(rest), depth)

    def _container(
        self, path: ObjectPath | None, value: Any, base: Any, depth: int, sample: int
    ) -> None:
        length = base.__len__(value)
        self._total["host"] += base.__sizeof__(value)
        if base is dict and path and length <= _MOST_NAMED_KEYS:
            for key, item in list(dict.items(value)):
                if self._visits > 0:
                    named = (*path, f"[{key!r}]") if type(key) is str and len(key) < 60 else None
                    self._named(named, item, depth + 1, sample)
        else:
            self._sampled(objects.entries(value, sample), length, depth)

    def _sampled(self, items: list[Any], length: int, depth: int) -> None:
        # What all entries share is counted for the first few, so extrapolate from the later ones.
        done, mark = 0, {}
        for item in items:
            if done == _UNSCALED:
                mark = dict(self._total)
            self._visit(None, item, depth + 1, _INNER_SAMPLE)
            done += 1
            if self._visits <= 0 and (done > _UNSCALED or depth > 0):
                break
        if _UNSCALED < done < length:
            self._scale_up(mark, (length - done) / (done - _UNSCALED))

    def _scale_up(self, mark: dict[str, float], factor: float) -> None:
        for key, total in self._total.items():
            self._total[key] = total + (total - mark.get(key, 0)) * factor

    def _storage(self, tensor: torch.Tensor, *, is_kept: bool = False) -> None:
        """Count a tensor's storage. ``is_kept`` says that the user holds it, not a graph."""
        self._total["host"] += _NODE_BYTES
        found = graphs.storage_of(tensor)
        if found is None or found[0] in self._storages:
            return
        identity, storage = found
        self._storages.add(identity)
        if is_kept and storage.device.type != "meta":
            # Its siblings may show the rest, as the rows of an unbound batch do.
            viewed = torch.numel(tensor) * torch.Tensor.element_size(tensor) * tensors_on(storage)
            self._total["unviewed"] += max(storage.nbytes() - viewed, 0)
        if storage.device.type == "cpu" and storage.is_shared():
            self._total["shared"] += storage.nbytes()
            self._total["descriptors"] += 1
        elif storage.device.type != "meta":
            self._total["host" if storage.device.type == "cpu" else "device"] += storage.nbytes()

    def _array(self, array: Any, depth: int) -> None:
        fields = np.ndarray.__dict__
        owner = fields["base"].__get__(array)
        if issubclass(type(owner), torch.Tensor):
            self._storage(owner)
        elif issubclass(type(owner), np.ndarray):
            if id(owner) not in self._seen:
                self._seen[id(owner)] = owner
                self._array(owner, depth)
        elif issubclass(type(owner), mmap.mmap | bytes | bytearray):
            self._visit(None, owner, depth + 1, _INNER_SAMPLE)
        else:
            self._total["host"] += fields["nbytes"].__get__(array)

    def _graph(self, root: Any) -> None:
        """Measure an autograd graph's newest nodes, and extrapolate to the older ones."""
        if root is None or id(root) in self._seen:
            return
        self._seen[id(root)] = root
        queue = [(-graphs.sequence_number(root), id(root), root)]
        mark: dict[str, float] = {}
        marked_age = 0
        for count in range(_MOST_NODES):
            if not queue:
                return
            age, _, node = heapq.heappop(queue)
            if count >= _MOST_NODES // 2 and not mark and -age != graphs.LEAF_AGE:
                mark, marked_age = dict(self._total), -age
            self._node(node)
            for child in _children(node):
                if id(child) not in self._seen:
                    self._seen[id(child)] = child
                    heapq.heappush(queue, (-graphs.sequence_number(child), id(child), child))
        ages = [-age for age, _, _ in queue if -age != graphs.LEAF_AGE]
        if ages and marked_age > max(ages):
            self._scale_up(mark, (max(ages) - self._oldest(root)) / (marked_age - max(ages)))

    def _node(self, node: Any) -> None:
        self._visits -= 1
        self._total["nodes"] += 1
        self._total["host"] += _NODE_BYTES
        if type(node) not in self._saved_fields:
            self._saved_fields[type(node)] = graphs.saved_fields(type(node))
        for saved in graphs.saved_values(node, self._saved_fields[type(node)]):
            if issubclass(type(saved), torch.Tensor):
                self._storage(saved)  # type: ignore[arg-type]

    def _oldest(self, node: Any) -> int:
        for _ in range(_MOST_HOPS):
            self._visits -= 1
            child = min(_children(node), key=graphs.sequence_number, default=None)
            if child is None or graphs.sequence_number(child) == graphs.LEAF_AGE:
                break
            node = child
        return graphs.sequence_number(node)


def members(value: object, read: objects.AttributeReader) -> dict[str, Any]:
    """An object's attributes, with a module's children, parameters and buffers among them."""
    attributes = read(value)
    if not issubclass(type(value), torch.nn.Module):
        return attributes
    tables = [attributes.pop(name, None) for name in sorted(graphs.MODULE_TABLES)]
    listed = [list(dict.items(table)) for table in tables if issubclass(type(table), dict)]
    return dict(item for items in listed for item in items) | attributes


def _children(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def _bytes_in(amounts: Mapping[str, float]) -> float:
    return sum(amounts.get(key, 0) for key in ("host", "device", "shared"))


def _is_profiler(cls: type) -> bool:
    # By name, since each of Lightning's two namespaces has a class of its own.
    return any(
        objects.home(base).endswith(".profilers.profiler") for base in objects.ancestors(cls)
    )


def _describe(path: ObjectPath, value: Any, amounts: dict[str, float]) -> Held:
    cls: Any = type(value)
    if amounts.get("cycled", 0) > _bytes_in(amounts) / 2:
        return Held(amounts, "cycle")
    if any(part[1:] in HYPERPARAMETER_ATTRIBUTES for part in path):
        return Held(amounts, "hyperparameters")
    if _is_profiler(cls):
        return Held(amounts, "profiler")
    if issubclass(cls, deque) and (bound := deque.maxlen.__get__(value)):
        return Held(amounts, fill=deque.__len__(value) / bound)
    if cls is objects.CACHED_FUNCTION:
        cache = cls.cache_info(value)
        fill = cache.currsize / cache.maxsize if cache.maxsize and cache.currsize else None
        return Held(amounts, "cache", fill)
    if any(base is Metric for base in objects.ancestors(cls)):
        return Held(amounts, "metric")
    if issubclass(cls, torch.Tensor):
        return Held(amounts, "tensor")
    return Held(amounts, "dict" if issubclass(cls, dict) else "other")
