"""A split that changes the result is reported once, and an exact one never."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_memguard import MemGuard
from tests.support.steps import (
    Limit,
    Net,
    assert_exact,
    compare,
    distance,
    kinds,
    loader,
    messages,
    token_mean,
    weights,
)

pytestmark = pytest.mark.slow


def contrastive(z, y):
    return F.cross_entropy(z[:, 0] @ z[:, 1].T, torch.arange(len(z)))


class Teacher(Net):
    def __init__(self, limit):
        super().__init__(limit)
        self.teacher = nn.Linear(3, 6).double().requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.teacher.weight.data.lerp_(self.first.weight.data, 0.1)
        return super().training_step(batch, batch_idx)


class Queue(Net):
    def __init__(self, limit):
        super().__init__(limit)
        self.register_buffer("queue", torch.zeros(16, dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        self.queue = torch.cat([batch[0][:, 0, 0], self.queue])[:16]
        return super().training_step(batch, batch_idx)


def masked_aside(z, y):
    return z.square().mean() + (z[..., 0] * (y < 0)).sum() / (y < 0).sum()


class Stateful(Net):
    hidden = None

    def forward(self, x):
        if self.hidden is None or len(self.hidden) != len(x):
            self.hidden = torch.zeros_like(x)
        self.hidden = x + 0.5 * self.hidden
        return super().forward(self.hidden)


class Thaws(Net):
    def __init__(self, limit):
        super().__init__(limit, middle=partial(nn.BatchNorm1d, 5))

    def on_train_batch_start(self, batch, batch_idx):
        self.middle.train(batch_idx > 1)


class Adversarial(Net):
    def training_step(self, batch, batch_idx):
        x = batch[0].clone().requires_grad_()
        token_mean(self(x), batch[1]).backward()
        return token_mean(self(x.detach() + 0.1 * x.grad.sign()), batch[1])


CASES = {
    "BatchNorm (middle)": partial(Net, middle=partial(nn.BatchNorm1d, 5)),
    "2 other rows, such as negatives, not 10": partial(Net, loss=contrastive),
    "neither the mean nor the sum": partial(Net, loss=lambda z, y: z.norm()),
    "averaged in different ways": partial(Net, loss=lambda z, y: token_mean(z, y) + z.sum()),
    "averaged over different things": partial(Net, loss=lambda z, y: token_mean(z, y) + z.mean()),
    "not linear in a statistic": partial(Net, loss=lambda z, y: z.sum() / z.exp().sum()),
    "with a Dice loss": partial(Net, loss=lambda z, y: (z.square().mean() + 9).sqrt()),
    "count that is zero": partial(Net, loss=lambda z, y: z.sum() / max(1, int((y < 0).sum()))),
    "not finite on some micro-batches": partial(Net, loss=masked_aside),
    "carries hidden": Stateful,
    "now normalises over 3 rows, not 11": Thaws,
    "teacher.weight": Teacher,
    "updates queue": Queue,
    "calls backward itself": Adversarial,
}


@pytest.mark.parametrize("reason", CASES)
def test_one_event_names_the_reason_and_the_run_goes_on(reason):
    guard, limited, free = compare(CASES[reason], Limit(3))
    assert distance(limited, free) > 1e-8
    (message,) = messages(guard, "inexact_split")
    assert reason in message
    assert "Lower the batch size" in message
    assert weights(limited).isfinite().all()
    assert limited.trainer.global_step == 4


def test_the_recovery_itself_says_that_the_update_differs():
    guard, *_ = compare(partial(Net, loss=contrastive), Limit(3))
    assert "The update differs" in messages(guard, "oom_recovered")[0]


def test_a_weak_coupling_is_found_under_mixed_precision():
    def make(limit):
        return Net(
            limit, loss=lambda z, y: token_mean(z, y) + 0.1 * z.mean(0).square().sum()
        ).float()

    guard, *_ = compare(make, Limit(3), loader(dtype=torch.float32), precision="bf16-mixed")
    assert kinds(guard)["inexact_split"] == 1


def test_rows_that_come_in_pairs_are_not_split_apart_in_silence():
    make = partial(Net, loss=lambda z, y: F.softplus(z[0:-1:2] - z[1::2]).mean())
    assert kinds(compare(make, Limit(3), loader(4, 12))[0])["inexact_split"] == 1


def test_a_contrastive_loss_at_uniform_logits_is_not_taken_for_a_sum():
    guard, *_ = compare(partial(Net, loss=lambda z, y: contrastive(z * 1e-4, y)), Limit(3))
    assert kinds(guard)["inexact_split"] == 1
    assert "summed" not in messages(guard, "oom_recovered")[0]


def test_a_coupling_is_found_once_there_is_room_to_probe():
    class Crowded(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if self.limit.rows:
                self.limit.rows = self.limit.without_grad = 4 if batch_idx else 1

    guard, *_ = compare(partial(Crowded, loss=contrastive), Limit(1), loader(40))
    assert kinds(guard)["unverified_split"] == kinds(guard)["inexact_split"] == 1


def test_a_contrastive_loss_is_found_behind_dropout():
    make = partial(Net, loss=contrastive, middle=nn.Dropout)
    assert kinds(compare(make, Limit(3))[0])["inexact_split"] == 1


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) * torch.rand(len(x), 1, 1) + torch.randint(9, x.shape)


@pytest.mark.parametrize(
    "middle",
    [nn.Dropout, Noise, partial(nn.TransformerEncoderLayer, 6, 2, 8, batch_first=True)],
)
def test_a_random_step_is_not_called_inexact(middle):
    guard, *_ = compare(partial(Net, middle=middle), Limit(3))
    assert set(kinds(guard)) == {"oom_recovered", "random_split"}
    assert "random draws" in messages(guard, "oom_recovered")[0]


@pytest.mark.parametrize(
    ("make", "limit", "sentence"),
    [
        (Net, Limit(3), "training: same weights"),
        (partial(Net, middle=nn.Dropout), Limit(3), "training: same distribution, other"),
        (Net, Limit(1, without_grad=1), "training: unverified"),
        (partial(Net, loss=contrastive), Limit(3), "training: changed"),
    ],
)
def test_the_summary_claims_no_more_than_is_known(make, limit, sentence, capsys):
    compare(make, limit, guard=MemGuard())
    assert sentence in capsys.readouterr().err.partition("Summary")[2]


def with_unused_norm(limit):
    model = Net(limit)
    model.unused = nn.BatchNorm1d(3)
    return model


@pytest.mark.parametrize(
    "make",
    [
        partial(Net, middle=lambda: nn.BatchNorm1d(5).eval()),
        partial(Net, middle=lambda: nn.GroupNorm(1, 5)),
        partial(Net, middle=lambda: nn.InstanceNorm1d(5)),
        with_unused_norm,
    ],
)
def test_norms_that_do_not_couple_rows_are_exact(make):
    assert_exact(make, Limit(3))


@pytest.mark.parametrize("batch_size", [5, 7, 9])
def test_batch_norm_never_gets_one_row_and_counts_each_batch_once(batch_size):
    limit = Limit(3)
    _, model, _ = compare(CASES["BatchNorm (middle)"], limit, loader(4, batch_size))
    assert min(limit.passes) >= 2
    assert model.middle.num_batches_tracked == 4
    assert model.middle.training
