"""What it costs a healthy run that its first steps are observed for side effects.

A narrow GPT-2 of 12 layers has the real one's operators and objects, which are what that cost
depends on. It trains with and without MemGuard in turn, and each step's CPU time is taken.
"""

import logging
import statistics
import tempfile
import time
import warnings

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from lightning_memguard import MemGuard

ROUNDS, STEPS = 5, 8


class LanguageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = GPT2LMHeadModel(GPT2Config(vocab_size=1000, n_embd=48, n_layer=12))

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Clock(pl.Callback):
    def __init__(self):
        self.seconds = []

    def on_train_batch_start(self, *_):
        self.start = time.process_time()

    def on_train_batch_end(self, *_):
        self.seconds.append(time.process_time() - self.start)


def step_seconds(*callbacks):
    with tempfile.TemporaryDirectory() as folder:
        pl.Trainer(
            callbacks=[clock := Clock(), *callbacks],
            accelerator="cpu",
            max_epochs=1,
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        ).fit(LanguageModel(), DataLoader(torch.randint(1000, (2 * STEPS, 16)), 2))
    return clock.seconds


def main():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    step_seconds()  # Warm-up
    totals = []
    for _ in range(ROUNDS):
        bare, guarded = step_seconds(), step_seconds(MemGuard(summary=False))
        added = [ours - theirs for ours, theirs in zip(guarded, bare, strict=True)]
        totals.append(sum(added))
        print("added to each step, in ms:", *(f"{1000 * each:4.0f}" for each in added))
    print(f"{statistics.median(totals):.2f} s in all ({min(totals):.2f} to {max(totals):.2f})")


if __name__ == "__main__":
    main()
