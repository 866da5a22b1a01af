"""What MemGuard costs a healthy run, against a bare Trainer and DeviceStatsMonitor.

A shared machine's speed drifts by far more than the cost. So the variants train at once, each in a
forked process, and take turns of a few steps. A round gives each variant's ratio to the bare
Trainer, and the table shows the mean of the rounds with its 95% interval. Time is each process's
CPU time, so its background threads count; on a GPU it is the wall time of its turns. Linux only.
"""

import argparse
import gc
import logging
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
import warnings
from dataclasses import dataclass

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError

from lightning_memguard import MemGuard

FORK = multiprocessing.get_context("fork")
# MemGuard looks more often at first. Over a run of hours that does not count.
WARM_UP = 100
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
    turn: int = 4
    logs: bool = True
    accumulate: int = 1
    workers: int = 0
    ranks: int = 1
    stateful: bool = False


CASES = [
    Case("100 tensors", 50, 64, 48),
    Case("short step", 1, 16, 16, steps=1000, turn=25, logs=False),
    Case("accumulation", 50, 64, 64, accumulate=2),
    Case("DDP", 50, 64, 16, ranks=2),
    Case("BatchNorm, dropout and a metric", 25, 64, 48, stateful=True),
    Case("1000 tensors", 500, 16, 16, steps=50, turn=1),
    Case("2 workers", 50, 64, 48, workers=2),
    Case("20 workers", 50, 64, 48, workers=20),
]


def layer(case):
    extras = [nn.BatchNorm1d(case.width), nn.Dropout(0.1)] if case.stateful else []
    return [nn.Linear(case.width, case.width), *extras, nn.Tanh()]


class Turns:
    """Lets one variant run at a time, and times it."""

    def __init__(self, case, accelerator, all_ready, mine, following):
        self.case, self.on_gpu = case, accelerator == "cuda"
        self.all_ready, self.mine, self.following = all_ready, mine, following
        self.first_cpu = self.start = self.wall = self.waited = self.seconds = 0.0
        # Work that goes by the clock would otherwise count the other variants' turns too.
        time.monotonic = lambda now=time.monotonic: now() - self.waited

    def before(self, step, rank):
        if self.on_gpu:
            torch.cuda.synchronize()
        end = time.perf_counter()
        if step:
            self.wall += end - self.start
            self.seconds = self.wall if self.on_gpu else time.process_time() - self.first_cpu
            self.following.release()
        else:
            if not self.on_gpu:
                cores = sorted(os.sched_getaffinity(0))
                os.sched_setaffinity(0, [cores[-1 - rank % len(cores)]])
            self.all_ready.wait(timeout=120)
        if not self.mine.acquire(timeout=120):
            raise TimeoutError("another variant has died")
        if step == self.case.steps:
            self.following.release()
            self.all_ready.wait(timeout=120)
        self.first_cpu = self.first_cpu or time.process_time()
        self.start = time.perf_counter()
        self.waited += self.start - end


class Model(pl.LightningModule):
    """Takes its turns by itself, so that the bare Trainer needs no callback."""

    def __init__(self, case, turns):
        super().__init__()
        torch.manual_seed(0)
        self.case, self.turns = case, turns
        self.net = nn.Sequential(*(m for _ in range(case.layers) for m in layer(case)))
        if case.stateful:
            self.error = MeanAbsoluteError()

    def on_train_batch_start(self, batch, batch_idx):
        step = batch_idx - WARM_UP
        if step >= 0 and step % self.case.turn == 0:
            self.turns.before(step, self.global_rank)

    def training_step(self, batch, batch_idx):
        output = self.net(batch[0])
        loss = nn.functional.mse_loss(output, batch[1])
        if self.case.stateful:
            self.error.update(output.detach(), batch[1])
        if self.case.logs:
            self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def train(case, variant, rank, port, signals, accelerator, results):
    if case.ranks > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    model = Model(case, Turns(case, accelerator, *signals))
    batch = torch.randn(case.rows, case.width), torch.randn(case.rows, case.width)
    data = DataLoader([batch] * (WARM_UP + case.steps + 1), None, num_workers=case.workers)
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
    if rank == 0:
        results.put((variant, model.turns.seconds / case.steps))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def one_round(case, order, accelerator):
    """Each variant's seconds a step."""
    results, ports, processes = FORK.Queue(), [free_port() for _ in order], []
    for rank in range(case.ranks):
        turns = [FORK.Semaphore(index == 0) for index in range(len(order))]
        all_ready = FORK.Barrier(len(order))
        for index, variant in enumerate(order):
            signals = all_ready, turns[index], turns[(index + 1) % len(order)]
            args = (case, variant, rank, ports[index], signals, accelerator, results)
            processes.append(FORK.Process(target=train, args=args))
            processes[-1].start()
    for process in processes:
        process.join()
    return dict(results.get(timeout=1) for _ in order)


def table_row(case, count, accelerator):
    names = list(VARIANTS)
    orders = [names[n % len(names) :] + names[: n % len(names)] for n in range(count)]
    rounds = [one_round(case, order, accelerator) for order in orders]
    cells = [case.name, f"{statistics.median(r['bare'] for r in rounds) * 1e3:.1f} ms"]
    for name in names[1:]:
        ratios = [seconds[name] / seconds["bare"] for seconds in rounds]
        error = 2 * statistics.stdev(ratios) / count**0.5
        cells.append(f"{statistics.mean(ratios):.3f} ± {error:.3f}")
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--accelerator", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--case", action="append", choices=[case.name for case in CASES])
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    gc.freeze()
    print(f"| Case | Bare step | {' | '.join(list(VARIANTS)[1:])} |\n|---|---|---|---|", flush=True)
    for case in CASES:
        if case.name in (options.case or [case.name]):
            print(table_row(case, options.rounds, options.accelerator), flush=True)


if __name__ == "__main__":
    main()
