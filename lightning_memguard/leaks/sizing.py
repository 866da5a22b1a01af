"""Adds up the memory that Python objects keep alive, in bounded time, changing nothing."""

import functools
import gc
import heapq
import io
import itertools
import mmap
import socket
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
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
_DEEPEST, _MOST_NAMED_KEYS = 24, 32
_MOST_VISITS = 40_000  # For one attribute, so that it cannot starve the others.
_MOST_NODES, _MOST_HOPS = 2_000, 100_000  # For one graph.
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
    """Measures objects in turn, without entering the ``skipped``. What they share counts once.

    It refers to what it has measured, so drop it after use. Use it under ``plain_tensors``.
    """

    def __init__(self, skipped: Iterable[object]) -> None:
        self.held: dict[ObjectPath, Held] = {}
        self._read = objects.AttributeReader()
        # The objects are kept so that a temporary's id cannot be used again.
        self._seen = {id(value): value for value in skipped}
        self._storages: set[int] = set()
        self._saved_fields: Callable[[type], list[str]] = functools.cache(graphs.saved_fields)
        self._total: defaultdict[str, float] = defaultdict(float)
        self._visits = 0

    def measure(self, path: ObjectPath, value: object) -> None:
        """Record in ``held`` what a value holds, and what its named parts do."""
        self._visits = _MOST_VISITS
        self._total.clear()
        self._named(path, value, 0, _SAMPLE)

    def _named(self, path: ObjectPath | None, value: Any, depth: int, sample: int) -> None:
        if self._visits <= 0 or id(type(value)) in _ATOMS or objects.length(value) == 0:
            return
        before = dict(self._total) if path else {}
        self._visit(path, value, depth, sample)
        if not path:
            return
        amounts = {key: total - before.get(key, 0) for key, total in self._total.items()}
        has_handles = amounts.get("descriptors") or amounts.get("children")
        if has_handles or amounts.get("host", 0) >= _NODE_BYTES:
            self.held[path] = _describe(path, value, amounts)

    def _visit(self, path: ObjectPath | None, value: Any, depth: int, sample: int) -> None:
        cls, total = type(value), self._total
        self._visits -= 1
        if id(cls) in _ATOMS:
            total["host"] += 24 * (cls is float)
        elif depth > _DEEPEST or not self._is_new(value):
            return
        elif cls is str or cls is bytes or cls is bytearray:
            total["host"] += sys.getsizeof(value)
        elif issubclass(cls, torch.Tensor):
            total["tensors"] += 1
            self._storage(value, is_kept=True)
            self._graph(graphs.node_of(value))
        elif issubclass(cls, np.ndarray):
            self._array(value, depth)
        elif issubclass(cls, objects.CONTAINERS):
            self._container(path, value, depth, sample)
        elif cls is mmap.mmap and not value.closed:
            total["shared"] += len(value)
            total["descriptors"] += 1
        elif cls is io.FileIO or cls is socket.socket:
            total["descriptors"] += not value.closed if cls is io.FileIO else value.fileno() >= 0
        elif cls is itertools.cycle:
            before = _bytes_in(total)
            self._instance(None, value, depth, sample)
            total["cycled"] += _bytes_in(total) - before
        elif not (issubclass(cls, _CODE) or objects.is_ours(objects.home(cls))):
            self._instance(None if _is_profiler(cls) else path, value, depth, sample)

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _instance(self, path: ObjectPath | None, value: Any, depth: int, sample: int) -> None:
        self._total["host"] += 64
        self._total["objects"] += 1
        self._total["children"] += issubclass(type(value), BaseProcess | Popen)
        for name, member in members(value, self._read).items():
            self._named(path and (*path, f".{name}"), member, depth + 1, sample)
        if self._visits > 0 and not issubclass(type(value), FunctionType | torch.nn.Module):
            # What has no name: a cell's content, the results in an `lru_cache`, a frame's locals.
            self._sampled(gc.get_referents(value), depth, sample)

    def _container(self, path: ObjectPath | None, value: Any, depth: int, sample: int) -> None:
        base = objects.container_type(value)
        self._total["host"] += base.__sizeof__(value)
        if base is dict and path and base.__len__(value) <= _MOST_NAMED_KEYS:
            for key, item in list(dict.items(value)):
                named = (*path, f"[{key!r}]") if type(key) is str and len(key) < 60 else None
                self._named(named, item, depth + 1, sample)
        else:
            self._sampled(value, depth, sample)

    def _sampled(self, container: Any, depth: int, sample: int) -> None:
        # What all entries share is counted for the first few, so extrapolate from the later ones.
        done, mark, length = 0, {}, objects.length(container) or 0
        for item in objects.entries(container, sample):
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
        if found is None or found[0] in self._storages or found[1].device.type == "meta":
            return
        identity, storage = found
        self._storages.add(identity)
        if is_kept:  # Its siblings may show the rest, as the rows of an unbound batch do.
            viewed = torch.numel(tensor) * torch.Tensor.element_size(tensor) * tensors_on(storage)
            self._total["unviewed"] += max(storage.nbytes() - viewed, 0)
        place = "device" if storage.device.type != "cpu" else "host"
        is_shared = place == "host" and storage.is_shared()
        self._total["shared" if is_shared else place] += storage.nbytes()
        self._total["descriptors"] += is_shared

    def _array(self, array: Any, depth: int) -> None:
        owner = vars(np.ndarray)["base"].__get__(array)
        self._total["arrays"] += not issubclass(type(owner), np.ndarray)
        if issubclass(type(owner), torch.Tensor):
            self._storage(owner)
        elif issubclass(type(owner), np.ndarray | mmap.mmap | bytes | bytearray):
            self._visit(None, owner, depth + 1, _INNER_SAMPLE)
        else:
            self._total["host"] += vars(np.ndarray)["nbytes"].__get__(array)

    def _graph(self, root: Any) -> None:
        """Measure an autograd graph's newest nodes, and extrapolate to the older ones."""
        if root is None or not self._is_new(root):
            return
        queue = [(-graphs.sequence_number(root), id(root), root)]
        mark, marked_age, count = dict(self._total), 0, 0
        while queue and (count := count + 1) <= _MOST_NODES:
            age, _, node = heapq.heappop(queue)
            if count > _MOST_NODES // 2 and not marked_age and -age != graphs.LEAF_AGE:
                mark, marked_age = dict(self._total), -age
            self._visits -= 1
            self._total["nodes"] += 1
            self._total["host"] += _NODE_BYTES
            for saved in graphs.saved_values(node, self._saved_fields(type(node))):
                if issubclass(type(saved), torch.Tensor):
                    self._storage(saved)  # type: ignore[arg-type]
            for child in filter(self._is_new, _children(node)):
                heapq.heappush(queue, (-graphs.sequence_number(child), id(child), child))
        ages = [-age for age, _, _ in queue if -age != graphs.LEAF_AGE]
        if ages and marked_age > max(ages):
            self._scale_up(mark, (max(ages) - self._oldest(root)) / (marked_age - max(ages)))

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
    homes = map(objects.home, objects.ancestors(cls))
    return any(home.endswith(".profilers.profiler") for home in homes)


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
