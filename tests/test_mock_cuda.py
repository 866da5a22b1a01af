"""Mock CUDA does what other tests rely on."""

import pytest
import torch

from lightning_memguard import explain
from lightning_memguard.units import MIB
from tests.callbacks.models import Model, loader
from tests.gpu.capped import ballast
from tests.support import mock_cuda
from tests.support.isolation import run_on_mock_cuda
from tests.support.trainers import quiet_trainer


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def the_real_allocator_fails_on_a_full_card():
    for fill in (mock_cuda.headroom, ballast):
        with fill(30 * MIB):
            held = block(2 * MIB)
            assert torch.cuda.memory_reserved() == 20 * MIB
            assert torch.cuda.mem_get_info()[0] == 10 * MIB
            with pytest.raises(torch.OutOfMemoryError) as caught:
                block(19 * MIB)
        assert explain(caught.value).requested == 20 * MIB
        del held
        block(19 * MIB)


def limits_the_bytes_of_tensors():
    _held = block(1000)
    with mock_cuda.tensor_limit(MIB):
        block(MIB - 1024)
        with pytest.raises(torch.OutOfMemoryError) as caught:
            block(MIB)
    assert explain(caught.value).cause == "too_large"
    block(MIB)
    assert mock_cuda.card().injected_failures == 1


def fails_the_nth_allocation_once():
    with mock_cuda.failing_at(2):
        held = block(1)
        with pytest.raises(torch.OutOfMemoryError):
            held + held
        block(1)


def refuses_mixed_devices_and_counts_waits():
    card, ones = mock_cuda.card(), torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(2)
    before = card.synchronizations
    assert (ones * torch.tensor(2.0)).sum().item() == 4
    assert card.synchronizations == before + 1


def trains_as_the_cpu_does():
    trained = {}
    for options in ({}, {"accelerator": "cpu"}):
        torch.manual_seed(0)
        model, trainer = Model(), quiet_trainer(**options)
        trainer.fit(model, loader(3))
        trained[trainer.strategy.root_device.type] = model.state_dict()
    torch.testing.assert_close(trained["cuda"], trained["cpu"])


def updates_batchnorms_statistics():
    norm = torch.nn.BatchNorm1d(1, momentum=1.0).cuda()
    norm(torch.tensor([[1.0], [3.0]], device="cuda")).sum().backward()
    assert (norm.running_mean.item(), norm.running_var.item()) == (2, 2)


def draws_by_the_cards_generator():
    host_state, card_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(card_state)
    assert torch.rand(4, device="cuda").tolist() == first.tolist() != second.tolist()
    assert torch.equal(torch.get_rng_state(), host_state)


@pytest.mark.parametrize(
    "check",
    [
        the_real_allocator_fails_on_a_full_card,
        limits_the_bytes_of_tensors,
        fails_the_nth_allocation_once,
        refuses_mixed_devices_and_counts_waits,
        trains_as_the_cpu_does,
        updates_batchnorms_statistics,
        draws_by_the_cards_generator,
    ],
)
def test_the_mock(check):
    run_on_mock_cuda(check)


def test_another_torch_gives_a_reason_to_skip(monkeypatch):
    monkeypatch.setattr(mock_cuda.build, "TORCH_RELEASE", "1.0")
    assert mock_cuda.build.why_unavailable()
