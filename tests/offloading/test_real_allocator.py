"""Each kind of step gives the same bits at a third of its peak, under `RLIMIT_DATA`."""

import shutil

import lightning.fabric
import pytest
import torch

from lightning_memguard import offload_on_oom
from lightning_memguard.offloading.offloader import Offloader
from lightning_memguard.probes.data_cap import host_cap, prepare_host
from tests.end_to_end.capped import needs_cap
from tests.offloading import models
from tests.offloading.meters import DataPeak
from tests.support.isolation import run_isolated
from tests.support.torch_features import needs_compile_under_modes

pytestmark = [needs_cap, pytest.mark.cpu_only]
ROWS = 4096


def at_a_third(steps):
    prepare_host()
    found = {}
    for make in steps:
        expected = models.run(make, rows=ROWS)
        models.run(make, free := DataPeak(), rows=ROWS)
        actual = models.run(make, host_cap(free.peak // 3), offloader := Offloader(), rows=ROWS)
        found[make] = torch.equal(actual, expected), offloader.offloaded_bytes / free.peak
    return found


@pytest.fixture(scope="module")
def results():
    return run_isolated(at_a_third, models.STEPS)


@pytest.mark.parametrize("make", models.STEPS)
def test_exact_at_a_third_of_the_peak(make, results):
    is_same, share_moved = results[make]
    assert is_same
    assert share_moved > 0.5


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler")
@needs_compile_under_modes
def test_room_is_made_ahead_for_inductors_kernels():
    ((is_same, share_moved),) = run_isolated(at_a_third, [models.inductor_blocks]).values()
    assert is_same
    assert share_moved > 0.5


def train_with_fabric(cap):
    torch.manual_seed(0)
    fabric = lightning.fabric.Fabric(accelerator="cpu")
    net, _ = models.batch_norm(2, "cpu")
    net, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters()))
    batches, moved = [torch.randn(rows, models.WIDTH) for rows in (ROWS, 64, ROWS)], []
    with cap:
        for batch in batches:
            with offload_on_oom() as step:
                fabric.backward(net(batch).square().mean())
                optimizer.step()
            optimizer.zero_grad()
            moved.append(step.offloaded_bytes > 0)
    return [value.tolist() for value in net.state_dict().values()], moved


def fabric_free_and_capped():
    prepare_host()
    train_with_fabric(DataPeak())
    expected, _ = train_with_fabric(free := DataPeak())
    return expected, *train_with_fabric(host_cap(free.peak // 3))


def test_fabric_ends_on_the_same_weights_and_a_small_batch_moves_nothing():
    expected, weights, moved = run_isolated(fabric_free_and_capped)
    assert weights == expected
    assert moved == [True, False, True]
