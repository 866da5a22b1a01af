"""Common architectures, written as their users write them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from lightning_memguard.cli.demo_model import paragraphs
from tests.end_to_end.capped import Trained, assert_same, compare, needs_cap

pytestmark = needs_cap


def conv_norm(inputs, outputs, size, stride=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, size, stride=1):
        super().__init__()
        self.first, self.second = (
            conv_norm(inputs, outputs, size, stride),
            conv_norm(outputs, outputs, 1),
        )
        self.shortcut = conv_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.second(self.relu(self.first(x)))
        out += self.shortcut(x)
        return self.relu(out)


class ResNet(Trained):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv_norm(3, 4, 3), nn.ReLU(inplace=True))
        # Mostly 1 x 1 kernels: wider ones are slow in float64, and save the same activations.
        self.layer1 = nn.Sequential(*(BasicBlock(4, 4, 1) for _ in range(24)))
        self.layer2 = nn.Sequential(BasicBlock(4, 8, 3, 2), BasicBlock(8, 8, 3))
        self.fc = nn.Linear(8, 10)

    def training_step(self, batch):
        images, labels = batch
        features = self.layer2(self.layer1(self.stem(images))).mean((2, 3))
        loss = F.cross_entropy(self.fc(features), labels)
        self.log("loss", loss, on_epoch=True)
        return loss


def resnet():
    data = TensorDataset(torch.randn(32, 3, 32, 32).double(), torch.randint(10, (32,)))
    return ResNet().double(), DataLoader(data, batch_size=30), None


def test_a_resnet_keeps_its_weights_and_running_statistics():
    found = compare(resnet, headroom_mib=72)
    assert_same(found)
    assert "BatchNorm (stem.0.1)" in found.said("oom_recovered")


class CharacterLSTM(Trained):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(128, 16), nn.Linear(32, 1024)
        self.lstm = nn.LSTM(16, 32, num_layers=2, batch_first=True)

    def training_step(self, batch):
        text, lengths = batch
        inputs = self.embed(text[:, :-1])
        packed = pack_padded_sequence(inputs, lengths - 1, batch_first=True, enforce_sorted=False)
        hidden, _ = pad_packed_sequence(self.lstm(packed)[0], True, total_length=inputs.shape[1])
        loss = F.cross_entropy(self.head(hidden).transpose(1, 2), text[:, 1:], ignore_index=0)
        self.log("loss", loss, on_epoch=True)
        return loss


def pad(texts):
    rows = [torch.tensor(list(text.encode("ascii", "replace"))) for text in texts]
    return pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])


def lstm():
    texts = [text[: 10 + row % 30] for row, text in enumerate(paragraphs(40, 200)[:69])]
    texts[30] = paragraphs(300, 2000)[0][:300]
    return CharacterLSTM().double(), DataLoader(texts, batch_size=23, collate_fn=pad), None


def test_an_lstm_on_packed_rows():
    found = compare(lstm, headroom_mib=80)
    assert_same(found)
    assert "weighted by their" in found.said("oom_recovered")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 8))

    def forward(self, x):
        return x + self.mlp(x)


class Contrastive(Trained):
    """InfoNCE between two views: every other row of the batch is a negative."""

    def __init__(self, blocks, log_scale):
        super().__init__()
        self.encoder = nn.Sequential(*(Residual() for _ in range(blocks)))
        self.log_scale = nn.Parameter(torch.tensor(log_scale))

    def training_step(self, batch):
        left, right = (F.normalize(self.encoder(view).mean(1)) for view in batch)
        loss = F.cross_entropy(left @ right.T * self.log_scale.exp(), torch.arange(len(left)))
        self.log("loss", loss, on_epoch=True)
        return loss


def contrastive(blocks, log_scale=1.0):
    points = torch.randn(64, 400 // blocks, 8).double()
    data = TensorDataset(points, points + torch.randn_like(points))
    return Contrastive(blocks, log_scale).double(), DataLoader(data, batch_size=32), None


@pytest.mark.parametrize(("blocks", "log_scale"), [(1, 1.0), (8, -12.0)])
def test_a_contrastive_model_keeps_its_negatives(blocks, log_scale):
    """On uniform logits the loss of four rows is log 4, which is also the sum of two pairs'."""
    found = compare(partial(contrastive, blocks, log_scale), headroom_mib=72)
    assert_same(found)
    assert "in-batch negatives" in found.said("oom_recovered")
