"""Steps that cannot be taken apart are watched, and their operators are retried."""

import math

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from lightning_memguard import MemGuard, OOMRecovery
from tests.recovery.models import WIDTH, mlp
from tests.support.memory_limit import LimitedSteps
from tests.support.steps import as_loader, distance, fit, kinds, messages, oom
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*dataloader_iter")


class Gan(pl.LightningModule):
    """The generator's step needs twice the memory, and comes after the critic has stepped."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.generator, self.critic = (
            mlp(10, lambda: nn.BatchNorm1d(WIDTH)).double(),
            mlp(3).double(),
        )

    def training_step(self, real, batch_idx):
        for_generator, for_critic = self.optimizers()
        with torch.no_grad():
            fake = self.generator(torch.randn_like(real))
        self.update(for_critic, self.critic(fake).mean() - self.critic(real).mean())
        self.update(for_generator, -self.critic(self.generator(torch.randn_like(real))).mean())

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.generator, self.critic)]


class Iterating(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = mlp(10).double()

    def training_step(self, dataloader_iter):
        batch, *_ = next(dataloader_iter)
        return self.net(batch.to(self.device)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def rows(*counts):
    generator = torch.Generator().manual_seed(0)
    return as_loader([torch.randn(n, WIDTH, generator=generator).double() for n in counts])


def against_free_run(make, data, guard, start=0):
    free, model, gauge = make(), make(), LimitedSteps()
    fit(free, data, gauge)
    fit(model, data, LimitedSteps(gauge.peak_bytes / 2, start), guard)
    return distance(model, free)


@pytest.mark.parametrize("make", [Gan, Iterating])
def test_a_batch_larger_than_any_before_is_offloaded(make):
    guard = OOMRecovery()
    assert against_free_run(make, rows(*[50] * 6, 1000, 50, 1000), guard) == 0
    assert [(e.kind, e.step > 5) for e in guard.events][:2] == [
        ("offload_enabled", True),
        ("oom_recovered", True),
    ]


def test_an_unwatched_failure_after_an_optimizer_has_stepped_names_the_option():
    data = rows(*[1000] * 6)
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)already stepped.*offload='always'"):
        against_free_run(Gan, data, OOMRecovery(), start=5)
    assert against_free_run(Gan, data, OOMRecovery(offload="always"), start=5) == 0


class Accumulates(Iterating):
    """Clears its gradients after every second batch, or before every batch."""

    def __init__(self, clears_first=True, fails_in_backward=False):
        super().__init__()
        self.automatic_optimization, self.clears_first = False, clears_first
        self.fails_in_backward = fails_in_backward

    def training_step(self, batch, batch_idx):
        if self.clears_first:
            self.optimizers().zero_grad()
        hidden = self.net[:2](batch)
        if self.fails_in_backward and batch_idx == 5 and not _get_current_dispatch_mode_stack():
            hidden.register_hook(self.fail)
        self.manual_backward(self.net[2:](hidden).square().mean())
        if self.clears_first or batch_idx % 2:
            self.optimizers().step()
        if not self.clears_first and batch_idx % 2:
            self.optimizers().zero_grad()

    def fail(self, _):
        raise oom()


@pytest.mark.parametrize("clears_first", [True, False])
def test_an_unwatched_failure_before_any_optimizer_has_stepped_runs_again(clears_first):
    def make():
        return Accumulates(clears_first)

    assert against_free_run(make, rows(*[1000] * 7), OOMRecovery(), start=5) == 0


def test_gradients_that_a_failed_backward_has_added_to_are_not_added_to_again():
    data, free, model = rows(*[10] * 6), Accumulates(), Accumulates(fails_in_backward=True)
    fit(free, data)
    fit(model, data, OOMRecovery())
    assert distance(model, free) == 0
    with pytest.raises(torch.OutOfMemoryError, match="already added to the gradients"):
        fit(Accumulates(False, fails_in_backward=True), data, OOMRecovery())


@pytest.mark.slow
@pytest.mark.parametrize(("is_manual", "most"), [(True, 50), (False, 50)])
def test_few_healthy_steps_are_watched(is_manual, most):
    watched = []

    class Counts(Iterating):
        def training_step(self, batch, batch_idx):
            watched.append(bool(_get_current_dispatch_mode_stack()))
            return None if is_manual else self.net[0].bias.sum()

    model = Counts()
    model.automatic_optimization, model.net = not is_manual, model.net[:1]
    lengths = np.random.default_rng(0).lognormal(4, 0.7, 1000)
    fit(model, rows(*map(math.ceil, lengths)), OOMRecovery())
    assert len(watched) == 1000
    assert 2 <= sum(watched) <= most


def test_the_bytes_are_logged_and_a_resumed_run_offloads_without_failing():
    class Normed(Iterating):
        def __init__(self):
            super().__init__()
            self.net.insert(0, nn.BatchNorm1d(WIDTH).double())

        def training_step(self, batch, batch_idx):
            return self.net(batch).square().mean()

    data, free, gauge, guard = rows(1000, 1000), Normed(), LimitedSteps(), MemGuard()
    fit(free, data, gauge, max_epochs=2)
    trainer = fit(Normed(), data, LimitedSteps(gauge.peak_bytes / 2), guard, log_every_n_steps=1)
    trainer.save_checkpoint("saved.ckpt")
    assert guard.history().offloaded_mib.max() > 0.1
    assert kinds(guard)["offload_enabled"] == 1

    resumed, again = Normed(), OOMRecovery()
    fit(
        resumed,
        data,
        LimitedSteps(gauge.peak_bytes / 2),
        again,
        max_epochs=2,
        ckpt_path="saved.ckpt",
    )
    assert distance(resumed, free) == 0
    assert not messages(again, "oom_recovered")


class Wrapper(torch.optim.Optimizer):
    """As Lookahead often does, it leaves out `Optimizer.__init__`, and so takes no hooks."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups
        self.state, self.defaults = inner.state, inner.defaults

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()


def test_a_wrapped_optimizer_is_unharmed_and_never_steps_twice():
    class Wrapped(Gan):
        fails = False

        def update(self, optimizer, loss):
            super().update(optimizer, loss)
            if self.fails:
                raise oom()

        def configure_optimizers(self):
            return [Wrapper(each) for each in super().configure_optimizers()]

    data = as_loader([torch.ones(4, WIDTH).double()] * 2)
    fit(free := Wrapped(), data)
    fit(guarded := Wrapped(), data, OOMRecovery())
    assert distance(guarded, free) == 0
    guarded.fails = True
    with pytest.raises(torch.OutOfMemoryError, match="optimizer had already stepped"):
        fit(guarded, data, OOMRecovery())


def test_an_evaluation_that_draws_its_batches_leaves_the_strategy_as_it_was():
    class Validating(Iterating):
        def validation_step(self, dataloader_iter):
            next(dataloader_iter)

    trainer = quiet_trainer(OOMRecovery())
    trainer.validate(Validating(), as_loader([torch.ones(4, WIDTH)]), verbose=False)
    assert "optimizer_step" not in vars(trainer.strategy)


def test_a_hyperparameter_without_a_name_does_no_harm():
    data = as_loader([torch.ones(4, WIDTH).double()])
    (guarded := Iterating()).hparams[""] = 1
    fit(guarded, data, OOMRecovery())
    fit(free := Iterating(), data)
    assert distance(guarded, free) == 0
