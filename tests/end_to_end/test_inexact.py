"""A step that a split would change runs whole. The last resort splits it only if asked to."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_memguard import MemGuard, OOMRecovery
from tests.support.steps import (
    Limit,
    Net,
    assert_exact,
    assert_exact_under_cap,
    assert_refused,
    compare,
    distance,
    fit,
    kinds,
    loader,
    messages,
    token_mean,
)

pytestmark = pytest.mark.slow


def contrastive(z, y):
    return F.cross_entropy(z[:, 0] @ z[:, 1].T, torch.arange(len(z), device=z.device))


class Teacher(Net):
    def __init__(self, limit):
        super().__init__(limit)
        self.teacher = nn.Linear(3, 6).double().requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.teacher.weight.data.lerp_(self.first.weight.data, 0.1)
        return super().training_step(batch, batch_idx) + self.teacher(batch[0]).mean()


class Queue(Net):
    def __init__(self, limit):
        super().__init__(limit)
        self.register_buffer("queue", torch.zeros(16, dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        self.queue = torch.cat([batch[0][:, 0, 0], self.queue])[:16]
        return super().training_step(batch, batch_idx) * self.queue.exp().mean()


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


NORMALISED = {"always": partial(Net, middle=partial(nn.BatchNorm1d, 5)), "later": Thaws}
COUPLED = {
    "negatives": partial(Net, loss=contrastive),
    "negatives at uniform logits": partial(Net, loss=lambda z, y: contrastive(z * 1e-4, y)),
    "a norm": partial(Net, loss=lambda z, y: z.norm()),
    "a mean and a sum": partial(Net, loss=lambda z, y: token_mean(z, y) + z.sum()),
    "two counts": partial(Net, loss=lambda z, y: token_mean(z, y) + z.mean()),
    "a ratio": partial(Net, loss=lambda z, y: z.sum() / z.exp().sum()),
    "a root": partial(Net, loss=lambda z, y: (z.square().mean() + 9).sqrt()),
    "a zero count": partial(Net, loss=lambda z, y: z.sum() / max(1, int((y < 0).sum()))),
    "a mean over nothing": partial(Net, loss=masked_aside),
    "rows in pairs": partial(Net, loss=lambda z, y: F.softplus(z[0:-1:2] - z[1::2]).mean()),
    "a hidden state": Stateful,
    "a teacher": Teacher,
    "a queue": Queue,
    "its own backward": Adversarial,
}


@pytest.mark.parametrize("case", sorted({*COUPLED, *NORMALISED} - {"a zero count"}))
def test_under_a_cap_it_runs_whole_and_the_event_says_why(case):
    guard, *_ = assert_exact_under_cap({**COUPLED, **NORMALISED}[case], loader(4, 34))
    assert "It was not split, since" in messages(guard, "oom_recovered")[0]


def test_under_a_cap_a_floor_on_a_count_is_exact():
    assert_exact_under_cap(COUPLED["a zero count"], loader(4, 34))


@pytest.mark.parametrize("case", COUPLED)
def test_the_last_resort_splits_it_only_if_asked_to(case):
    assert_refused(COUPLED[case], Limit(3), loader(2))


@pytest.mark.parametrize("case", NORMALISED)
def test_the_last_resort_splits_batch_norm_with_an_event_unless_strict(case):
    guard, limited, free = compare(NORMALISED[case], Limit(3))
    assert distance(limited, free) > 1e-8
    (message,) = messages(guard, "inexact_split")
    assert "BatchNorm (middle)" in message
    with pytest.raises(torch.OutOfMemoryError, match="BatchNorm"):
        fit(NORMALISED[case](Limit(3)), None, OOMRecovery(strict=True))


def test_a_weak_coupling_is_found_under_mixed_precision():
    def make(limit):
        return Net(limit, lambda z, y: token_mean(z, y) + 0.1 * z.mean(0).square().sum()).float()

    assert_refused(make, Limit(3), loader(dtype=torch.float32), precision="bf16-mixed")


def test_a_contrastive_loss_is_found_behind_dropout():
    assert_refused(partial(Net, loss=contrastive, middle=nn.Dropout), Limit(3))


def test_a_coupling_is_found_once_two_rows_fit_to_be_compared():
    class Crowded(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.limit.rows = self.limit.without_grad = 4 if batch_idx else 1

    guard = OOMRecovery(allow_inexact_split=True)
    fit(Crowded(loss=contrastive), loader(20, 6), guard)
    assert {"unverified_split", "inexact_split"} <= set(kinds(guard))


def test_a_step_that_writes_a_file_is_stopped_before_it_does(tmp_path):
    class Saves(Net):
        def training_step(self, batch, batch_idx):
            z = self(batch[0])
            torch.save(z, tmp_path / "z.pt")
            return token_mean(z, batch[1])

    with pytest.raises(torch.OutOfMemoryError, match=r"writes to a file .* at test_inexact.py:\d"):
        fit(Saves(Limit(3)), None, OOMRecovery())
    assert not (tmp_path / "z.pt").exists()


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
    compare(make, limit, guard=MemGuard(recovery=OOMRecovery(allow_inexact_split=True)))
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
def test_batch_norm_never_gets_one_row_and_counts_each_micro_batch_once(batch_size):
    limit = Limit(3)
    _, model, _ = compare(NORMALISED["always"], limit, loader(4, batch_size))
    assert min(limit.passes) >= 2
    assert model.middle.num_batches_tracked == 4 * math.ceil(batch_size / 3)
    assert model.middle.training
