"""MemGuard names a leak: outputs that are kept for the end of the epoch, and never cleared."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from lightning_memguard import MemGuard


class Autoencoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = torch.nn.Linear(8, 2048), torch.nn.Linear(2048, 8)
        self.codes = []

    def training_step(self, batch):
        code = self.encode(batch).relu()
        self.codes.append(code.detach())
        return torch.nn.functional.mse_loss(self.decode(code), batch)

    def on_train_epoch_end(self):
        self.log("mean_code", torch.stack([code.mean() for code in self.codes]).mean())
        # The fix: self.codes.clear()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def main():
    guard = MemGuard()
    trainer = pl.Trainer(
        callbacks=[guard],
        devices=1,
        max_epochs=4,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Autoencoder(), DataLoader(torch.randn(6400, 8), batch_size=64))
    assert any("Autoencoder.codes" in event.message for event in guard.events)


if __name__ == "__main__":
    main()
