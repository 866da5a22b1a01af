"""What MemGuard costs a healthy run, against a bare Trainer and DeviceStatsMonitor.

Short fits of each variant alternate in one process. Each round gives a ratio to that round's bare
fit, and the table shows their median with its 95% interval. Time is the process's CPU time, so
background threads count; on a GPU it is wall time.
"""

import argparse
import gc
import logging
import os
import random
import socket
import statistics
import tempfile
import time
import warnings
from dataclasses import dataclass

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_memguard import MemGuard

WARM_UP = 10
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
    steps: int = 100
    accumulate: int = 1
    workers: int = 0
    devices: int = 1


CASES = [
    Case("100 tensors", 50, 64, 128),
    Case("short step", 2, 16, 16, steps=500),
    Case("accumulation", 50, 64, 192, accumulate=2),
    Case("1000 tensors", 500, 16, 16, steps=50),
    Case("2 workers", 50, 64, 128, workers=2),
    Case("20 workers", 50, 64, 128, workers=20),
    Case("DDP", 50, 64, 128, devices=2),
]


class Model(pl.LightningModule):
    """Times its own steps, so that the bare Trainer needs no callback."""

    def __init__(self, case):
        super().__init__()
        layers = [(nn.Linear(case.width, case.width), nn.Tanh()) for _ in range(case.layers)]
        self.net = nn.Sequential(*(module for pair in layers for module in pair))
        self.last_step, self.start, self.seconds = WARM_UP + case.steps, 0.0, 0.0

    def clock(self):
        if self.device.type == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == WARM_UP:
            self.start = self.clock()
        elif batch_idx == self.last_step:
            self.seconds = self.clock() - self.start

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def seconds_per_step(case, model, callbacks, accelerator):
    batch = torch.randn(case.rows, case.width), torch.randn(case.rows, case.width)
    batches = [batch] * (WARM_UP + case.steps + 1)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            accelerator=accelerator,
            devices=case.devices,
            strategy="ddp" if case.devices > 1 else "auto",
            use_distributed_sampler=False,
            callbacks=callbacks,
            logger=CSVLogger(folder),
            max_epochs=1,
            accumulate_grad_batches=case.accumulate,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        gc.collect()
        trainer.fit(model, DataLoader(batches, batch_size=None, num_workers=case.workers))
    return model.seconds / case.steps


def median_with_interval(values):
    medians = np.median(np.random.default_rng(0).choice(values, (2000, len(values))), axis=1)
    low, high = np.percentile(medians, [2.5, 97.5])
    return f"{statistics.median(values):.3f} ({low:.3f} to {high:.3f})"


def measure(case, rounds, accelerator):
    """One row of the table."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    model, order, times = Model(case), random.Random(0), {name: [] for name in VARIANTS}
    gc.freeze()
    for _ in range(rounds):
        for name in order.sample(list(VARIANTS), len(VARIANTS)):
            times[name].append(seconds_per_step(case, model, VARIANTS[name](), accelerator))
    bare = np.array(times.pop("bare"))
    ratios = [median_with_interval(np.array(seconds) / bare) for seconds in times.values()]
    return f"| {case.name} | {np.median(bare) * 1e3:.1f} ms | {' | '.join(ratios)} |"


def measure_rank(rank, port, case, rounds):
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(case.devices),
    )
    row = measure(case, rounds, "cpu")
    if rank == 0:
        print(row, flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--accelerator", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--case", action="append", choices=[case.name for case in CASES])
    options = parser.parse_args(arguments)
    print(f"| Case | Bare step | {' | '.join(list(VARIANTS)[1:])} |\n|---|---|---|---|")
    for case in CASES:
        if options.case and case.name not in options.case:
            continue
        if case.devices == 1:
            print(measure(case, options.rounds, options.accelerator), flush=True)
        elif options.accelerator == "cpu":
            with socket.create_server(("127.0.0.1", 0)) as server:
                port = server.getsockname()[1]
            torch.multiprocessing.spawn(measure_rank, (port, case, options.rounds), case.devices)


if __name__ == "__main__":
    main()
