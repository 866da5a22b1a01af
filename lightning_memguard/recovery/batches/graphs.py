"""Splits PyTorch Geometric's batches by graph, without importing that library."""

from typing import Any


def is_graph_batch(node: object) -> bool:
    """Whether it is a ``torch_geometric.data.Batch``, or has that interface."""
    kind = type(node)
    return all(hasattr(kind, name) for name in ("from_data_list", "get_example", "num_graphs"))


def take_graphs(batch: Any, start: int, stop: int) -> Any:
    """The batch that a loader would have made of some of its graphs."""
    graphs = [batch.get_example(index) for index in range(start, stop)]
    # For each key in the loader's `follow_batch`, the batch has a `<key>_ptr`.
    keys = batch.keys()
    followed = [key for key in keys if f"{key}_ptr" in keys]
    # The batch's class is made on the fly, from `Batch` and the class of its graphs.
    base = [kind for kind in type(batch).__mro__ if "from_data_list" in vars(kind)][-1]
    return base.from_data_list(graphs, follow_batch=followed)  # type: ignore[attr-defined]
