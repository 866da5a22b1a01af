"""Advice is shown only if its facts hold and its bytes matter."""

import pytest

from lightning_memguard.diagnosis.advice import tensors
from lightning_memguard.diagnosis.advice.ranking import Advice, best_first
from lightning_memguard.memory.breakdown import Allocation, Kind


def test_what_frees_under_a_tenth_is_dropped():
    candidates = [Advice("a", 99), Advice("b", 100), Advice("c", 400), Advice("d", 99, True)]
    assert best_first(candidates, needed_bytes=1000) == ["c", "b"]
    assert best_first([Advice("nothing", 0)], needed_bytes=0) == []


@pytest.mark.parametrize(("other_bytes", "first"), [(390, "site"), (410, "other")])
def test_the_failed_work_leads_unless_something_else_frees_twice_as_much(other_bytes, first):
    candidates = [Advice("other", other_bytes), Advice("site", 200, is_at_site=True)]
    assert best_first(candidates, needed_bytes=1000)[0] == first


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
    advice = tensors.for_computation(alive, request, ("head", 5000), needs_gradients=True)
    assert [each.frees_bytes for each in advice] == [1, 10, 1100, 10000]


def test_an_optimizer_that_lacks_its_state_is_not_told_of_temporaries():
    facts = tensors.OptimizerFacts("Adam", 100, 300, 400, ("fused=True",))
    (advice,) = tensors.for_optimizer(facts, can_shard=False)
    assert (advice.frees_bytes, advice.is_at_site) == (300, True)
