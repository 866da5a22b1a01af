"""A small model for every stage, and a callback that stands for the package's others."""

import threading

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from lightning_memguard.callbacks.base import GuardCallback


class Steps:
    """Logs `loss` on each step, `epoch_loss` on each epoch, and `score` after an evaluation."""

    def __init__(self, net=None):
        super().__init__()
        self.net = torch.nn.Linear(4, 4) if net is None else net

    def training_step(self, batch, batch_idx):
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        self.log("epoch_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("score", self.net(batch).mean())

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Model(Steps, pl.LightningModule):
    pass


def loader(batches, width=4, **options):
    return DataLoader(torch.ones(2 * batches, width), batch_size=2, **options)


class Reporter(GuardCallback):
    """Halves its micro-batch at batch 2, and reports that from a thread on one rank."""

    MESSAGE = "out of memory in <module> *forward*.\nRan it as 2 pieces."

    def __init__(self, rank=0):
        super().__init__()
        self.rank, self.rows = rank, 8

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 2 and trainer.global_rank == self.rank:
            self.rows //= 2
            thread = threading.Thread(target=self._emit, args=(trainer, "stall", self.MESSAGE))
            thread.start()
            thread.join()

    def _gauges(self):
        return {"micro_batch_rows": self.rows, "amp_flag": 0}
