"""A module whose hyperparameters hold its callbacks, so that its checkpoints pickle them."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from lightning_memguard import HostGuard, LeakDetector, MemGuard, OOMRecovery, StallWatchdog
from tests.support.trainers import quiet_trainer

HEARD = []


def hear(event):
    HEARD.append(event.kind)


class Labelled(OOMRecovery):
    def __init__(self, label, **options):
        super().__init__(**options)
        self._label = label


def guard():
    return MemGuard(
        recovery=Labelled("mine", min_micro_batch=2, offload=False),
        leaks=LeakDetector(min_growth="4MiB", patience=40),
        host=HostGuard(limit="1TiB", reduce_workers=False),
        stall=StallWatchdog(timeout=600),
        on_event=hear,
        summary=False,
    )


class Leaky(pl.LightningModule):
    """Has memory for two rows, and keeps half a MiB of each batch."""

    def __init__(self, guard):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.weight, self.kept = torch.nn.Parameter(torch.ones(3).double()), []

    def configure_callbacks(self):
        return self.hparams.guard or []

    def training_step(self, batch):
        if self.hparams.guard and len(batch) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return (batch @ self.weight - 1).square().mean()

    def on_train_batch_end(self, *_):
        self.kept.append(torch.ones(2**17))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


def fit(module, epochs, **options):
    rows = torch.linspace(-1, 1, 480 * 3).double().view(-1, 3)
    trainer = quiet_trainer(accelerator="cpu", max_epochs=epochs, default_root_dir=".")
    trainer.fit(module, DataLoader(rows, batch_size=4), **options)
    return trainer
