"""Cuts a micro-batch's padding down to its own longest row, as its collator would have."""

from collections.abc import Collection
from difflib import SequenceMatcher
from typing import Any

import torch
from torch import Tensor

from lightning_memguard.containers import Path, children, leaves, rebuild


def find_padded(batch: Any, rows: Collection[Path]) -> dict[Path, Path]:
    """For each field that is as wide as the largest of some lengths, the field of those lengths."""
    tensors = {
        path: leaf for path, leaf in leaves(batch) if path in rows and isinstance(leaf, Tensor)
    }
    widths = {
        path: int(field.max())
        for path, field in tensors.items()
        if field.ndim == 1 and field.dtype in (torch.int64, torch.int32)
    }
    padded = {}
    for path, field in tensors.items():
        matches = [of for of, width in widths.items() if field.ndim > 1 and width == field.shape[1]]
        if matches:
            # `encoder_lengths` goes with `encoder_target`, if `decoder_lengths` would fit too.
            alike = [SequenceMatcher(None, str(path), str(of)).ratio() for of in matches]
            padded[path] = matches[alike.index(max(alike))]
    return padded


def trim(batch: Any, padded: dict[Path, Path]) -> Any:
    """The batch without the columns that all of its rows pad."""
    fields = dict(leaves(batch))

    def visit(node: Any, path: Path) -> Any:
        if path in padded:
            return node[:, : int(fields[padded[path]].max())]
        items = children(node)
        if items is None:
            return node
        return rebuild(node, {key: visit(item, (*path, key)) for key, item in items.items()})

    return visit(batch, ())
