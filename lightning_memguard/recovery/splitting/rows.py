"""Finds the rows of a batch, or refuses to guess."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_memguard.containers import Path, children, format_path, leaves, rebuild
from lightning_memguard.recovery.batch import Array, cost_of, holds_tensors

# Fields that point into other fields, as in batches of graphs and of packed sequences.
_INDEX_FIELDS = ("edge_index", "cu_seq", "offsets", "senders", "batch_idx", "batch_ind")


class UnsplittableError(Exception):
    """A batch cannot be split safely. The message says why."""


@dataclass(frozen=True)
class Rows:
    """How many rows a batch has, and which of its fields hold them.

    Attributes:
        count: The rows.
        paths: The fields with an entry for each.
        unsliced: The name of the largest array that is passed on whole, if there is one.
    """

    count: int
    paths: frozenset[Path]
    unsliced: str | None

    def take(self, node: Any, start: int, stop: int, path: Path = ()) -> Any:
        """Slice the fields that hold rows, and pass the others on whole."""
        if path in self.paths:
            if isinstance(node, Array):
                return node[start:stop]
            if is_graph_batch(node):
                return _take_graphs(node, start, stop)
            if _is_table(node):
                return node.iloc[start:stop]
            return rebuild(node, dict(enumerate(node[start:stop])))
        items = children(node)
        if items is None:
            return node
        return rebuild(
            node, {key: self.take(item, start, stop, (*path, key)) for key, item in items.items()}
        )


def find_rows(batch: Any, expected: int | None, *, is_collated: bool = False) -> Rows:
    """Find the batch dimension.

    Args:
        batch: What the step gets.
        expected: The loader's batch size, if it is known and this batch is full.
        is_collated: Whether ``default_collate`` made it, which never makes a list of rows' tensors.

    Raises:
        UnsplittableError: If the batch dimension is unclear.
    """
    if graphs := [leaf for _, leaf in leaves(batch) if is_graph_batch(leaf)]:
        expected = graphs[0].num_graphs
    count = _count_rows(batch, expected)
    fields = _fields(batch, (), count)
    sliced = {path: field for path, field in fields.items() if _length(field) == count}
    if not sliced:
        raise UnsplittableError("its fields do not agree on the number of rows")
    bulk = max(map(cost_of, sliced.values()))
    for path, field in fields.items():
        _check(path, field, count, path in sliced, bulk, expected)
    has_array = any(isinstance(field, Array) for field in sliced.values())
    paths = set(sliced)
    for path, field in sliced.items():
        if not isinstance(field, list | tuple) or _lead(field) != count:
            continue
        if is_collated:
            paths = paths - {path} | {found for found, _ in leaves(field, path)}
        elif has_array and count > 1:
            raise UnsplittableError(
                f"{format_path('batch', path)} could be a list of rows or of fields"
            )
    whole = max(fields.keys() - sliced.keys(), key=lambda path: cost_of(fields[path]), default=None)
    return Rows(count, frozenset(paths), None if whole is None else format_path("batch", whole))


def _fields(node: Any, path: Path, rows: int | None) -> dict[Path, Any]:
    """The arrays and the lists that may hold one entry a row."""
    name = format_path("batch", path)
    if isinstance(node, PackedSequence):
        raise UnsplittableError(f"{name} is a packed sequence")
    if isinstance(node, Tensor) and (node.layout != torch.strided or node.is_nested):
        raise UnsplittableError(f"{name} is a sparse or nested tensor")
    if isinstance(node, Array):
        if path and any(word in str(path[-1]) for word in _INDEX_FIELDS):
            raise UnsplittableError(f"{name} points into other fields")
        return {path: node} if node.ndim else {}
    items = children(node)
    if items is None:
        if is_graph_batch(node) or _is_table(node):
            return {path: node}
        # An object without tensors is metadata, such as the names of columns.
        if holds_tensors(node):
            raise UnsplittableError(f"{name} is a {type(node).__name__}, whose layout is unknown")
        return {}
    if _is_list_of_rows(node, path, rows):
        return {path: node}
    return {
        found: field
        for key, item in items.items()
        for found, field in _fields(item, (*path, key), rows).items()
    }


def _is_table(node: Any) -> bool:
    """Whether it is a pandas DataFrame or Series."""
    return hasattr(type(node), "iloc")


def _length(field: Any) -> int:
    return int(field.num_graphs) if is_graph_batch(field) else len(field)


def _is_list_of_rows(node: Any, path: Path, rows: int | None) -> bool:
    if not isinstance(node, list | tuple) or hasattr(node, "_fields") or not node:
        return False
    if len({_kind(item) for item in node if item is not None}) > 1:
        return False
    lead = _lead(node)
    if not path:
        # A top-level [x, y] is no batch of two.
        texts = all(isinstance(item, str) for item in node)
        return texts or (len(node) == rows and lead != rows and not _holds_lists(node, rows))
    if rows is not None:
        return len(node) == rows
    return lead is None and all(item is not None for item in node)


def _holds_lists(node: Any, rows: int | None) -> bool:
    """Whether each entry is itself a list of ``rows`` entries, as in ``(images, targets)``."""
    return all(isinstance(item, list | tuple) and len(item) == rows for item in node)


def _kind(item: Any) -> Any:
    if isinstance(item, Array):
        return item.ndim, item.dtype
    if isinstance(item, int | float):
        return float
    if isinstance(item, list | tuple):
        return type(item), frozenset(map(_kind, item))
    return type(item), frozenset(children(item) or ())


def _lead(node: Any) -> int | None:
    """The first dimension, if all the arrays in a container have the same."""
    arrays = [leaf for _, leaf in leaves(node) if isinstance(leaf, Array)]
    leads = {len(array) if array.ndim else None for array in arrays}
    return leads.pop() if len(leads) == 1 else None


def _count_rows(batch: Any, expected: int | None) -> int:
    if expected is not None and expected in map(_length, _fields(batch, (), expected).values()):
        return expected
    fields = _fields(batch, (), None)
    if not fields:
        raise UnsplittableError("it holds no tensor or list of rows")
    # In a list of images of one size the channels look like rows, but a ragged list settles it.
    for length in (len(field) for field in fields.values() if isinstance(field, list | tuple)):
        if set(map(_length, _fields(batch, (), length).values())) == {length}:
            return length
    votes = Counter(map(_length, fields.values()))

    def support(length: int) -> tuple[int, int]:
        arrays = [f for f in fields.values() if isinstance(f, Array) and len(f) == length]
        return votes[length], sum(map(cost_of, arrays))

    best = max(votes, key=support)
    rivals = {length for length in votes if length != best and votes[length] == votes[best]}
    for path, field in fields.items():
        if _length(field) == best and _second(field) in rivals:
            raise UnsplittableError(f"{format_path('batch', path)} may be time-first")
    return best


def _second(field: Any) -> int | None:
    return field.shape[1] if isinstance(field, Array) and field.ndim > 1 else None


def _check(
    path: Path, field: Any, rows: int, sliced: bool, bulk: int, expected: int | None
) -> None:
    """Refuse the layouts in which a slice of the first dimension is no set of examples."""
    name, second = format_path("batch", path), _second(field)
    if is_graph_batch(field) and not sliced:
        raise UnsplittableError(f"{name} has another number of graphs than the rest has rows")
    if sliced:
        if expected is not None and rows != expected and second == expected:
            raise UnsplittableError(f"{name} is time-first")
    elif second == rows and rows > 1 and cost_of(field) > bulk:
        raise UnsplittableError(f"{name} has its rows in its second dimension")
    elif expected != rows and cost_of(field) > 16 * bulk:
        raise UnsplittableError(
            f"{name}, by far its largest field, has another length than the rest"
        )
    elif second is not None and len(field) == 2 and "int" in str(field.dtype) and field.ndim == 2:
        raise UnsplittableError(f"{name} looks like the edges of a graph")


def is_graph_batch(node: object) -> bool:
    """Whether it is a ``torch_geometric.data.Batch``, or has that interface."""
    kind = type(node)
    return all(hasattr(kind, name) for name in ("from_data_list", "get_example", "num_graphs"))


def _take_graphs(batch: Any, start: int, stop: int) -> Any:
    """The batch that a loader would have made of some of its graphs."""
    graphs = [batch.get_example(index) for index in range(start, stop)]
    # For each key in the loader's `follow_batch`, the batch has a `<key>_ptr`.
    keys = batch.keys()
    followed = [key for key in keys if f"{key}_ptr" in keys]
    # The batch's class is made on the fly, from `Batch` and the class of its graphs.
    base = [kind for kind in type(batch).__mro__ if "from_data_list" in vars(kind)][-1]
    return base.from_data_list(graphs, follow_batch=followed)  # type: ignore[attr-defined]
