"""Records the same buffers step after step, without finding them anew."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_memguard._compat.modules import buffers_of
from lightning_memguard.recovery.rollback.changes import ABSENT
from lightning_memguard.recovery.rollback.snapshot import Snapshot
from lightning_memguard.recovery.rollback.tracked_modules import TrackedModule


class LayerSnapshot(Snapshot):
    """Of torch's own layers, such as BatchNorm, which as a rule edit their buffers in place."""

    def __init__(self, holders: Iterable[TrackedModule], large: set[str]) -> None:
        super().__init__(holders, large)
        groups = [[tensor for _, tensor, _ in group] for group in self._copied.values()]
        self._tensors = [tensor for group in groups for tensor in group]
        self._addresses = [*map(Tensor.data_ptr, self._tensors)]
        self._views: list[list[Tensor]] | None = None
        # Of TorchScript's tables there are only copies, which would not show a new tensor.
        is_live = all(table is buffers_of(place[0].module) for place, table, _ in self._tables)
        if is_live and not self._watched and all(map(Tensor.is_contiguous, self._tensors)):
            self._views = [[tensor.detach().view(-1) for tensor in group] for group in groups]

    def retake(self) -> bool:
        """Copy the buffers as they are now, unless they are no longer the same tensors."""
        if self._views is None or [*map(Tensor.data_ptr, self._tensors)] != self._addresses:
            return False
        for _, table, before in self._tables:
            if len(table) != len(before):
                return False
            for key, value in before.items():
                if table.get(key, ABSENT) is not value:
                    return False
        for views, flat in zip(self._views, self._copies, strict=True):
            torch.cat(views, out=flat)
        return True
