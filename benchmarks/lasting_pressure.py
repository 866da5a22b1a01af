"""What it costs to split every batch, against gradient accumulation written by hand.

A small GPT-2 trains on padded batches of 16 rows under a real cap that holds 4. MemGuard finds
that size by itself, and its failures and checks count. The two run in turn, each in a process of
its own with one thread, and are compared by CPU time. Linux only.
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from lightning_memguard import MemGuard
from lightning_memguard.probes.data_cap import host_cap, prepare_host

ROWS, FITTING_ROWS, TOKENS, WORDS = 16, 4, 128, 1000
HEADROOM_MIB = 100


class Automatic(pl.LightningModule):
    def __init__(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        torch.manual_seed(0)
        dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
        config = GPT2Config(vocab_size=WORDS, n_embd=128, n_layer=6, n_head=4, **dropout)
        self.model = GPT2LMHeadModel(config)

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class ByHand(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        counts = (batch["labels"][:, 1:] != -100).sum(1)
        for start in range(0, ROWS, FITTING_ROWS):
            rows = slice(start, start + FITTING_ROWS)
            loss = self.model(**{name: field[rows] for name, field in batch.items()}).loss
            self.manual_backward(loss * counts[rows].sum() / counts.sum())
        self.optimizers().step()


def padded_batch():
    ids = torch.randint(WORDS, (ROWS, TOKENS))
    mask = torch.arange(TOKENS) < torch.randint(TOKENS // 2, TOKENS, (ROWS, 1))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def train(is_guarded, steps):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    prepare_host()
    module, guard = Automatic() if is_guarded else ByHand(), MemGuard(verbose=False)
    data = DataLoader([padded_batch() for _ in range(steps)], batch_size=None)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            callbacks=[guard] * is_guarded,
            accelerator="cpu",
            max_epochs=1,
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        start = time.process_time()
        with host_cap(HEADROOM_MIB * 2**20) if is_guarded else contextlib.nullcontext():
            trainer.fit(module, data)
        return time.process_time() - start, [event.message for event in guard.events]


def run(is_guarded, steps):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, is_guarded, steps).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
    ratios = []
    for _ in range(options.rounds):
        (by_hand, _), (guarded, events) = run(False, options.steps), run(True, options.steps)
        ratios.append(guarded / by_hand)
        print(f"by hand {by_hand:.1f} s, MemGuard {guarded:.1f} s", *events, sep="\n  ", flush=True)
    print(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
