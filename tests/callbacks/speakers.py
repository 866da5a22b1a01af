"""A callback and a model that cause events on cue."""

import threading

import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from torch.utils.data import DataLoader

from lightning_memguard.callbacks.base import GuardCallback
from lightning_memguard.reporting.tally import RecoveryTally, StepRecord


class Speaker(GuardCallback):
    """Emits the n-th `(kind, message)` after the n-th training batch."""

    def __init__(self, *script, rank=0, from_thread=False):
        super().__init__()
        self.script, self.rank, self.from_thread = script, rank, from_thread

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx >= len(self.script) or trainer.global_rank != self.rank:
            return
        if self.from_thread:
            thread = threading.Thread(target=self._emit, args=(trainer, *self.script[batch_idx]))
            thread.start()
            thread.join()
        else:
            self._emit(trainer, *self.script[batch_idx])


class OutOfMemory(BoringModel):
    """Has batches of 4 rows, and on one rank memory for only `rows` of them."""

    def __init__(self, rows, rank=0):
        super().__init__()
        self.rows, self.rank = rows, rank

    def train_dataloader(self):
        return DataLoader(torch.arange(24 * 32.0).reshape(24, 32) / 1000, batch_size=4)

    def training_step(self, batch, batch_idx):
        if len(batch) > self.rows and self.global_rank == self.rank:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return self(batch).square().mean()


class Recoverer(GuardCallback):
    """Counts each step as `script(stage, batch_idx)` says: `StepRecord`'s fields, or routine."""

    def __init__(self, script):
        super().__init__()
        self.script, self._tally = script, RecoveryTally()

    def count(self, stage, index, loader=0):
        if fields := self.script(stage, index):
            self._tally.add(StepRecord(stage=stage, loader=loader, **fields))
        else:
            self._tally.add_routine(stage)

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.count("train", batch_idx)

    def on_validation_batch_start(self, trainer, pl_module, batch, batch_idx, dataloader_idx=0):
        self.count("validate", batch_idx, dataloader_idx)


def split(rows, micro_batch_rows, **fields):
    """The fields of a step that ran as micro-batches."""
    parts = {"micro_batches": -(-rows // micro_batch_rows), "micro_batch_rows": micro_batch_rows}
    return {"methods": ["split"], "rows": rows, "splittable": True, **parts, **fields}
