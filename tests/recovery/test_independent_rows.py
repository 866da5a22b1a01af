"""Independent rows are split, with no warning, and end on the free run's weights."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from lightning_memguard.recovery.splitting.check import SplitCheck
from tests.recovery.models import Deep, assert_same_weights, batches, mlp, was_split
from tests.support.losses import LOSSES
from tests.support.plain_loop import compare_loops
from tests.support.steps import token_mean


@pytest.mark.parametrize("loss", LOSSES)
def test_every_kind_of_loss(loss):
    limited, free = compare_loops(partial(Deep, LOSSES[loss]), batches(4), accumulate=2, share=0.7)
    assert_same_weights(limited, free)
    assert was_split(limited) == [False, True, True, True]
    assert "The update is unchanged." in limited.said("oom_recovered")


class GradientPenalty(Deep):
    def training_step(self, batch, index):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        return slope.square().mean()


class Spectral(Deep):
    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.spectral_norm(self.first)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


class Reversed(Deep):
    def forward(self, x):
        return self.last(Reversal.apply(self.body(self.first(x))))


class Teacher(Deep):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(3, 4).double().requires_grad_(False)

    def training_step(self, batch, index):
        self.teacher.weight.data.lerp_(self.first.weight.data[:4], 0.1)
        return token_mean(self(batch[0]) + self.teacher(batch[0]), batch[1])


class Scheduled(Deep):
    def configure_optimizers(self):
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(super().configure_optimizers(), 0.5)
        return self.optimizer

    def training_step(self, batch, index):
        self.schedule.step()
        return super().training_step(batch, index)


class TrimsToLongest(Deep):
    """Takes the padded width to be that of its longest row."""

    def training_step(self, batch, index):
        x, _, lengths = batch
        mask = torch.arange(int(lengths.max()), device=x.device) < lengths[:, None]
        return (self(x)[..., 0] * mask).sum(1).square().mean()


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("make", [GradientPenalty, Reversed])
@pytest.mark.parametrize("start", [1, 2])
def test_ways_to_train(make, start):
    limited, free = compare_loops(make, batches(4), start=start)
    assert_same_weights(limited, free)
    assert was_split(limited) == [index >= start for index in range(4)], limited.messages


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("make", "name"), [(Spectral, "_u"), (Teacher, "self.teacher.weight"), (Scheduled, "self.")]
)
def test_a_step_that_changes_state_runs_whole_and_the_state_is_named(make, name):
    limited, free = compare_loops(make, batches(4), start=2)
    assert (max(limited.gaps(free)), any(was_split(limited))) == (0, False)
    assert name in limited.said("oom_recovered")


def test_a_step_that_raises_on_a_micro_batch_runs_whole():
    lengths = torch.tensor([5] + [3] * 43)
    limited, free = compare_loops(TrimsToLongest, [[*batch, lengths] for batch in batches()])
    assert_same_weights(limited, free)
    assert not any(was_split(limited))


def test_dropout_gives_other_draws_and_says_so():
    limited, _ = compare_loops(
        partial(Deep, body=partial(mlp, middle=nn.Dropout)), batches(), start=1
    )
    assert limited.kinds == {"oom_recovered", "random_split"}
    assert "same distribution" in limited.said("oom_recovered")


def test_any_other_draw_runs_whole_and_keeps_its_values():
    class Noisy(Deep):
        def forward(self, x):
            return super().forward(x + torch.randn_like(x))

    limited, free = compare_loops(Noisy, batches(3), start=1)
    assert max(limited.gaps(free)) == 0


@pytest.mark.parametrize(
    ("read", "checks"),
    [
        (lambda mask: False, 1),
        (lambda mask: mask.sum() == mask.numel(), 1),
        (lambda mask: mask.sum() > 0, 1),
        # A whole batch can pass this threshold where none of its micro-batches does.
        (lambda mask: mask.sum() > 10_000, 6),
    ],
    ids=["nothing", "all", "any", "a threshold"],
)
def test_one_check_serves_all_batches_unless_a_total_steers_the_step(read, checks, monkeypatch):
    class Reads(Deep):
        def training_step(self, batch, index):
            bool(read(batch[0] > 0))
            return super().training_step(batch, index)

    compare = mock.create_autospec(SplitCheck.compare, side_effect=SplitCheck.compare)
    monkeypatch.setattr(SplitCheck, "compare", compare)
    limited, free = compare_loops(Reads, batches(7), share=0.7, start=1)
    assert_same_weights(limited, free)
    assert (sum(was_split(limited)), compare.call_count) == (6, checks)
