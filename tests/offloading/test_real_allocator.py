"""Each kind of step gives the same bits at a quarter of its peak, under `RLIMIT_DATA`."""

import os
import shutil
import subprocess
import sys
import warnings
from functools import partial

import lightning.fabric
import pytest
import torch
from torch import nn

from lightning_memguard import offload_on_oom
from lightning_memguard.probes.data_cap import host_cap, prepare_host, return_freed_memory
from lightning_memguard.units import MIB
from tests.end_to_end.capped import needs_cap
from tests.offloading import models, workloads
from tests.offloading.meters import DataPeak
from tests.support.isolation import run_isolated
from tests.support.steps import quick_collections
from tests.support.torch_features import needs_compile_under_modes

pytestmark = [needs_cap, pytest.mark.cpu_only]
# A quarter of each peak is then more than Python and the math libraries need for themselves.
ROWS = 12_288


def at_a_quarter(run, make):
    prepare_host()
    run(make, DataPeak())  # It compiles, imports and fills the libraries' caches.
    run(make, free := DataPeak())
    actual = run(make, host_cap(free.peak // 4), offloading := offload_on_oom())
    return torch.equal(actual, run(make)), offloading.offloaded_bytes > free.peak / 2


def run_step(make, *contexts):
    return models.run(make, *contexts, rows=ROWS)


@pytest.mark.parametrize("make", models.STEPS)
def test_a_deep_step_is_exact(make):
    assert run_isolated(at_a_quarter, run_step, make) == (True, True)


@pytest.mark.parametrize("make", workloads.WORKLOADS[:-2])
def test_a_run_whose_single_tensors_do_not_fit_is_exact(make):
    assert run_isolated(at_a_quarter, workloads.train, make) == (True, True)


def in_a_fresh_heap(make):
    """The capped run is first, since the heap that small tensors have grown would serve it."""
    prepare_host()
    workloads.train(partial(workloads.many_small_tensors, count=1), offload_on_oom())
    actual = workloads.train(make, host_cap(10 * MIB), offloading := offload_on_oom())
    return torch.equal(actual, workloads.train(make)), offloading.offloaded_bytes > 10 * MIB


@pytest.mark.parametrize(
    "make",
    [
        partial(workloads.packed_sequences, width=96),
        partial(workloads.many_small_tensors, count=600),
    ],
    ids=["packed", "chain"],
)
def test_small_tensors_leave_python_some_memory(make):
    assert run_isolated(in_a_fresh_heap, make) == (True, True)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler")
@needs_compile_under_modes
def test_memory_is_freed_ahead_for_inductors_kernels():
    assert run_isolated(at_a_quarter, run_step, models.inductor_blocks) == (True, True)


# Each resizes an empty result, which a failed allocation leaves with a shape and no memory.
RESIZING = {
    "abs": torch.abs,
    "l1_loss": lambda x: nn.functional.l1_loss(x, x.flip(0)),
    "isfinite": lambda x: x.isfinite().float(),
    "arange": lambda x: torch.arange(x.numel()),
    "add": lambda x: torch.add(x, 1, out=torch.empty(0)),
    "mm": lambda x: torch.mm(x[:, :4], x[:4], out=torch.empty(0)),
    "mse_loss": lambda x: nn.functional.mse_loss(x, x.flip(0)),
}


def resizing_operators():
    prepare_host()
    x, found = torch.randn(1024, 2048), {}
    with quick_collections(), warnings.catch_warnings(record=True) as caught:
        with offload_on_oom():
            x.sum()
        for name, operator in RESIZING.items():
            expected = operator(x).sum()
            with host_cap(6 * MIB), offload_on_oom() as offloading:
                found[name] = bool(operator(x).sum() == expected and offloading.offloaded_bytes)
    return found, [str(each.message) for each in caught]


def test_operators_that_resize_their_result_are_exact_and_silent():
    assert run_isolated(resizing_operators) == (dict.fromkeys(RESIZING, True), [])


WATCHES_SMALL_OPERATORS = """
import torch
from lightning_memguard import offload_on_oom
from lightning_memguard.probes.data_cap import data_bytes, host_cap
with offload_on_oom():
    torch.ones(1)
with host_cap(2**30), offload_on_oom():
    before, kept = data_bytes(), [torch.ones(4096) for _ in range(100)]
    print(data_bytes() - before)
"""


def test_watching_under_a_ulimit_does_not_grow_the_heap_with_glibcs_own_settings(monkeypatch):
    monkeypatch.delenv("MALLOC_MMAP_THRESHOLD_")
    grown = subprocess.check_output([sys.executable, "-c", WATCHES_SMALL_OPERATORS], timeout=120)
    assert int(grown) < 8 * MIB


def offload_in_a_fork():
    prepare_host()
    with offload_on_oom():
        torch.ones(1)
    if not (child := os.fork()):
        try:
            with host_cap(6 * MIB), offload_on_oom():
                os._exit(int(torch.ones(4 * MIB).sum()) != 4 * MIB)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1]


def test_a_forked_process_has_overflow_memory_of_its_own():
    assert run_isolated(offload_in_a_fork) == 0


def convolutions_with_mkldnn():
    return_freed_memory()
    expected = workloads.train(workloads.large_images, free := DataPeak())
    actual = workloads.train(workloads.large_images, host_cap(free.peak // 4), offload_on_oom())
    return expected.numpy(), actual.numpy(), torch.backends.mkldnn.enabled


def test_a_convolution_that_mkldnn_cannot_serve_runs_without_it():
    expected, actual, is_enabled = run_isolated(convolutions_with_mkldnn)
    # AdamW magnifies the rounding of a bias before BatchNorm, whose true gradient is zero.
    assert actual == pytest.approx(expected, abs=3e-3)
    assert actual[0] == pytest.approx(expected[0], rel=1e-3)
    assert is_enabled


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
    return expected, *train_with_fabric(host_cap(free.peak // 2))


def test_fabric_ends_on_the_same_weights_and_a_small_batch_moves_nothing():
    expected, weights, moved = run_isolated(fabric_free_and_capped)
    assert weights == expected
    assert moved == [True, False, True]
