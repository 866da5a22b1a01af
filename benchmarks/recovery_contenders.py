"""The ways to fine-tune a language model that benchmarks/recovery.py compares.

Each takes a `Job`, trains its model, and returns a few words on how that went.
"""

import gc
from collections import Counter
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import BatchSizeFinder
from torch.utils.data import DataLoader

from lightning_memguard import MemGuard

ROWS = 8


@dataclass
class Job:
    model: torch.nn.Module
    initial: dict
    rows: list
    collate: Any
    folder: str
    trainer: pl.Trainer | None = None

    def fit(self, module, *callbacks):
        self.trainer = pl.Trainer(
            callbacks=list(callbacks),
            accelerator="cpu",
            max_epochs=1,
            default_root_dir=self.folder,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        self.trainer.fit(module)


class FineTune(pl.LightningModule):
    def __init__(self, job, batch_size=ROWS):
        super().__init__()
        self.model, self.batch_size = job.model, batch_size
        self.rows, self.collate = job.rows, job.collate

    def training_step(self, batch):
        return self.model(**batch).loss

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=self.batch_size, collate_fn=self.collate)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)


class SplitByHand(FineTune):
    """The loop that a retry library needs: manual optimization, with weights by tokens.

    `retrying` wraps a function of (rows in a micro-batch, batch) into a function of the batch.
    """

    def __init__(self, job, retrying):
        super().__init__(job)
        self.automatic_optimization = False
        self.accumulate = retrying(self.in_micro_batches)
        self.last_size = None

    def in_micro_batches(self, batch_size, batch):
        self.last_size = batch_size
        self.zero_grad()
        counts = (batch["labels"][:, 1:] != -100).sum(1)
        for start in range(0, ROWS, batch_size):
            rows = slice(start, start + batch_size)
            loss = self.model(**{name: value[rows] for name, value in batch.items()}).loss
            self.manual_backward(loss * counts[rows].sum() / counts.sum())

    def training_step(self, batch):
        self.accumulate(batch)
        self.optimizers().step()


def plain(job):
    job.fit(FineTune(job))
    return "finishes"


def memguard(job):
    guard = MemGuard(summary=False)
    job.fit(FineTune(job), guard)
    kinds = Counter(event.kind for event in guard.events)
    return ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "no event"


def batch_size_finder(job):
    module = FineTune(job)
    job.fit(module, BatchSizeFinder())
    return f"batch {ROWS} becomes {module.batch_size}"


def accelerate(job):
    from accelerate.utils import find_executable_batch_size

    sizes = []

    @find_executable_batch_size(starting_batch_size=ROWS)
    def fit(batch_size):
        if sizes:
            # The last attempt's optimizer state would take this one's memory.
            job.trainer = None
            gc.collect()
            job.model.zero_grad()
            job.model.load_state_dict(job.initial)
        sizes.append(batch_size)
        job.fit(FineTune(job, batch_size))

    fit()
    return f"{len(sizes) - 1} restarts, batch {ROWS} becomes {sizes[-1]}"


def toma(job):
    from toma import toma

    return split_by_hand(job, toma.batch(initial_batchsize=ROWS))


def torch_max_mem(job):
    from torch_max_mem import api

    # It knows only the wording that the CPU allocator has on Windows.
    api.ADDITIONAL_OOM_ERROR_INFIXES.add("DefaultCPUAllocator: can't allocate memory")

    def retrying(in_micro_batches):
        @api.maximize_memory_utilization(q=1, safe_devices=["cpu"])
        def accumulate(batch, batch_size=ROWS):
            in_micro_batches(batch_size, batch)

        return accumulate

    return split_by_hand(job, retrying)


def split_by_hand(job, retrying):
    module = SplitByHand(job, retrying)
    job.fit(module)
    return f"hand-written loop, ends on micro-batches of {module.last_size}"


def pairs_by_hand(job):
    """The least memory that micro-batches of two rows can take."""
    return split_by_hand(job, lambda in_micro_batches: lambda batch: in_micro_batches(2, batch))


def pairs_by_memguard(job):
    """MemGuard, led to the same micro-batches by errors that come before any memory is taken.

    A real failure would fill the cap, and so hide what recovery itself adds. One more error strikes
    in the middle of the second one's backward pass, where the gradients are partly written.
    """
    passes = []

    def refuse_large(module, args, kwargs):
        rows, length = kwargs["input_ids"].shape
        if rows > 2 and length == max(map(len, job.rows)):
            raise torch.OutOfMemoryError("out of memory (simulated)")

    def interrupt(gradient):
        passes.append(job.trainer.global_step)
        if passes.count(job.trainer.global_step) == 2:
            raise torch.OutOfMemoryError("out of memory (simulated)")

    def arm(module, args, output):
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(interrupt)

    job.model.register_forward_pre_hook(refuse_large, with_kwargs=True)
    job.model.transformer.h[0].ln_1.register_forward_hook(arm)
    return memguard(job)
