"""One long batch runs out of memory. MemGuard runs it as micro-batches, to the same weights.

The memory cap is real, and needs Linux. In your own run, the one line to add is `MemGuard()`.
"""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

from lightning_memguard import MemGuard
from lightning_memguard.probes.data_cap import host_cap, prepare_host


class Tagger(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(100, 1024), nn.GELU(), nn.Linear(1024, 5))

    def training_step(self, batch):
        tokens, tags = batch
        return nn.functional.cross_entropy(self.net(tokens).transpose(1, 2), tags, ignore_index=-1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def pad(rows):
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return tokens, torch.where(tokens > 0, tokens % 5, -1)


def train(*callbacks):
    torch.manual_seed(0)
    rows = [torch.randint(1, 100, (length,)) for length in torch.randint(10, 50, (160,)).tolist()]
    rows[100] = torch.randint(1, 100, (1000,))
    model = Tagger()
    trainer = pl.Trainer(
        callbacks=list(callbacks),
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(rows, batch_size=16, collate_fn=pad))
    return parameters_to_vector(model.parameters()).detach()


def main():
    prepare_host()
    expected = train()
    with host_cap(100 * 2**20):
        weights = train(MemGuard())
    print(f"Largest difference from the uncapped run: {(weights - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
