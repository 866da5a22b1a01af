"""One rank runs out of memory and recovers alone. The other cannot tell."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from lightning_memguard import offload_on_oom
from lightning_memguard.offloading.offloader import Offloader
from lightning_memguard.probes.data_cap import host_cap, prepare_host
from lightning_memguard.probes.overflow import is_in_overflow
from tests.end_to_end.capped import needs_cap
from tests.offloading import models
from tests.offloading.meters import DataPeak, EverythingMoves, FailsAfter
from tests.support.ranks import run_ranks

pytestmark = [needs_cap, pytest.mark.cpu_only]
WIDTH = 256


def sharded():
    """Each block's weights are as large as an activation, so unsharding them can fail too."""
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Tanh()) for _ in range(16)]
    net, mesh = nn.Sequential(*blocks), init_device_mesh("cpu", (2,))
    for module in (*blocks, net):
        fsdp.fully_shard(module, mesh=mesh)
    return net, lambda: net(torch.randn(2 * WIDTH, WIDTH)).square().mean()


def gathering():
    net = nn.parallel.DistributedDataParallel(models.layers(24))

    def loss():
        codes = net(torch.randn(8, 512, models.WIDTH)).mean(1)
        everyone = torch.cat(differentiable.all_gather(codes))
        return nn.functional.cross_entropy(codes @ everyone.T, torch.arange(8))

    return net, loss


# FSDP2 cannot run on a CPU in older versions of torch.
STEPS = [gathering, sharded] if hasattr(torch.cpu.Stream, "record_event") else [gathering]


def train(make, cap, offloading):
    torch.manual_seed(0)
    net, loss_of = make()
    optimizer = torch.optim.AdamW(net.parameters())
    torch.manual_seed(dist.get_rank())
    moved = []
    with cap:
        for _ in range(2):
            with offloading() as step:
                loss_of().backward()
                optimizer.step()
            optimizer.zero_grad()
            moved.append(step is not None and step.offloaded_bytes > 0)
    local = [getattr(one, "to_local", one.detach)().flatten() for one in net.parameters()]
    return torch.cat(local), moved


def collective_calls():
    mode = FailsAfter("allreduce_")
    with contextlib.suppress(torch.OutOfMemoryError), mode, Offloader().watch():
        dist.all_reduce(torch.ones(1))
    return mode.calls


def moves_during_a_collective():
    with EverythingMoves():
        summed, other = torch.ones(1024), torch.ones(1024)
        work = dist.all_reduce(summed, async_op=True)
        other.sin()
        work.wait()
    return [is_in_overflow(one.untyped_storage()) for one in (summed, other)], summed.sum().item()


def one_rank_capped():
    prepare_host()
    dist.init_process_group("gloo")
    found = {}
    for make in STEPS:
        expected, _ = train(make, DataPeak(), contextlib.nullcontext)
        train(make, free := DataPeak(), contextlib.nullcontext)
        cap = host_cap(free.peak // 4) if dist.get_rank() == 1 else contextlib.nullcontext()
        weights, moved = train(make, cap, offload_on_oom)
        found[make] = torch.equal(weights, expected), moved
    found[collective_calls] = collective_calls()
    found[moves_during_a_collective] = moves_during_a_collective()
    dist.barrier()
    return found


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(one_rank_capped)


@pytest.mark.parametrize("make", STEPS)
def test_the_capped_rank_recovers_alone(make, ranks):
    assert [rank[make] for rank in ranks] == [(True, [False, False]), (True, [True, True])]


def test_a_collective_is_never_repeated(ranks):
    assert [rank[collective_calls] for rank in ranks] == [1, 1]


def test_what_a_collective_works_on_stays_in_place(ranks):
    assert [rank[moves_during_a_collective] for rank in ranks] == [([False, True], 2048)] * 2
