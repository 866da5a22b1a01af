"""Activation checkpointing, under a limit on saved activations that offloading cannot get round."""

import logging
import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from lightning_memguard import OOMRecovery
from lightning_memguard.recovery.recompute import find_blocks
from tests.support.steps import (
    Net,
    as_loader,
    distance,
    fit,
    kinds,
    loader,
    messages,
    oom,
    token_mean,
)


class Block(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 48), extra(), nn.GELU(), nn.Linear(48, 6))

    def forward(self, x):
        return x + self.layers(x)


class EditsInput(Block):
    def forward(self, x):
        return super().forward(x.add_(1))


class Budget(logging.Filter):
    """Fails when a forward pass has saved more than so many elements for its backward pass.

    As with `Limit`, its base class keeps its counts from being a side effect.
    """

    def __init__(self, elements):
        self.elements, self.saved, self.forwards = elements, 0, []

    def pack(self, tensor):
        self.saved += (
            0
            if tensor.is_leaf or (tensor._base is not None and tensor._base.is_leaf)
            else tensor.numel()
        )
        if self.elements and self.saved > self.elements:
            raise oom()
        return tensor.detach()


class Deep(Net):
    def __init__(self, budget, extra=nn.Identity, block=Block, loss=token_mean):
        super().__init__(loss=loss, middle=lambda: nn.Sequential(*(block(extra) for _ in range(4))))
        self.budget = Budget(budget)

    def training_step(self, batch, batch_idx):
        self.budget.saved = 0
        if torch.is_grad_enabled():
            self.budget.forwards.append((len(batch[0]), "forward" in vars(self.middle[0])))
        with saved_tensors_hooks(self.budget.pack, lambda tensor: tensor):
            return super().training_step(batch, batch_idx)


def run_pair(make, budget, data=None, guard=None, **options):
    guard, free, model = guard or OOMRecovery(), make(None), make(budget)
    for module, callbacks in ((free, []), (model, [guard])):
        random.seed(0)
        fit(module, data, *callbacks, **options)
    return guard, model, free


def contrastive(z, y):
    return nn.functional.cross_entropy(z[:, 0] @ z[:, 1].T, torch.arange(len(z), device=z.device))


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    "make",
    [
        partial(Deep, extra=partial(nn.BatchNorm1d, 5)),
        partial(Deep, extra=lambda: nn.Sequential(nn.BatchNorm1d(5, momentum=None), nn.Dropout())),
        partial(Deep, loss=contrastive),
    ],
)
def test_coupled_rows_are_recomputed_and_not_split(make, accumulate):
    guard, model, free = run_pair(make, 10_000, accumulate_grad_batches=accumulate)
    assert distance(model, free) < 1e-10
    assert set(kinds(guard)) == {"recompute_enabled", "oom_recovered"}
    assert model.budget.forwards[-1] == (11, True)


def test_batches_that_fit_do_not_pay():
    data = as_loader([*loader(2), *loader(2, 3), *loader(1)])
    _, model, free = run_pair(partial(Deep, extra=partial(nn.BatchNorm1d, 5)), 15_000, data)
    assert distance(model, free) < 1e-10
    assert model.budget.forwards[-3:] == [(3, False), (3, False), (11, True)]


def test_independent_rows_are_recomputed_only_when_one_does_not_fit():
    guard, model, free = run_pair(Deep, 1000)
    assert distance(model, free) < 1e-10
    assert model.budget.forwards[-1][1]
    assert kinds(guard)["recompute_enabled"] == 1
    assert "inexact_split" not in kinds(guard)


def test_a_block_that_edits_its_input_drops_the_fallback():
    make = partial(Deep, extra=partial(nn.BatchNorm1d, 5), block=EditsInput)
    guard, *_ = run_pair(make, 15_000)
    assert "recompute_enabled" not in kinds(guard)
    assert "edits its input in place" in messages(guard, "inexact_split")[0]


def test_a_list_outside_the_blocks_gets_one_entry_a_step_and_one_inside_forbids_it():
    class Notes(Deep):
        def __init__(self, budget, is_inside):
            super().__init__(budget, extra=partial(nn.BatchNorm1d, 5))
            self.holder = self.middle[0] if is_inside else SimpleNamespace()
            self.holder.calls = []
            self.middle[0].layers[0].register_forward_hook(self.note)

        def note(self, *_):
            self.holder.calls.append(1)

        def on_train_batch_start(self, batch, batch_idx):
            self.holder.calls.clear()

    _, model, free = run_pair(partial(Notes, is_inside=False), 10_000)
    assert (distance(model, free) < 1e-10, model.holder.calls) == (True, [1])
    assert "recompute_enabled" not in kinds(run_pair(partial(Notes, is_inside=True), 10_000)[0])


class Rebinds(Block):
    def forward(self, branches):
        branches[0] = super().forward(branches[0])
        return branches


def test_a_block_that_rebinds_an_entry_of_its_input_is_recomputed_from_the_old_one():
    class Branching(Deep):
        def forward(self, x):
            return self.last(self.middle([self.first(x)])[0])

    make = partial(Branching, extra=partial(nn.BatchNorm1d, 5), block=Rebinds)
    guard, model, free = run_pair(make, 10_000)
    assert kinds(guard)["recompute_enabled"] == 1
    assert distance(model, free) < 1e-10


def test_a_loss_that_only_its_gradient_shows_to_be_coupled_is_recomputed():
    guard, model, free = run_pair(partial(Deep, loss=lambda z, y: z.sum() / z.exp().sum()), 10_000)
    assert set(kinds(guard)) == {"recompute_enabled", "oom_recovered"}
    assert distance(model, free) < 1e-10


def test_recompute_false_forbids_it():
    with pytest.raises(torch.OutOfMemoryError, match="recompute=False"):
        fit(Deep(1000), None, OOMRecovery(recompute=False))


def test_a_resumed_run_recomputes_too():
    make = partial(Deep, extra=partial(nn.BatchNorm1d, 5))
    fit(make(10_000), None, OOMRecovery()).save_checkpoint("saved.ckpt")
    guard, model, free = OOMRecovery(), make(10_000), make(None)
    fit(model, None, guard, max_epochs=2, ckpt_path="saved.ckpt")
    fit(free, max_epochs=2)
    assert "recompute_enabled" not in kinds(guard)
    assert model.budget.forwards[-1] == (11, True)
    assert distance(model, free) < 1e-10


def test_the_blocks_of_a_stage_are_chosen_and_not_the_stage():
    stages = nn.Sequential(*(nn.Sequential(Block(nn.ReLU), Block(nn.ReLU)) for _ in range(3)))
    assert find_blocks(stages) == [block for stage in stages for block in stage]
    assert find_blocks(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))) == []
