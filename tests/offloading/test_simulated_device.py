"""From a device to the host, with autograd's device thread."""

import pytest
import torch

from lightning_memguard.offloading.offloader import Offloader
from lightning_memguard.offloading.schedule import WatchSchedule
from lightning_memguard.offloading.store import Store
from tests.offloading import models
from tests.support import mock_cuda
from tests.support.isolation import run_on_mock_cuda

STEPS = [make for make in models.STEPS if make is not models.compiled_blocks]


class Peak:
    def __enter__(self):
        self.start = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()

    def __exit__(self, *_):
        self.end = torch.cuda.max_memory_allocated()


def at_a_third():
    found = {}
    for make in STEPS:
        expected = models.run(make, peak := Peak(), rows=1024, device="cuda")
        cap = mock_cuda.tensor_limit(peak.start + (peak.end - peak.start) // 3)
        # No folder can be made there, so nothing may need the file.
        offloader = Offloader(directory=f"{__file__}/none")
        actual = models.run(make, cap, offloader, rows=1024, device="cuda")
        found[make] = torch.equal(actual, expected), offloader.failures > 0, offloader.problem
    return found


def test_exact_at_a_third_of_the_peak():
    assert run_on_mock_cuda(at_a_third) == dict.fromkeys(STEPS, (True, True, None))


def some_of_everything(rows, device):
    nn = torch.nn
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


def fail_each_allocation(budget):
    memory, wrong = mock_cuda.card(), []
    expected = models.run(some_of_everything, rows=16, device="cuda")
    for n in range(1, 1000):
        contexts, before = (
            (mock_cuda.failing_at(n), Offloader(budget_bytes=budget)),
            memory.injected_failures,
        )
        used = torch.cuda.memory_allocated()
        actual = models.run(some_of_everything, *contexts, rows=16, device="cuda")
        if memory.injected_failures == before:
            return n, wrong
        if not torch.equal(actual, expected) or torch.cuda.memory_allocated() != used:
            wrong.append(n)
    raise AssertionError("the allocations did not end")


@pytest.mark.parametrize("budget", [None, pytest.param(0, marks=pytest.mark.slow)])
def test_a_failure_at_every_allocation_in_turn(budget):
    allocations, wrong = run_on_mock_cuda(fail_each_allocation, budget)
    assert allocations > 50
    assert wrong == []


def through_the_file(folder):
    tensor = torch.randn(1500, 1000, device="cuda").T
    loaded = Store(folder, host_limit_bytes=1).put(tensor).load()
    try:
        Store(f"{__file__}/none", host_limit_bytes=1).put(tensor)
    except OSError as error:
        return loaded.device.type, loaded.stride(), torch.equal(loaded, tensor), error.strerror


def test_a_full_host_sends_a_device_tensor_to_the_file(tmp_path):
    *found, refusal = run_on_mock_cuda(through_the_file, tmp_path)
    assert found == ["cuda", (1, 1000), True]
    assert refusal.startswith("cannot write to")


def watched_as_the_device_fills():
    memory, schedule = mock_cuda.card(), WatchSchedule(torch.device("cuda"))
    memory.total_bytes = 64 << 20
    torch.cuda.init()

    def steps():
        return [(schedule.wants(10), schedule.record(10, offloaded=False))[0] for _ in range(4)]

    found = [steps()]
    torch.cuda.set_per_process_memory_fraction(0.5)
    found.append(steps())
    _leak = torch.empty(3 << 20, device="cuda")
    found.append(steps())
    memory.others_bytes = 48 << 20  # A neighbour has taken the rest.
    return [*found, steps()], memory.synchronizations


def test_a_step_is_watched_once_the_device_has_less_room():
    (first, *later), synchronizations = run_on_mock_cuda(watched_as_the_device_fills)
    assert first == [True, True, True, False]
    assert later == [[True, False, False, False]] * 3
    assert synchronizations == 0
