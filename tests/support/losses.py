"""Losses over independent rows, as people write them. Each takes logits and padded labels."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.steps import masked_mean, token_losses, token_mean

CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 3.0, 0.5], dtype=torch.float64)
LOSSES = {
    "mean": lambda z, y: F.mse_loss(z, torch.ones_like(z)),
    "sum": partial(token_mean, reduction="sum"),
    "sum over a constant": lambda z, y: token_mean(z, y, reduction="sum") / 50,
    "sum over rows": lambda z, y: token_mean(z, y, reduction="sum") / len(y),
    "mean times rows": lambda z, y: z.square().mean() * len(y),
    "ignore_index": token_mean,
    "ignore_index in two dimensions": lambda z, y: nn.CrossEntropyLoss()(z.transpose(1, 2), y),
    "class weights": lambda z, y: token_mean(z, y, weight=CLASS_WEIGHTS.to(z.device)),
    "label smoothing": partial(token_mean, label_smoothing=0.1),
    "masked by hand": lambda z, y: masked_mean(token_losses(z, y), y >= 0),
    "masked, as a number": lambda z, y: masked_mean(token_losses(z, y), y >= 0, torch.Tensor.item),
    "masked, by reciprocal": lambda z, y: token_losses(z, y).sum() * (1 / (y >= 0).double().sum()),
    "masked before the sum": lambda z, y: (token_losses(z, y) / (y >= 0).sum()).sum(),
    "selected": lambda z, y: token_losses(z, y)[y >= 0].mean(),
    "a mean of each row": lambda z, y: torch.stack([*map(F.cross_entropy, z, y)]).mean(),
    "negative factor": lambda z, y: -0.5 * z.sigmoid().mean() + z.square().mean() / -4,
    "a Dice loss for each row": lambda z, y: (z.sum((1, 2)) / z.exp().sum((1, 2))).mean(),
    "under a clamp that never bites": lambda z, y: token_mean(z, y).clamp(max=100),
    "two heads": lambda z, y: torch.stack([token_mean(z, y), token_mean(-z, y)]).mean(),
}
