"""A batch that was known to fit fails once, anywhere: all that its step has changed is put back."""

from collections import defaultdict

import pytest
import torch
import torchmetrics
from torch import nn

from lightning_memguard import OOMRecovery
from lightning_memguard.snapshot import known_state
from tests.support.steps import (
    FailAt,
    Net,
    assert_exact_under_cap,
    fit,
    kinds,
    loader,
    weights,
)

FAILING_BATCH = 5


class Failing(Net):
    """Fails at the operator `n` of one batch. `result` is what else its user looks at."""

    result = None

    def __init__(self, n=0):
        super().__init__()
        self.n = n
        self.kept = []

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == FAILING_BATCH:
            self.trainer.fault = FailAt(self.n).__enter__()  # Where no rollback looks.

    def on_before_optimizer_step(self, optimizer):
        if hasattr(self.trainer, "fault"):
            self.trainer.fault.n = 0

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == FAILING_BATCH:
            self.trainer.fault.__exit__(None, None, None)


class KeepsAWindow(Failing):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.kept.append(loss.item())
        del self.kept[:-3]
        return loss / sum(self.kept)


class CallsAuroc(Failing):
    """The metric's `forward` empties its lists, and fills others."""

    def __init__(self, n=0):
        super().__init__(n)
        self.auroc = torchmetrics.AUROC("binary", validate_args=False)

    def training_step(self, batch, batch_idx):
        z = self(batch[0])
        self.auroc(z[:, 0, 0].sigmoid(), torch.arange(len(z)) % 2)
        return self.loss(z, batch[1])

    @property
    def result(self):
        return float(self.auroc.compute()), len(self.auroc.preds)


class CollectsFeatures(Failing):
    def setup(self, stage):
        self.first.register_forward_hook(lambda layer, args, output: self.kept.append(output))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx) + sum(each.mean() for each in self.kept)
        self.kept.clear()
        return loss


class HooksALayerForOnePass(Failing):
    def training_step(self, batch, batch_idx):
        layer = [self.first, self.middle][batch_idx >= FAILING_BATCH]
        hook = layer.register_forward_hook(lambda layer, args, output: 0.5 * output)
        z = self(batch[0])
        hook.remove()
        return self.loss(z, batch[1])


class Temperature:
    value = 1.0


class SetsAnAttributeForOnePass(Failing):
    def setup(self, stage):
        self.temperature = Temperature()
        self.temperature.value = 2.0

    def training_step(self, batch, batch_idx):
        before = self.temperature.value
        self.temperature.value = before / 2
        z = self(batch[0]) / self.temperature.value
        self.temperature.value = before
        return self.loss(z, batch[1])


class StepsAProbe(Failing):
    def setup(self, stage):
        self.probe = nn.Linear(4, 1).double()
        self.probe_optimizer = torch.optim.Adam(self.probe.parameters(), 0.1)

    def training_step(self, batch, batch_idx):
        z = self(batch[0])
        self.probe_optimizer.zero_grad()
        self.probe(z.detach()).square().mean().backward()
        self.probe_optimizer.step()
        return self.loss(z, batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD([*self.first.parameters(), *self.last.parameters()], 0.1)


class TrainsAnOutsider(Failing):
    def setup(self, stage):
        self.center = torch.zeros(4, dtype=torch.float64, requires_grad=True)

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]) - self.center, batch[1])

    def on_train_batch_end(self, outputs, batch, batch_idx):
        super().on_train_batch_end(outputs, batch, batch_idx)
        self.center.data -= self.center.grad
        self.center.grad = None


class PerturbsItsWeights(Failing):
    """As sharpness-aware and adversarial training do."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        weight, optimizer = self.first.weight, self.optimizers()
        optimizer.zero_grad()
        before = weight.data.clone()
        weight.data.add_(0.1)
        self.manual_backward(super().training_step(batch, batch_idx))
        weight.data.copy_(before)
        optimizer.step()


class PerturbsByData(PerturbsItsWeights):
    def training_step(self, batch, batch_idx):
        weight, optimizer = self.first.weight, self.optimizers()
        optimizer.zero_grad()
        before, weight.data = weight.data, weight.data + 0.1
        self.manual_backward(self.loss(self(batch[0]), batch[1]))
        weight.data = before
        optimizer.step()


class TrainsAnOutsiderManually(TrainsAnOutsider):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class BorrowsATeachersWeight(Failing):
    def setup(self, stage):
        self.register_buffer("teacher", self.first.weight.detach() + 1)

    def training_step(self, batch, batch_idx):
        own, self.first.weight.data = self.first.weight.data, self.teacher
        with torch.no_grad():
            target = self(batch[0])
        self.first.weight.data = own
        return (self(batch[0]) - target).square().mean()


class Frozen(dict):
    def clear(self):
        raise TypeError("it is frozen")


class NamesWhatCannotBeWritten(Failing):
    def setup(self, stage):
        self.config, self.sparse = Frozen(a=1), torch.ones(3).to_sparse()
        self.expanded = torch.ones(1, 3).expand(2, 3)

    def training_step(self, batch, batch_idx):
        if batch_idx < 0:
            print(self.config, self.sparse, self.expanded)
        return super().training_step(batch, batch_idx)


def assert_exact_wherever_it_fails(make):
    data = loader(FAILING_BATCH + 2)
    count = fit(free := make(), data).fault.seen
    recoveries = 0
    for n in range(2, count, max(1, count // 8)):
        fit(model := make(n), data, guard := OOMRecovery())
        torch.testing.assert_close(weights(model), weights(free), rtol=0, atol=1e-10)
        assert model.result == free.result
        assert set(kinds(guard)) <= {"oom_recovered"}, guard.events
        recoveries += kinds(guard)["oom_recovered"]
    assert recoveries >= 3


@pytest.mark.parametrize(
    "make",
    [
        *(KeepsAWindow, CallsAuroc, CollectsFeatures, HooksALayerForOnePass),
        *(SetsAnAttributeForOnePass, StepsAProbe, TrainsAnOutsider, PerturbsItsWeights),
        *(PerturbsByData, TrainsAnOutsiderManually, BorrowsATeachersWeight),
        NamesWhatCannotBeWritten,
    ],
)
def test_the_run_is_exact(make):
    assert_exact_wherever_it_fails(make)


@pytest.mark.parametrize("make", [KeepsAWindow, CallsAuroc])
def test_a_long_list_that_does_more_than_grow_is_copied(make, monkeypatch):
    monkeypatch.setattr(known_state, "_LONGEST_COPIED", 3)
    assert_exact_wherever_it_fails(make)


def test_hooks_that_fire_again_in_a_recomputed_block_leave_nothing_behind():
    class Distills(Net):
        def __init__(self, limit):
            blocks = [
                nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 6)) for _ in range(6)
            ]
            super().__init__(limit, lambda z, y: z.norm(), lambda: nn.Sequential(*blocks))
            for parameter in self.middle.parameters():
                nn.init.normal_(parameter, std=0.1)
            self.kept = []
            for block in blocks:
                block[0].register_forward_hook(lambda *call: self.kept.append(call[2].mean()))

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx) + sum(self.kept)
            self.kept.clear()
            return loss

    guard, _, _ = assert_exact_under_cap(Distills, loader(5, 34))
    assert kinds(guard)["recompute_enabled"]


def test_saving_an_entry_of_a_defaultdict_does_not_add_it():
    class Groups(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                self.groups.clear()

        def training_step(self, batch, batch_idx):
            self.groups[batch_idx < 2].append(batch_idx)
            return super().training_step(batch, batch_idx)

    (model := Groups()).groups = defaultdict(list)
    fit(model, loader(), OOMRecovery())
    assert model.groups == {False: [2, 3]}
