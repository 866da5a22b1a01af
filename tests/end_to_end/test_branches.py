"""Losses that take another branch on some micro-batches are exact, or are not split."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_memguard import OOMRecovery
from tests.end_to_end.test_no_targets import (
    ZEROS,
    labelled_but_for,
    returning_early,
    without_targets_in,
)
from tests.support.steps import (
    Limit,
    Net,
    as_loader,
    assert_exact,
    assert_exact_under_cap,
    assert_refused,
    kinds,
    loader,
    messages,
    token_losses,
    token_mean,
)
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.slow

LAST_PIECE = slice(9, 12)


def assert_never_split(make, data):
    assert_exact_under_cap(make, data)
    assert_refused(make, Limit(3), data)


def two_tasks(z, y):
    labelled = (y >= 0).any(1)
    terms = [token_mean(z[labelled], y[labelled])] if labelled.any() else []
    return sum(terms) + (0 if labelled.all() else z[~labelled].square().mean())


def skips_rows(z, y):
    losses = (F.cross_entropy(*row) for row in zip(z, y, strict=True) if (row[1] >= 0).any())
    return sum(losses, z.sum() * 0) / len(z)


WRONG_IN_PIECES = {
    "a floor by where": lambda z, y: (
        token_losses(z, y).sum() / torch.where((y >= 0).sum() == 0, 1, (y >= 0).sum())
    ),
    "two tasks": two_tasks,
    "an early mean of zeros": returning_early(token_mean, lambda z, y: (z * 0).mean()),
}


@pytest.mark.parametrize("loss", WRONG_IN_PIECES)
def test_micro_batches_that_do_not_add_up_are_not_used(loss):
    assert_never_split(partial(Net, loss=WRONG_IN_PIECES[loss]), labelled_but_for(slice(6, 12)))


@pytest.mark.parametrize(
    "loss",
    [
        skips_rows,
        returning_early(lambda z, y: token_losses(z, y).mean(), ZEROS["a sum times zero"]),
    ],
)
def test_rows_that_count_although_they_are_passed_over_are_weighted_by_rows(loss):
    assert_exact(partial(Net, loss=loss), Limit(3), labelled_but_for(LAST_PIECE))


def test_a_floor_on_a_length_counts_an_empty_micro_batch_as_nothing():
    def loss(z, y):
        return token_losses(z, y).sum() / max(len(y[y >= 0]), 1)

    assert_exact(partial(Net, loss=loss), Limit(3), labelled_but_for(slice(6, 12)))


def test_a_floor_s_reciprocal():
    def loss(z, y):
        return token_losses(z, y).sum() * (1 / max(len(y[y >= 0]), 1))

    assert_exact_under_cap(partial(Net, loss=loss), labelled_but_for(slice(6, 12)))


def test_a_floor_above_one():
    def loss(z, y):
        return token_losses(z, y).sum() / (y >= 0).sum().clamp(min=8)

    assert_never_split(partial(Net, loss=loss), labelled_but_for(slice(10, 12)))


class HeadForEachTask(Net):
    def __init__(self, limit):
        super().__init__(limit)
        self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)).double()

    def training_step(self, batch, batch_idx):
        z, y, task = self(batch[0]), *batch[1:]
        heads = ((self.heads[k], task == k) for k in task.unique().tolist())
        return sum(token_mean(head(z[rows]), y[rows]) for head, rows in heads)


def test_tasks_that_share_a_line_of_code_are_told_apart_by_their_parameters():
    data = as_loader([(x, y, torch.arange(12) // 6) for x, y in loader(4, 12)])
    assert_never_split(HeadForEachTask, data)


def test_code_that_the_interpreter_specialises_in_mid_batch_is_no_other_way():
    def loss(z, y):
        return sum(token_mean(sign * z, y) for sign in (1, -1))

    guard = OOMRecovery()
    quiet_trainer(guard).fit(Net(Limit(1), loss), loader())
    assert set(kinds(guard)) == {"oom_recovered"}


def test_a_last_piece_of_one_row_is_no_floor():
    make = partial(Net, loss=lambda z, y: z.square().sum() / len(z))
    guard, *_ = assert_exact(make, Limit(2, without_grad=2), loader(4, 7))
    assert set(kinds(guard)) == {"oom_recovered"}


def test_pieces_from_split_batch_are_checked_too():
    def chunks(batch, count):
        return list(zip(*(field.chunk(count) for field in batch), strict=True))

    guard, batches = OOMRecovery(split_batch=chunks), list(labelled_but_for(LAST_PIECE))
    # The first batch has no early zero.
    batches[0][1].clamp_(min=0)
    make = partial(Net, loss=WRONG_IN_PIECES["an early mean of zeros"])
    with pytest.raises(torch.OutOfMemoryError, match="the loss is no sum or mean"):
        quiet_trainer(guard).fit(make(Limit(3)), as_loader(batches))


EARLY_MEAN = partial(Net, loss=returning_early(token_mean, ZEROS["a sum times zero"]))


def test_a_branch_that_the_compared_rows_do_not_take_is_unverified():
    limit = Limit(3, without_grad=5)
    guard, *_ = assert_exact(EARLY_MEAN, limit, without_targets_in(LAST_PIECE))
    assert set(kinds(guard)) == {"oom_recovered", "unverified_split"}


class Tightens(Limit):
    """Holds one row without gradients, from the first micro-batch on."""

    def __call__(self, hidden):
        self.without_grad = 1 if len(self.passes) > 2 else None
        return super().__call__(hidden)


def test_pieces_that_cannot_run_together_are_called_unverified():
    guard, *_ = assert_exact(EARLY_MEAN, Tightens(3), without_targets_in(LAST_PIECE))
    assert kinds(guard)["unverified_split"] == 1


def test_the_checks_use_up_no_random_numbers():
    def loss(z, y):
        for _ in y:
            random.random()
        return token_mean(z, y) if (y >= 0).any() else z.sum() * 0

    def next_draw(limit, *callbacks):
        model, data = Net(limit, loss), labelled_but_for(LAST_PIECE)
        random.seed(0)
        quiet_trainer(*callbacks).fit(model, data)
        return random.random()

    guard = OOMRecovery()
    assert next_draw(Limit(3), guard) == next_draw(Limit())
    assert kinds(guard)["oom_recovered"]


def hinge(z, margin):
    return F.relu(margin - z[:, 0, 0])


def easy_rows(rows):
    margin = torch.full((12,), 3.0, dtype=torch.float64)
    margin[rows] = -9
    return as_loader([(x, margin) for x, _ in loader(4, 12)])


OFTEN_ZERO = {
    "mean": lambda z, m: hinge(z, m).mean(),
    "sum": lambda z, m: hinge(z, m).sum(),
    "by a reciprocal": lambda z, m: hinge(z, m).sum() * (1 / len(m)),
    "over a constant": lambda z, m: hinge(z, m).sum() / 12,
    "mean times rows": lambda z, m: hinge(z, m).mean() * len(m),
}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("loss", OFTEN_ZERO)
def test_rows_whose_loss_is_zero_by_the_usual_way_still_count(loss, rows):
    make = partial(Net, loss=OFTEN_ZERO[loss])
    guard, *_ = assert_exact(make, Limit(rows), easy_rows([3, 4, 9, 10, 11]))
    # A sum's gradient is compared too, which needs two rows together.
    assert set(kinds(guard)) <= {"oom_recovered", *["unverified_split"] * (rows == 1)}


class LogsThem(Net):
    def validation_step(self, batch, batch_idx):
        z, margin = self(batch[0]), batch[1]
        for name, loss in OFTEN_ZERO.items():
            self.log(name, loss(z, margin), batch_size=len(z))


def test_the_same_for_logged_values():
    data = easy_rows([0, 2, 3, 4, 5, 7, 8, 10, 11])
    (free,) = quiet_trainer().validate(LogsThem(), data)
    (split,) = quiet_trainer(OOMRecovery()).validate(LogsThem(Limit(without_grad=6)), data)
    assert split == pytest.approx(free, rel=1e-6)


def test_evaluation_in_which_no_two_rows_fit_is_called_unverified():
    guard = OOMRecovery()
    quiet_trainer(guard).validate(LogsThem(Limit(without_grad=1)), easy_rows([]))
    (message,) = messages(guard, "unverified_split")
    assert "in validation" in message
