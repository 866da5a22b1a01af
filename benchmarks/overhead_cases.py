"""The healthy runs on which MemGuard's cost is measured."""

import gc
import logging
import os
import socket
import tempfile
import warnings
from dataclasses import dataclass
from itertools import cycle, islice

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError

from lightning_memguard import MemGuard

VARIANTS = {
    "bare": list,
    "MemGuard": lambda: [MemGuard(summary=False)],
    "DeviceStatsMonitor": lambda: [DeviceStatsMonitor(cpu_stats=True)],
}


@dataclass(frozen=True)
class Case:
    name: str
    layers: int
    width: int
    rows: int
    steps: int = 200
    # MemGuard looks more often at first. Over a run of hours that does not count.
    warm_up: int = 100
    turn: int = 4
    logs: bool = True
    accumulate: int = 1
    workers: int = 0
    ranks: int = 1
    stateful: bool = False
    ragged: bool = False
    manual: bool = False
    # BatchNorm modules that run side by side, and tensors of 256 KiB that the step only reads.
    batch_norms: int = 0
    cached: int = 0
    # The step's length that the case stands for. Only cases that have one are counted.
    usual_s: float | None = None


CASES = [
    Case("100 tensors", 50, 64, 48, usual_s=0.01),
    Case("short step", 1, 16, 16, steps=1000, turn=25, logs=False, usual_s=0.001),
    Case("accumulation", 50, 64, 64, accumulate=2, usual_s=0.01),
    Case("DDP", 50, 64, 16, ranks=2, usual_s=0.01),
    Case("BatchNorm, dropout and a metric", 25, 64, 48, stateful=True, usual_s=0.01),
    Case("changing shapes", 50, 64, 48, ragged=True, usual_s=0.01),
    Case("manual optimization", 50, 64, 48, steps=1000, manual=True, usual_s=0.01),
    Case("1000 tensors", 500, 16, 16, steps=50, turn=1),
    Case("2,200 BatchNorm modules", 1, 16, 8, steps=10, warm_up=10, turn=1, batch_norms=2200),
    Case("a cache of 250 tensors", 1, 256, 256, steps=400, turn=10, cached=250),
    Case("2 workers", 50, 64, 48, workers=2),
    Case("20 workers", 50, 64, 48, workers=20),
]


def layer(case):
    extras = [nn.BatchNorm1d(case.width), nn.Dropout(0.1)] if case.stateful else []
    return [nn.Linear(case.width, case.width), *extras, nn.Tanh()]


class Model(pl.LightningModule):
    """Takes its turns by itself, so that the bare Trainer needs no callback."""

    def __init__(self, case, turns):
        super().__init__()
        torch.manual_seed(0)
        self.case, self.turns = case, turns
        self.automatic_optimization = not case.manual
        self.net = nn.Sequential(*(m for _ in range(case.layers) for m in layer(case)))
        if case.stateful:
            self.error = MeanAbsoluteError()
        if case.batch_norms:
            self.norms = nn.ModuleList(nn.BatchNorm1d(case.width) for _ in range(case.batch_norms))
        if case.cached:
            self.cache = {key: torch.randn(case.rows, case.width) for key in range(case.cached)}

    def on_train_batch_start(self, batch, batch_idx):
        step = batch_idx - self.case.warm_up
        if step >= 0 and step % self.case.turn == 0:
            self.turns.before(step, self.global_rank)

    def training_step(self, batch, batch_idx):
        output = self.net(batch[0])
        if self.case.batch_norms:
            output = torch.stack([norm(output) for norm in self.norms]).mean(0)
        if self.case.cached:
            output = output + self.cache[batch_idx % self.case.cached]
        loss = nn.functional.mse_loss(output, batch[1])
        if self.case.stateful:
            self.error.update(output.detach(), batch[1])
        if self.case.logs:
            self.log("loss", loss)
        if self.case.manual:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def fit(case, variant, turns, rank, port, accelerator):
    if case.ranks > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    model = Model(case, turns)
    sizes = range(case.rows - 8, case.rows + 9, 4) if case.ragged else [case.rows]
    batches = cycle([(torch.randn(n, case.width), torch.randn(n, case.width)) for n in sizes])
    data = DataLoader(
        [*islice(batches, case.warm_up + case.steps + 1)], None, num_workers=case.workers
    )
    with tempfile.TemporaryDirectory() as folder:
        pl.Trainer(
            accelerator=accelerator,
            devices=case.ranks,
            strategy="ddp" if case.ranks > 1 else "auto",
            use_distributed_sampler=False,
            callbacks=VARIANTS[variant](),
            logger=CSVLogger(folder),
            max_epochs=1,
            accumulate_grad_batches=case.accumulate,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(model, data)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def prepare():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    # Once glibc has freed a large block, as with any real model, it stops trimming the heap in each
    # step. Which variant pays for those page faults is chance.
    torch.empty(2**22)
    gc.freeze()
