"""Three families of model, each with a loader, and the peak of a real fit to compare with."""

import gc
from itertools import accumulate
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from lightning_memguard import preflight
from lightning_memguard.forecast import messages
from tests.support.trainers import quiet_trainer


class Task(pl.LightningModule):
    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("loss", loss, batch_size=1)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


class LanguageModel(Task):
    def __init__(self, width=32, vocabulary=1000):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        layers = (nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True) for _ in "ab")
        self.blocks = nn.Sequential(*layers)
        self.lm_head = nn.Linear(width, vocabulary, bias=False)

    def loss(self, tokens):
        logits = self.lm_head(self.blocks(self.embedding(tokens)))
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    @staticmethod
    def loader(rows, length=48):
        """Short texts, and one long one in the middle."""
        lengths = [length // 4] * (3 * rows)
        lengths[rows + rows // 2] = length
        texts = [torch.arange(1, each + 1) for each in lengths]
        return DataLoader(texts, rows, collate_fn=padded)


def padded(texts):
    return pad_sequence(texts, batch_first=True)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width))
            for _ in "ab"
        )

    def forward(self, x):
        return F.relu(x + self.second(F.relu(self.first(x), inplace=True)))


class ResNet(Task):
    def __init__(self, width=16):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, 10)

    def loss(self, batch):
        images, labels = batch
        return F.cross_entropy(self.head(self.blocks(self.stem(images)).mean((2, 3))), labels)

    @staticmethod
    def loader(rows, side=16):
        images = torch.randn(3 * rows, 3, side, side)
        return DataLoader(TensorDataset(images, torch.arange(3 * rows) % 10), rows, shuffle=True)


class Lstm(Task):
    def __init__(self, width=32, packed=False):
        super().__init__()
        self.packed = packed
        self.lstm = nn.LSTM(8, width, 2, batch_first=True)
        self.head = nn.Linear(width, 1)

    def loss(self, batch):
        series, lengths = batch
        if self.packed:
            series = pack_padded_sequence(series, lengths.cpu(), True, enforce_sorted=False)
        _, (state, _) = self.lstm(series)
        return self.head(state[-1]).square().mean()

    @staticmethod
    def loader(rows, length=12):
        lengths = torch.full((3 * rows,), length)
        return DataLoader(TensorDataset(torch.randn(3 * rows, length, 8), lengths), rows)


class Mlp(Task):
    def __init__(self, width=64):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width))

    def loss(self, batch):
        return self.net(batch).square().mean()

    @staticmethod
    def loader(rows, batches=3, whole=False):
        """`whole` spares the time of collating many rows."""
        if whole:
            return DataLoader(torch.ones(batches, rows, 8), batch_size=None)
        return DataLoader(torch.ones(batches * rows, 8), rows)


FAMILIES = [LanguageModel, ResNet, Lstm]


def with_estimate(*args, **kwargs):
    """The result of `preflight`, and the estimate that its table describes."""
    with mock.patch.object(messages, "verdict", wraps=messages.verdict) as verdict:
        return preflight(*args, **kwargs), verdict.call_args.args[0]


def peak_of_a_fit(model, *loaders, **options):
    """By the allocator's own figures, which shares nothing with the tracker."""
    trainer = quiet_trainer(**options)
    gc.collect()
    if trainer.strategy.root_device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        trainer.fit(model, *loaders)
        return torch.cuda.max_memory_allocated()
    weights = sum(each.nbytes for each in model.state_dict().values())
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        trainer.fit(model, *loaders)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return weights + max(accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
