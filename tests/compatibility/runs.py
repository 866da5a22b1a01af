"""The runs behind the stored checkpoints. A release starts them, and today's code resumes them.

Only public names are used, so that this file works with every release.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memguard import HostGuard, MemGuard, OOMRecovery
from tests.support.memory_limit import LimitedSteps
from tests.support.trainers import quiet_trainer

WIDTH = 8


class Blocks(pl.LightningModule):
    """Few weights and many activations."""

    def __init__(self, run):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(_block(run.normalized) for _ in range(6)))
        self.to(run.dtype)
        if run.compiled:
            self.compile(backend="aot_eager")

    def forward(self, rows):
        return self.blocks(rows)

    def training_step(self, batch, batch_idx):
        hidden = self(batch.flatten(0, 1))
        # Large enough to overflow in fp16, so that the scaler leaves its first scale.
        return 2 * (hidden.to(batch.dtype) - 1).square().sum(1).mean()

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.005, momentum=0.9)


def _block(normalized):
    middle = [nn.BatchNorm1d(2 * WIDTH)] if normalized else []
    return nn.Sequential(
        nn.Linear(WIDTH, 2 * WIDTH), *middle, nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
    )


def alone(**options):
    return OOMRecovery(**options)


def bundled(**options):
    return MemGuard(recovery=OOMRecovery(**options), stall=False, summary=False)


def short_of_host_memory():
    return HostGuard(limit="64MiB", stop=True)


@dataclass(frozen=True)
class Run:
    """Two epochs of three batches. The checkpoint is from the end of the first, or its failure.

    Attributes:
        shapes: Each batch's rows and length.
        limit_mib: What a step may allocate.
        normalized: Whether BatchNorm ties the rows together.
        has_bf16: Whether the device has it. Without it, recovery takes fp16.
    """

    guard: Callable
    limit_mib: float
    shapes: tuple = ((8, 256),) * 3
    options: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float64
    normalized: bool = False
    has_bf16: bool = True
    compiled: bool = False
    validation_shapes: tuple = ()

    def loader(self, shapes):
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
        batches = [draw(*shape, WIDTH).to(self.dtype) for shape in shapes]
        return DataLoader(batches, batch_size=None)

    def fit(self, *callbacks, ckpt_path=None, max_epochs=2, **options):
        model = Blocks(self)
        trainer = quiet_trainer(*callbacks, max_epochs=max_epochs, **options)
        validation = self.loader(self.validation_shapes) if self.validation_shapes else None
        trainer.fit(model, self.loader(self.shapes), validation, ckpt_path=ckpt_path)
        return model

    def limit(self):
        return LimitedSteps(self.limit_mib * 2**20)


_ONE_LONG_ROW = {
    "shapes": ((1, 4096),) * 3,
    "options": {"recompute": False, "offload": False},
    "dtype": torch.float32,
}
_ONE_HUGE_BATCH = ((8, 256), (1, 16384), (8, 256))
_NO_FALLBACK = {"recompute": False, "offload": False, "amp": False}
RUNS = {
    "healthy": Run(bundled, limit_mib=100),
    "split_alone": Run(alone, limit_mib=2.5),
    "split_bundled": Run(bundled, limit_mib=2.5),
    "recomputed": Run(bundled, limit_mib=3.5, normalized=True),
    "bf16": Run(bundled, limit_mib=3.5, **_ONE_LONG_ROW),
    "fp16": Run(alone, limit_mib=3.5, has_bf16=False, **_ONE_LONG_ROW),
    "gave_up": Run(bundled, 2.5, _ONE_HUGE_BATCH, _NO_FALLBACK),
    "skipped": Run(bundled, 2.5, _ONE_HUGE_BATCH, {**_NO_FALLBACK, "max_skipped_batches": 2}),
    "validation_split": Run(bundled, limit_mib=2.5, validation_shapes=((32, 256),)),
    "offloaded": Run(bundled, limit_mib=3.5, normalized=True, options={"recompute": False}),
    "uncompiled": Run(bundled, 3.5, normalized=True, compiled=True, options={"recompute": False}),
    "host_pressure": Run(short_of_host_memory, limit_mib=100),
}
RELEASES = sorted((Path(__file__).parent / "releases").iterdir())
