"""Overflow memory on CUDA, under a memory fraction and on a full card."""

import contextlib
import gc

import pytest
import torch
from torch import nn

from lightning_memguard import offload_on_oom
from lightning_memguard.offloading import pinned
from lightning_memguard.offloading.offloader import Offloader
from lightning_memguard.probes.overflow import is_in_overflow
from lightning_memguard.units import MIB
from tests.gpu.capped import ballast, cap, sized
from tests.offloading import models, workloads
from tests.offloading.meters import EverythingMoves, FailsAfter
from tests.support import mock_cuda

pytestmark = pytest.mark.gpu
mock_only = pytest.mark.skipif(not mock_cuda.is_loaded(), reason="needs the mock's switches")
# On a card, activations of 32 MiB, so that the allocator's segments do not blur the cap.
ROWS = sized(real=2**18, mock=4096)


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


def attention(rows, device):
    net = nn.MultiheadAttention(64, 1, batch_first=True).to(device)
    x = torch.randn(4, 128, 64, device=device)

    def loss():
        with torch.autocast(device, torch.bfloat16):
            return net(x, x, x, need_weights=False)[0].float().square().mean()

    return net, loss


class Peak:
    def __enter__(self):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        self.bytes = -torch.cuda.memory_allocated()

    def __exit__(self, *_):
        self.bytes += torch.cuda.max_memory_allocated()


def assert_same(actual, expected):
    """On a card atomics add in any order, and cuDNN chooses its algorithm by the free memory."""
    tolerance = sized(real=1e-4, mock=0)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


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
def test_a_deep_step_at_a_third_of_its_peak(make):
    models.run(make, rows=ROWS, device="cuda")  # Libraries make their workspaces.
    expected = models.run(make, peak := Peak(), rows=ROWS, device="cuda")
    offloading = offload_on_oom()
    assert_same(
        models.run(make, cap(peak.bytes / 3), offloading, rows=ROWS, device="cuda"), expected
    )
    assert offloading.offloaded_bytes > peak.bytes / 3


@pytest.mark.parametrize("limit", [cap, pytest.param(ballast, marks=pytest.mark.whole_card)])
@pytest.mark.parametrize("make", workloads.WORKLOADS[:-2])
def test_a_run_whose_single_tensors_do_not_fit(make, limit):
    workloads.train(make, device="cuda")
    expected = workloads.train(make, peak := Peak(), device="cuda")
    offloading = offload_on_oom()
    actual = workloads.train(make, limit(peak.bytes / 10), offloading, device="cuda")
    assert offloading.offloaded_bytes > 0
    # AdamW magnifies the rounding of a gradient near zero, up to its learning rate.
    torch.testing.assert_close(actual, expected, rtol=0, atol=sized(real=4e-3, mock=0))
    assert_same(actual.sub(expected).abs().median(), torch.zeros(()).double())


@pytest.mark.real_gpu
@pytest.mark.parametrize("make", [on_a_side_stream, recurrent, attention, convolutions])
def test_kernels_work_in_host_memory(make):
    expected = models.run(make, rows=4096, device="cuda")
    assert_same(models.run(make, moving := EverythingMoves(), rows=4096, device="cuda"), expected)
    assert moving.usage.offloaded_bytes > 0


@pytest.mark.real_gpu
def test_a_retry_draws_the_same_mask():
    contexts = FailsAfter("native_dropout"), Offloader().watch()
    actual = models.run(models.dropout, *contexts, device="cuda")
    assert torch.equal(actual, models.run(models.dropout, device="cuda"))


@pytest.mark.real_gpu
def test_what_a_cuda_graph_may_have_recorded_stays_in_place():
    x, graph = torch.ones(1024, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = x * 2
    with cap(0), Offloader(long_lived=lambda: [x]).watch() as usage:
        x[:1].expand(64 * MIB).sin()
    x.add_(1)
    graph.replay()
    assert (usage.offloaded_bytes, doubled.sum().item()) == (256 * MIB, 4096)
    del graph, doubled
    torch.cuda.empty_cache()


def test_a_model_that_does_not_fit_is_moved_to_the_card_and_later_comes_back(tmp_path):
    net, offloader = nn.Linear(4096, 4096), Offloader()
    expected, before = net.weight.detach().clone(), torch.cuda.memory_allocated()
    with cap(2 * MIB), offloader.watch():
        net.cuda()
    assert (offloader.overflow_bytes, net.weight.is_cuda) == (64 * MIB, True)
    assert torch.cuda.memory_allocated() - before < 40 * MIB
    torch.save(net.state_dict(), tmp_path / "saved")
    offloader.bring_back()
    assert offloader.overflow_bytes == 0
    assert torch.equal(net.weight.cpu(), expected)
    assert torch.equal(torch.load(tmp_path / "saved", "cpu")["weight"], expected)


def test_a_matrix_product_fetches_its_operands_and_a_pointwise_operator_does_not():
    offloader = Offloader()
    with offloader.watch():
        with cap(0):
            matrix = torch.ones(4096, 4096, device="cuda")
        matrix.sin()
        assert is_in_overflow(matrix.untyped_storage())
        assert (matrix[:1] @ matrix).unique().tolist() == [4096]
        assert not is_in_overflow(matrix.untyped_storage())


def test_a_storage_that_is_resized_by_hand_overflows():
    tensor = torch.ones(4, device="cuda")
    with cap(0), Offloader().watch() as usage:
        tensor.untyped_storage().resize_(64 * MIB)
    assert (usage.overflow_bytes, tensor.tolist()) == (64 * MIB, [1] * 4)


def test_the_cache_is_flushed_for_a_library_that_allocates_from_the_driver():
    error = RuntimeError(
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
    )
    x = torch.ones(2, 2, device="cuda")
    torch.empty(64 * MIB, device="cuda")
    before = torch.cuda.memory_reserved()
    with FailsAfter("mm", error=error), Offloader().watch() as usage:
        assert (x @ x).sum() == 8
    assert (usage.offloaded_bytes, torch.cuda.memory_reserved() < before) == (0, True)


def problem_of(offloader):
    with pytest.raises(torch.OutOfMemoryError), cap(0), offloader.watch() as usage:
        torch.ones(16 * MIB, device="cuda")
    assert torch.ones(4, device="cuda").sum() == 4
    return usage.problem


def test_the_hosts_limit_is_kept():
    problem = problem_of(Offloader(host_limit_bytes=32 * MIB))
    assert problem == "cannot pin 64 MiB of host memory: the host can spare only 0 bytes"


@mock_only
def test_a_driver_that_refuses_to_pin_is_named(monkeypatch):
    monkeypatch.setattr(
        mock_cuda.card(), "pinned_limit_bytes", mock_cuda.card().pinned_bytes + 8 * MIB
    )
    assert problem_of(Offloader()).endswith("the driver refused with error 2")


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (pinned.platform, "release", lambda: "5.15.153.1-microsoft-standard-WSL2", "WSL"),
        (torch, "mm", lambda left, right, out: out, "self-test"),
    ],
)
def test_a_card_that_cannot_use_host_memory_gets_none(owner, name, value, reason, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    monkeypatch.setattr(pinned, "_why_unusable", pinned._why_unusable.__wrapped__)
    assert reason in problem_of(Offloader())


@mock_only
def test_ever_larger_tensors_do_not_pile_up_pinned_memory():
    offloader, card = Offloader(), mock_cuda.card()
    with cap(0), offloader.watch():
        before = card.pinned_bytes
        for size in range(24, 64, 8):
            torch.empty(size * MIB, dtype=torch.uint8, device="cuda")
            assert card.pinned_bytes - before == size * MIB
    offloader.bring_back()
    assert card.pinned_bytes == before


def some_of_everything(rows, device):
    kinds = lambda: nn.BatchNorm1d(models.WIDTH), lambda: nn.ReLU(True), lambda: nn.Dropout(0.3)
    net = nn.Sequential(nn.Embedding(9, models.WIDTH), models.layers(1, *kinds), models.layers(1))
    net, tokens = net.to(device), torch.randint(9, (rows,), device=device)

    def loss():
        hidden = net[:2](tokens)
        for use_reentrant in (True, False):
            hidden = models.checkpoint(net[2], hidden, use_reentrant=use_reentrant)
        hidden = (hidden + torch.randn_like(hidden)).index_add(0, tokens, hidden[tokens])
        with torch.autocast(device, torch.bfloat16):
            output = net[2](hidden).float()
        (slope,) = torch.autograd.grad(output.sum(), hidden, create_graph=True)
        return nn.functional.cross_entropy(output, tokens) + slope.square().mean()

    return net, loss


@contextlib.contextmanager
def failing_at(n):
    """Counts from the entry, when the model has been made."""
    with mock_cuda.failing_at(n):
        yield


@mock_only
def test_a_failure_at_every_allocation_in_turn():
    card, offloader = mock_cuda.card(), Offloader()
    expected = models.run(some_of_everything, offloader.watch(), rows=16, device="cuda")
    for n in range(1, 1000):
        before = card.injected_failures
        contexts = offloader.watch(), failing_at(n)
        actual = models.run(some_of_everything, *contexts, rows=16, device="cuda")
        assert torch.equal(actual, expected), n
        if card.injected_failures == before:
            break
    assert 50 < n < 999
