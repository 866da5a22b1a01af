import re

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_memguard import LeakDetector
from tests.support import mock_cuda
from tests.support.isolation import run_isolated
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.gpu


class Lit(pl.LightningModule):
    """Each step makes half a MiB of activations on the device, and may keep them."""

    def __init__(self, keep):
        super().__init__()
        self.keep, self.layer = keep, torch.nn.Linear(8, 8192)
        self.outputs, self.total = [], 0

    def training_step(self, batch):
        output = self.layer(batch)
        if self.keep == "outputs":
            self.outputs.append(output.detach())
        if self.keep == "pinned":
            self.outputs.append(output.detach().cpu().pin_memory())
        if self.keep == "total":
            self.total += output.square().mean()  # No backward runs through it, so `output` stays.
        return output.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def device_leaks(keep):
    detector = LeakDetector()
    loader = DataLoader(torch.randn(450 * 16, 8), batch_size=16)
    quiet_trainer(detector, accelerator="cuda", devices=1).fit(Lit(keep), loader)
    return detector.events


@pytest.mark.parametrize("keep", ["outputs", "total"])
def test_a_device_leak_is_named_within_400_steps(keep):
    events = run_isolated(device_leaks, keep)
    # The simulated device's memory is the host's, which therefore grows too.
    (event,) = events[:1] if mock_cuda.is_loaded() else events
    rate_kib = re.search(r"device memory has grown by (\d+) KiB a step", event.message)
    assert event.kind == "leak"
    assert event.step <= 400
    assert rate_kib, event.message
    assert int(rate_kib[1]) == pytest.approx(512, rel=0.1)
    assert "steps away" in event.message
    assert f"Lit.{keep} holds" in event.message


@pytest.mark.real_gpu
def test_a_leak_of_pinned_memory_is_named():
    (event,) = run_isolated(device_leaks, "pinned")
    assert "host memory has grown" in event.message
    assert "Lit.outputs holds" in event.message


def test_a_healthy_run_on_the_device_is_quiet():
    assert run_isolated(device_leaks, None) == []
