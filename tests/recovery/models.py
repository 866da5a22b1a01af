"""Small float64 models for the plain loop, deep enough for offloading to help."""

import torch
from torch import nn

from tests.support.steps import padded_data, token_mean

WIDTH = 16


def mlp(depth=5, middle=nn.Tanh):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(WIDTH, WIDTH), middle())))


class Deep(nn.Module):
    """Labels each of a row's five positions."""

    def __init__(self, loss=token_mean, body=mlp):
        super().__init__()
        self.first, self.body, self.last = nn.Linear(3, WIDTH), body(), nn.Linear(WIDTH, 4)
        self.loss = loss
        self.double()

    def forward(self, x):
        return self.last(self.body(self.first(x)))

    def training_step(self, batch, index):
        return self.loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.SGD(trainable, lr=0.05, momentum=0.9, weight_decay=0.01)
        return self.optimizer


def batches(count=2, rows=44, **options):
    x, y = padded_data(count * rows, **options).tensors
    return [list(batch) for batch in zip(x.split(rows), y.split(rows), strict=True)]


def assert_same_weights(limited, free):
    assert len(limited.states) == len(free.states), limited.results[-1].notes
    assert max(limited.gaps(free)) < 1e-10, limited.messages
    assert not limited.kinds & {"inexact_split", "unverified_split", "random_split", "amp_enabled"}


def was_split(run):
    return [result is not None and result.split is not None for result in run.results]
