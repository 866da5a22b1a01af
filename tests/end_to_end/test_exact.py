"""A run ends on the free run's weights: under a limit on bytes, and in the last resort."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_memguard import OOMRecovery
from tests.support.losses import LOSSES
from tests.support.steps import (
    Limit,
    Net,
    assert_exact,
    assert_exact_under_cap,
    assert_refused,
    distance,
    fit,
    kinds,
    loader,
    messages,
    oom,
    token_mean,
)


@pytest.mark.parametrize(
    "loss", ["mean", "sum", "ignore_index", "masked by hand", "a Dice loss for each row"]
)
def test_when_no_two_rows_fit_the_weighting_is_traced_and_called_unverified(loss):
    guard, *_ = assert_exact(partial(Net, loss=LOSSES[loss]), Limit(1, without_grad=1))
    (notice,) = messages(guard, "unverified_split")
    assert "no two rows fit together" in notice


class Regularised(Net):
    def training_step(self, batch, batch_idx):
        penalty = sum(p.square().sum() for p in self.parameters())
        return super().training_step(batch, batch_idx) + 0.01 * penalty


class Scheduled(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.7)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class QuasiNewton(Net):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2)


class KeepsZeros(Net):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)


class Tied(Net):
    reentrant = None

    def __init__(self, limit):
        super().__init__(limit)
        self.shared = nn.Linear(6, 6).double()

    def forward(self, x):
        block = self.shared
        if self.reentrant is not None:
            block = partial(checkpoint, self.shared, use_reentrant=self.reentrant)
        return self.last(block(self.limit(block(self.first(x)).tanh())))


class Checkpointed(Tied):
    reentrant = False


class Reentrant(Tied):
    reentrant = True


class Unfrozen(Net):
    def configure_optimizers(self):
        self.last.requires_grad_(False)
        return torch.optim.SGD(self.first.parameters(), lr=0.1)

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2 and self.current_epoch == 0:
            self.last.requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": self.last.parameters()})


class EditsGradients(Net):
    def on_before_backward(self, loss):
        if self.last.weight.grad is not None:
            self.last.weight.grad.mul_(0.9)

    def on_after_backward(self):
        self.first.weight.grad.mul_(0.5)


class GradientPenalty(Net):
    def training_step(self, batch, batch_idx):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        return slope.square().mean()


class Annealed(Net):
    """Its loss depends on a counter that each call advances."""

    def __init__(self, limit):
        super().__init__(limit)
        self.calls = 0
        self.register_buffer("warmth", torch.zeros((), dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        self.calls += 1
        self.warmth += 0.25
        return token_mean(self(batch[0]) * self.calls * self.warmth, batch[1])


class SpectralNorm(Net):
    def __init__(self, limit):
        super().__init__(limit)
        self.first = nn.utils.parametrizations.spectral_norm(self.first)


class ChangesItsLoss(Net):
    def training_step(self, batch, batch_idx):
        z, y = self(batch[0]), batch[1]
        return token_mean(z, y) + (token_mean(-z, y) if self.current_epoch else 0)


class TakesTurns(Net):
    def training_step(self, batch, batch_idx):
        z = self(batch[0]).square()
        if batch_idx % 2:
            return z.sum() / 100
        return z.mean()


class Sparse(Net):
    def __init__(self, limit):
        super().__init__(limit)
        self.table = nn.Embedding(4, 3, sparse=True).double()

    def training_step(self, batch, batch_idx):
        return token_mean(self(batch[0] + self.table(batch[1].clamp(min=0))), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def configure_gradient_clipping(self, *_, **__):
        pass


class Lazy(Net):
    def __init__(self, limit):
        super().__init__(limit)
        self.last = nn.LazyLinear(4, dtype=torch.float64)


class StartsOnce(Net):
    is_ready = False

    def forward(self, x):
        if not self.is_ready:
            self.table, self.is_ready = torch.arange(3.0, device=x.device), True
        return super().forward(x + self.table)


class FlipsSwitches(Net):
    def forward(self, x):
        hidden = self.first(x) + self.last.weight.sum()
        self.last.requires_grad_(False)
        z = self.last(self.limit(hidden))
        self.last.requires_grad_(True)
        return z


class EditsItsBatch(Net):
    def training_step(self, batch, batch_idx):
        y = batch.pop()
        return token_mean(self(batch[0].mul_(0.5)), y)


SPLITTABLE = [
    *(Regularised, Scheduled, QuasiNewton, KeepsZeros, Tied, Checkpointed, Reentrant),
    *(Unfrozen, EditsGradients, GradientPenalty, ChangesItsLoss),
    *(TakesTurns, Lazy, StartsOnce, FlipsSwitches, EditsItsBatch),
    pytest.param(Sparse, marks=pytest.mark.cpu_only),
]
OPTIONS = {"gradient_clip_val": 0.3, "max_epochs": 2}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("make", [*SPLITTABLE, Annealed, SpectralNorm])
def test_ways_to_train_under_a_cap(make):
    assert_exact_under_cap(make, loader(4, 33), accumulate_grad_batches=2, **OPTIONS)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(("phase", "accumulate"), [("forward", 1), ("backward", 2)])
@pytest.mark.parametrize("make", SPLITTABLE)
def test_ways_to_train_in_the_last_resort(make, phase, accumulate):
    assert_exact(make, Limit(4, phase), accumulate_grad_batches=accumulate, **OPTIONS)


@pytest.mark.parametrize("make", [Annealed, SpectralNorm])
def test_the_last_resort_refuses_state_that_the_loss_reads(make):
    assert_refused(make, Limit(4))


def test_a_first_try_by_hand_with_a_list_of_sizes_and_a_print(capsys):
    class ByHand(Net):
        def __init__(self, most_rows):
            super().__init__()
            self.most_rows, self.sizes = most_rows, []

        def training_step(self, batch, batch_idx):
            print("rows:", len(batch[0]))
            if len(batch[0]) > self.most_rows:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
            self.sizes.append(len(batch[0]))
            return super().training_step(batch, batch_idx)

    for most_rows, sizes in ((4, [4] * 4), (1, [1] * 16)):
        guard, model, free = OOMRecovery(), ByHand(most_rows), ByHand(8)
        fit(free, loader(2, 8))
        fit(model, loader(2, 8), guard)
        assert (distance(model, free) < 1e-10, model.sizes) == (True, sizes)
        assert set(kinds(guard)) == {
            "oom_recovered",
            "notice",
            *["unverified_split"] * (most_rows == 1),
        }


@pytest.mark.parametrize("at", [0, 3])
def test_a_flag_that_makes_the_step_fail_once_is_not_undone(at):
    class Once(Net):
        def __init__(self, has_failed):
            super().__init__(middle=partial(nn.BatchNorm1d, 5))
            self.has_failed = has_failed

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if batch_idx == at and not self.has_failed:
                self.has_failed = True
                raise oom()
            return loss

    guard, model, free = OOMRecovery(), Once(False), Once(True)
    fit(free), fit(model, None, guard)
    assert (distance(model, free), set(kinds(guard))) == (0, {"oom_recovered"})


class Shrinking(Limit):
    """Holds one row fewer at each pass, so that pieces fail after others have succeeded."""

    def __call__(self, hidden):
        if self.rows is not None:
            self.rows = 11 - len(self.passes) % 11
        return super().__call__(hidden)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("make", [Net, Reentrant])
def test_failures_in_later_pieces(make, accumulate):
    limit = Shrinking(11, "backward")
    assert_exact(make, limit, loader(12), accumulate_grad_batches=accumulate)
    assert limit.failures > 3


def test_a_failure_in_a_hook_after_the_addition_is_not_added_again():
    def make(limit):
        def check(_):
            if limit.rows and limit.passes[-1] > limit.rows:
                raise oom()

        model = Net(lambda hidden: limit.passes.append(len(hidden)) or hidden)
        model.last.weight.register_post_accumulate_grad_hook(check)
        return model

    assert_exact(make, Limit(3), accumulate_grad_batches=2)


def opaque_token_mean(z, y):
    with torch._C.DisableTorchFunction():
        return token_mean(z, y)


def test_loss_weight_makes_a_loss_exact_that_cannot_be_traced():
    make = partial(Net, loss=opaque_token_mean)
    assert_exact_under_cap(make, loader(4, 33))
    assert "loss_weight" in messages(assert_refused(make, Limit(3)), "inexact_split")[0]

    guard = OOMRecovery(loss_weight=lambda batch: (batch[1] >= 0).sum())
    assert_exact(make, Limit(3), guard=guard)
    assert set(kinds(guard)) == {"oom_recovered"}


@pytest.mark.parametrize("name", ["mean", "sum"])
def test_loss_weight_by_name(name):
    guard = OOMRecovery(loss_weight=name)
    assert_exact(partial(Net, loss=LOSSES[name]), Limit(1, without_grad=1), guard=guard)
    assert "no two rows fit together" in messages(guard, "unverified_split")[0]


def test_min_micro_batch_bounds_every_piece():
    limit = Limit(5)
    assert_exact(Net, limit, guard=OOMRecovery(min_micro_batch=3))
    assert min(limit.passes) >= 3
