"""Advice is shown only if its facts hold and its bytes matter."""

import pytest
import torch
from torch import nn

from lightning_memguard.diagnosis.advice import tensors
from lightning_memguard.diagnosis.advice.tensors import Advice, best_first
from lightning_memguard.memory.breakdown import Allocation, Kind
from lightning_memguard.units import MIB


def test_what_frees_under_a_tenth_is_dropped():
    sizes = {"a": 99, "b": 100, "c": 400, "at the site": 99}
    candidates = [Advice(name, mib * MIB, name == "at the site") for name, mib in sizes.items()]
    assert best_first(candidates, needed_bytes=1000 * MIB) == ["c", "b"]


def test_a_trifle_is_dropped_even_if_nothing_else_was_measured():
    assert best_first([Advice("weights", 144), Advice("nothing", 0)], needed_bytes=288) == []


@pytest.mark.parametrize(("other_mib", "first"), [(390, "site"), (410, "other")])
def test_the_failed_work_leads_unless_something_else_frees_twice_as_much(other_mib, first):
    candidates = [Advice("other", other_mib * MIB), Advice("site", 200 * MIB, is_at_site=True)]
    assert best_first(candidates, needed_bytes=1000 * MIB)[0] == first


def test_each_tensor_counts_for_one_piece_of_advice():
    def saved(size_bytes, source, *shape):
        return Allocation(Kind.ACTIVATIONS, size_bytes, "", source, shape, "float32")

    alive = [
        saved(1, "saved for LogSoftmaxBackward0", 8, 5000),
        saved(10, "saved for SoftmaxBackward0", 2, 512, 512),
        saved(100, "saved for BmmBackward0", 2, 512, 64),
        saved(1000, "saved for ConvolutionBackward0", 2, 3, 512, 512),
    ]
    request = Allocation(Kind.OTHER, 20000, "stem")
    advice = tensors.for_computation(alive, request, nn.Linear(1, 5000), needs_gradients=True)
    assert [each.frees_bytes for each in advice] == [1, 10, 1100, 10000]


@pytest.mark.parametrize(("steps", "frees"), [(0, [(300, True)]), (1, [(400, True), (603, False)])])
def test_only_an_optimizer_that_has_its_state_is_told_of_temporaries(steps, frees):
    weight = nn.Parameter(torch.ones(100))
    weight.grad, adam = torch.ones(100), torch.optim.Adam([weight], foreach=True)
    for _ in range(steps):
        adam.step()
    advice = tensors.for_optimizer(adam, weight.device, in_update=True, can_shard=False)
    assert [(each.frees_bytes, each.is_at_site) for each in advice] == frees
