"""Offloading to the host, under a cap on CUDA's allocator."""

import gc

import pytest
import torch
from torch import nn

from lightning_memguard.offloading.offloader import Offloader
from lightning_memguard.offloading.schedule import WatchSchedule
from lightning_memguard.offloading.store import Store
from lightning_memguard.probes.data_cap import cuda_cap
from tests.offloading import models
from tests.offloading.meters import FailsAfter
from tests.support import mock_cuda

pytestmark = pytest.mark.gpu
# Activations of 32 MiB, so that the allocator's segments do not blur the cap.
ROWS = 2048 if mock_cuda.is_loaded() else 2**18


def convolutions(rows, device):
    layers = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(16)]
    net = nn.Sequential(*sum(layers, ())).to(device, memory_format=torch.channels_last)
    x = torch.randn(rows // 256, 32, 16, 16, device=device)
    return net, lambda: net(x).square().mean()


def on_a_side_stream(rows, device):
    net, loss_of = models.batch_norm(rows, device)

    def loss():
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            value = loss_of()
        torch.cuda.current_stream().wait_stream(stream)
        return value

    return net, loss


def recurrent(rows, device):
    net = nn.LSTM(8, 8, num_layers=3, dropout=0.3).to(device)
    x = torch.randn(16, 4, 8, device=device)
    return net, lambda: net(net(x)[0])[0].square().mean()


class Peak:
    def __enter__(self):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        self.bytes = -torch.cuda.memory_allocated()

    def __exit__(self, *_):
        self.bytes += torch.cuda.max_memory_allocated()


@pytest.fixture(autouse=True)
def _deterministic(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.mark.parametrize(
    "make",
    [
        models.batch_norm,
        models.dropout,
        models.in_batch_negatives,
        models.stacked_pairs,
        models.gradient_penalty,
        models.reentrant_checkpoint,
        models.non_reentrant_checkpoint,
        models.autocast,
        pytest.param(convolutions, marks=pytest.mark.real_gpu),
        pytest.param(models.inductor_blocks, marks=pytest.mark.real_gpu),
    ],
)
def test_the_same_bits_at_two_fifths_of_the_peak(make):
    models.run(make, rows=ROWS, device="cuda")  # Libraries make their workspaces.
    expected = models.run(make, peak := Peak(), rows=ROWS, device="cuda")
    offloader = Offloader()
    actual = models.run(make, cuda_cap(int(0.4 * peak.bytes)), offloader, rows=ROWS, device="cuda")
    assert offloader.offloaded_bytes > peak.bytes / 3
    assert torch.equal(actual, expected)


@pytest.mark.real_gpu
@pytest.mark.parametrize("make", [on_a_side_stream, recurrent])
def test_the_same_bits_with_everything_offloaded(make):
    expected = models.run(make, rows=ROWS, device="cuda")
    actual = models.run(make, offloader := Offloader(budget_bytes=0), rows=ROWS, device="cuda")
    assert offloader.offloaded_bytes > 0
    assert torch.equal(actual, expected)


@pytest.mark.real_gpu
def test_a_retry_draws_the_same_mask():
    actual = models.run(models.dropout, FailsAfter("native_dropout"), Offloader(), device="cuda")
    assert torch.equal(actual, models.run(models.dropout, device="cuda"))


def test_a_full_host_sends_a_tensor_to_the_file(tmp_path):
    tensor = torch.randn(1500, 1000, device="cuda").T
    loaded = Store(tmp_path, host_limit_bytes=1).put(tensor).load()
    torch.testing.assert_close(loaded, tensor, rtol=0, atol=0, check_stride=True)


def test_a_step_is_watched_after_a_cap_is_set():
    schedule = WatchSchedule(torch.ones(1, device="cuda").device)
    for _ in range(4):
        schedule.wants(10)
        schedule.record(10, offloaded=False)
    assert not schedule.wants(10)
    with cuda_cap(2**20):
        assert schedule.wants(10)
