"""Rows, pieces and whole batches in which the loss has nothing to count."""

from functools import partial

import pytest
import torch
from torch import nn

from lightning_memguard import OOMRecovery
from tests.support.steps import (
    Limit,
    Net,
    as_loader,
    assert_exact,
    assert_exact_under_cap,
    assert_refused,
    compare,
    kinds,
    loader,
    masked_mean,
    token_losses,
    token_mean,
)
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.slow

FINITE_LOSSES = [
    lambda z, y: masked_mean(token_losses(z, y), y >= 0, lambda n: n.clamp(min=1)),
    lambda z, y: masked_mean(token_losses(z, y), y >= 0, lambda n: max(n.item(), 1)),
    lambda z, y: token_mean(z, y) if (y >= 0).any() else z.sum() * 0,
]


def by_hand(z, y):
    return masked_mean(token_losses(z, y), y >= 0)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("loss", [token_mean, by_hand, *FINITE_LOSSES])
def test_a_piece_with_no_target_adds_nothing(loss, rows, accumulate):
    data = loader(empty_rows=True)
    assert_exact(partial(Net, loss=loss), Limit(rows), data, accumulate_grad_batches=accumulate)


class Routed(Net):
    """Marked rows pass through an expert of their own."""

    def __init__(self, limit, loss=token_mean):
        super().__init__(limit, loss)
        self.expert = nn.Linear(3, 3).double()

    def training_step(self, batch, batch_idx):
        x, y, marked = batch
        if marked.any():
            x = x.index_put((marked,), self.route(x[marked]))
        return self.loss(self(x), y)

    def route(self, x):
        return self.expert(x)


class RoutedSparsely(Routed):
    """Its optimizer refuses a dense gradient."""

    def __init__(self, limit):
        super().__init__(limit)
        self.expert = nn.Embedding(2, 3).double()

    def route(self, x):
        return x + nn.functional.embedding((x[..., 0] > 0).long(), self.expert.weight, sparse=True)

    def configure_optimizers(self):
        return torch.optim.SparseAdam(self.expert.parameters())


def routed_batches(routes=True):
    """The second half of each batch has no targets. Odd batches route two of its rows."""
    batches = []
    for index, (x, y) in enumerate(loader(4, 12)):
        y[6:] = -100
        marked = torch.isin(torch.arange(12), torch.tensor([7, 10]))
        batches.append((x, y, marked & bool(routes and index % 2)))
    return as_loader(batches)


@pytest.mark.parametrize("make", [Routed, partial(Routed, loss=by_hand), RoutedSparsely])
@pytest.mark.parametrize("loss_weight", [None, lambda batch: (batch[1] >= 0).sum()])
def test_a_parameter_that_only_rows_without_targets_reach_still_decays(make, loss_weight):
    guard = OOMRecovery(loss_weight=loss_weight)
    assert_exact_under_cap(make, routed_batches(), guard=guard, max_epochs=2)
    guard, *_ = compare(make, Limit(3), routed_batches(), OOMRecovery(loss_weight=loss_weight))
    assert kinds(guard)["unverified_split"] == 1


@pytest.mark.parametrize(("phase", "accumulate"), [("forward", 1), ("backward", 2)])
@pytest.mark.parametrize("empty", [0, 2])
@pytest.mark.parametrize("loss", [token_mean, *FINITE_LOSSES])
def test_a_whole_batch_without_targets_takes_its_step(loss, empty, phase, accumulate):
    batches = list(loader())
    batches[empty][1].fill_(-100)
    make, data = partial(Net, loss=loss), as_loader(batches)
    assert_exact(make, Limit(3, phase), data, accumulate_grad_batches=accumulate)


ZEROS = {
    "a sum times zero": lambda z, y: z.sum() * 0,
    "a sum of zeros": lambda z, y: (z * 0).sum(),
    "a sum over nothing": lambda z, y: z[y >= 0].sum(),
    "a new tensor": lambda z, y: z.new_zeros(()).requires_grad_(),
}


def returning_early(loss, zero):
    return lambda z, y: loss(z, y) if (y >= 0).any() else zero(z, y)


def without_targets_in(rows):
    batches = list(loader(4, 12))
    for _, y in batches:
        y[rows] = -100
    return as_loader(batches)


def labelled_but_for(rows):
    """All other rows are unpadded, so that they look alike."""
    batches = [(x, y.clamp(min=0)) for x, y in loader(4, 12)]
    for _, y in batches:
        y[rows] = -100
    return as_loader(batches)


@pytest.mark.parametrize("zero", ZEROS)
@pytest.mark.parametrize("loss", [token_mean, partial(token_mean, reduction="sum")])
@pytest.mark.parametrize("rows", [slice(3, 6), slice(0, 6)])
def test_a_mean_and_a_sum_are_told_apart_where_some_rows_lack_targets(rows, loss, zero):
    make = partial(Net, loss=returning_early(loss, ZEROS[zero]))
    guard, *_ = assert_exact(make, Limit(3), without_targets_in(rows))
    assert set(kinds(guard)) == {"oom_recovered"}


class Validated(Net):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(self(batch[0]), batch[1]), batch_size=len(batch[1]))


def test_the_same_for_a_logged_mean():
    loss, data = returning_early(token_mean, ZEROS["a sum times zero"]), without_targets_in([3, 4])
    (free,) = quiet_trainer().validate(Validated(loss=loss), data)
    model = Validated(Limit(without_grad=6), loss)
    (split,) = quiet_trainer(OOMRecovery()).validate(model, data)
    assert model.limit.failures
    assert split == pytest.approx(free, rel=1e-6)


def test_a_first_batch_of_zeros_leaves_no_guess_behind():
    batches = list(loader(3, 12))
    batches[0][1].fill_(-100)
    make = partial(Net, loss=returning_early(token_mean, ZEROS["a sum of zeros"]))
    assert_exact(make, Limit(1, without_grad=1), as_loader(batches))


def test_a_later_batch_without_targets_takes_its_step_under_a_mean_by_hand():
    batches = list(loader())
    batches[2][1].fill_(-100)
    assert_exact(partial(Net, loss=by_hand), Limit(3), as_loader(batches))


def test_a_count_is_recognised_by_its_reciprocal_without_a_check():
    make = partial(Net, loss=lambda z, y: token_losses(z, y).sum() * (1 / (y >= 0).double().sum()))
    assert_exact(make, Limit(1, without_grad=1))


def test_a_parameter_that_a_new_zero_may_hide():
    make = partial(Routed, loss=returning_early(token_mean, ZEROS["a new tensor"]))
    assert_exact_under_cap(make, routed_batches(), max_epochs=2)
    assert kinds(compare(make, Limit(3), routed_batches())[0])["unverified_split"] == 1


class ZeroOfAll(Net):
    """As is usual under DDP, its zero reaches every parameter, even one that is never used."""

    def __init__(self, limit):
        super().__init__(
            limit,
            returning_early(token_mean, lambda *_: sum(map(torch.sum, self.parameters())) * 0),
        )
        self.unused = nn.Linear(4, 4).double()


@pytest.mark.parametrize("loss_weight", [None, lambda batch: (batch[1] >= 0).sum()])
def test_a_parameter_that_only_an_early_zero_reaches_is_left_alone(loss_weight):
    data = without_targets_in(slice(6, 12))
    assert_exact_under_cap(ZeroOfAll, data, guard=OOMRecovery(loss_weight=loss_weight))
    guard, *_ = assert_exact(ZeroOfAll, Limit(3), data, OOMRecovery(loss_weight=loss_weight))
    assert kinds(guard)["unverified_split"] == 1


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Scaled(Net):
    def __init__(self, limit):
        super().__init__(limit, lambda z, y: token_mean(StraightThrough.apply(z, self.scale), y))
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64))


def test_a_parameter_that_its_function_gives_no_gradient_gets_no_zero():
    assert_exact(Scaled, Limit(3), without_targets_in(slice(9, 12)))


class LearnsItsWeights(Net):
    def __init__(self, limit):
        super().__init__(
            limit, lambda z, y: self.scale.exp() * token_mean(z, y) + z.square().mean()
        )
        self.scale = nn.Parameter(torch.zeros((), dtype=torch.float64))


@pytest.mark.parametrize(
    "make",
    [
        LearnsItsWeights,
        partial(Net, loss=lambda z, y: (z[3:] - z[:-3]).square().mean()),
        partial(Net, loss=lambda z, y: token_mean(z, y) + z.square().mean()),
    ],
    ids=["a learned factor", "pairs that no micro-batch holds", "a term of their own"],
)
def test_rows_without_targets_that_still_add_to_the_loss_are_not_dropped(make):
    data = labelled_but_for(slice(6, 12))
    assert_exact_under_cap(make, data)
    assert_refused(make, Limit(3), data)
