"""The runs behind the stored checkpoints. A release starts them, and today's code resumes them.

Only public names are used, so that this file works with every release.
"""

import gc
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memguard import MemGuard, OOMRecovery
from tests.support import simulated_cuda
from tests.support.trainers import quiet_trainer

WIDTH = 8


class Blocks(pl.LightningModule):
    """Few weights and many activations."""

    def __init__(self, run):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(_block(run.normalized) for _ in range(6)))
        self.to(run.dtype)

    def training_step(self, batch, batch_idx):
        hidden = self.blocks(batch.flatten(0, 1))
        # Large enough to overflow in fp16, so that the scaler leaves its first scale.
        return 2 * (hidden.to(batch.dtype) - 1).square().sum(1).mean()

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


@dataclass(frozen=True)
class Run:
    """Two epochs of three batches. The checkpoint is from the end of the first, or its failure.

    Attributes:
        shapes: Each batch's rows and length.
        room_mib: The cap on the simulated device.
        normalized: Whether BatchNorm ties the rows together.
        has_bf16: Whether the device has it. Without it, recovery takes fp16.
    """

    guard: Callable
    room_mib: float
    shapes: tuple = ((8, 256),) * 3
    options: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float64
    normalized: bool = False
    has_bf16: bool = True

    def loader(self):
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
        batches = [draw(*shape, WIDTH).to(self.dtype) for shape in self.shapes]
        return DataLoader(batches, batch_size=None)

    def fit(self, *callbacks, ckpt_path=None, max_epochs=2, **options):
        model = Blocks(self)
        trainer = quiet_trainer(*callbacks, max_epochs=max_epochs, **options)
        trainer.fit(model, self.loader(), ckpt_path=ckpt_path)
        return model

    @contextmanager
    def on_its_device(self):
        gc.collect()
        memory = simulated_cuda.memory()
        with ExitStack() as stack:
            stack.enter_context(memory.capped(memory.used_bytes + self.room_mib * 2**20))
            if not self.has_bf16:
                stack.enter_context(mock.patch("torch.cuda.is_bf16_supported", return_value=False))
            yield


_ONE_LONG_ROW = {
    "shapes": ((1, 4096),) * 3,
    "options": {"recompute": False},
    "dtype": torch.float32,
}
RUNS = {
    "healthy": Run(bundled, room_mib=100),
    "split_alone": Run(alone, room_mib=2.5),
    "split_bundled": Run(bundled, room_mib=2.5),
    "recomputed": Run(bundled, room_mib=3.5, normalized=True),
    "bf16": Run(bundled, room_mib=3.5, **_ONE_LONG_ROW),
    "fp16": Run(alone, room_mib=3.5, has_bf16=False, **_ONE_LONG_ROW),
    "gave_up": Run(bundled, room_mib=2.5, shapes=((8, 256), (1, 16384), (8, 256))),
}
