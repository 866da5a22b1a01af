"""Only the batches that need it are split, and the micro-batch grows back."""

import math

import numpy as np
import pytest
import torch

from lightning_memguard import OOMRecovery
from lightning_memguard.recovery.sizes import SizeSearch
from tests.support.steps import Limit, Net, as_loader, fit

pytestmark = pytest.mark.slow


class Tokens(Limit):
    """Holds `tokens(step)` tokens with gradients."""

    def __init__(self, tokens):
        super().__init__()
        self.tokens, self.step = tokens, 0

    def __call__(self, hidden):
        self.rows = self.tokens(self.step) // hidden.shape[1]
        return super().__call__(hidden)


class Planned(Net):
    def training_step(self, batch, batch_idx):
        self.limit.step = batch_idx
        return self.limit(self.first.bias[0] * batch).mean()


def run(lengths, tokens, rows=16):
    limit = Tokens(tokens)
    fit(Planned(limit), as_loader([torch.ones(rows, n) for n in lengths]), OOMRecovery())
    return limit


@pytest.mark.parametrize(("seed", "tokens"), [(0, 1600), (1, 600)])
def test_log_normal_lengths_take_few_more_passes_than_the_fewest(seed, tokens):
    lengths = np.random.default_rng(seed).lognormal(4, 0.7, 500).clip(1, tokens).astype(int)
    fewest = sum(math.ceil(16 / (tokens // length)) for length in lengths)
    passes = len(run(lengths, lambda _: tokens).passes)
    print(f"{passes / fewest:.3f} times the fewest passes")
    assert fewest <= passes <= 1.10 * fewest


def test_the_micro_batch_grows_back_when_a_neighbour_leaves():
    limit = run([4] * 1000, lambda step: 8 if 100 <= step < 110 else 1000)
    print(f"{len(limit.passes)} passes")
    assert len(limit.passes) <= 1600
    assert limit.passes[-800:] == [16] * 800


def test_a_lasting_limit_is_rarely_tried_again():
    limit = run([4] * 1000, lambda _: 32)
    print(f"{limit.failures} failed attempts")
    assert limit.failures <= 15


@pytest.mark.parametrize("rows", [8, 32, 100, 256])
def test_no_lasting_limit_costs_more_than_fifteen_failures(rows):
    for most in range(max(1, rows // 16), rows):
        plan, failures = SizeSearch(), 0
        for _ in range(1000):
            size = math.ceil(rows / math.ceil(rows / max(1, int(plan.max_cost(rows)))))
            while size > most:
                plan.failed(size)
                failures, size = failures + 1, math.ceil(size / 2)
            plan.fitted(size, whole=size == rows)
        assert failures <= 15, most
