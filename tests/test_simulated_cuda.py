"""The simulated device does what other tests rely on."""

import pytest
import torch

from lightning_memguard import explain
from tests.callbacks.models import Model, loader
from tests.support import simulated_cuda
from tests.support.isolation import run_on_simulated_cuda
from tests.support.simulated_cuda import build
from tests.support.trainers import quiet_trainer


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def counts_and_caps_bytes():
    memory = simulated_cuda.memory()
    held = block(1000)
    block(2048)
    assert (memory.used_bytes, memory.peak_bytes) == (1024, 3072)
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (1024, 3072)
    with memory.capped(2**20), pytest.raises(torch.OutOfMemoryError) as caught:
        block(2**20)
    assert explain(caught.value).cause == "too_large"
    block(2**20)
    del held
    assert (memory.used_bytes, memory.allocations, memory.failures) == (0, 4, 1)


def fails_the_nth_allocation_once():
    with simulated_cuda.memory().failing_at(2):
        block(1)
        with pytest.raises(torch.OutOfMemoryError):
            block(1)
        block(1)


def refuses_mixed_devices_and_counts_waits():
    memory, ones = simulated_cuda.memory(), torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(2)
    before = memory.synchronizations
    assert (ones * torch.tensor(2.0)).sum().item() == 4
    assert memory.synchronizations == before + 1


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


@pytest.mark.parametrize(
    "check",
    [
        counts_and_caps_bytes,
        fails_the_nth_allocation_once,
        refuses_mixed_devices_and_counts_waits,
        trains_as_the_cpu_does,
        updates_batchnorms_statistics,
    ],
)
def test_the_device(check):
    run_on_simulated_cuda(check)


def test_another_torch_gives_a_reason_to_skip(monkeypatch):
    monkeypatch.setattr(build, "TORCH_RELEASE", "1.0")
    assert "needs" in build.why_unavailable()
