"""Memory beside the loss in TensorBoard and a CSV file, and the run as one HTML page.

Needs `pip install tensorboard`. Afterwards, run `tensorboard --logdir logs`.
"""

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_memguard import MemGuard, load_run


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 1))

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        loss = nn.functional.mse_loss(self.net(inputs), targets)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main(folder="logs"):
    inputs = torch.randn(3200, 32)
    data = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True).sin()), batch_size=32)

    guard = MemGuard()
    trainer = pl.Trainer(
        callbacks=[guard],
        logger=[TensorBoardLogger(folder, name="tensorboard"), CSVLogger(folder, name="csv")],
        max_epochs=2,
        log_every_n_steps=10,
        devices=1,
        enable_checkpointing=False,
    )
    trainer.fit(Regression(), data)

    # The run files lie in the first logger's folder, and can be read while the run goes on.
    samples = load_run(trainer.logger.log_dir).samples
    print(samples[["step", "host_rss_mib", "micro_batch_rows"]].tail(3))
    print(f"Open {guard.report()}")


if __name__ == "__main__":
    main()
