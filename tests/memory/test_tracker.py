"""The breakdown of a plain loop."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_memguard._compat.tracking import result_bytes, with_host_allocations
from lightning_memguard.memory.breakdown import Allocation, Breakdown, Kind
from lightning_memguard.memory.owners import batch_tensors, kept_tensors, training_state
from lightning_memguard.memory.tracker import MemoryTracker

CPU = torch.device("cpu")


class Net(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.checkpointed, self.outputs = checkpointed, [torch.ones(100)]
        self.body = nn.Sequential(nn.Linear(8, 64), nn.Tanh())
        self.head = nn.Linear(64, 2, bias=False)

    def forward(self, x):
        body = checkpoint(self.body, x, use_reentrant=False) if self.checkpointed else self.body(x)
        return self.head(body).sum()


def tracked_step(net):
    optimizer, batch = torch.optim.Adam(net.parameters()), torch.ones(1000, 8)
    tracker = MemoryTracker(net, CPU)
    with tracker.tracking():
        for _ in range(2):
            tracker.begin_batch("forward")
            tracker.claim([*training_state(net, [optimizer]), *batch_tensors(batch)])
            net(batch).backward()
            tracker.phase = "update"
            optimizer.step()
            tracker.claim([*training_state(net, [optimizer]), *kept_tensors(net)])
    return tracker.timeline


def test_each_kind_has_its_bytes_at_the_peak():
    net = Net()
    weights = sum(each.nbytes for each in net.parameters())
    site, breakdown = tracked_step(net).peak()
    assert (site.phase, site.layer, site.operator) == ("backward", "body.1", "tanh_backward")
    kinds = {kind: breakdown.bytes_of(kind) for kind in Kind}
    assert kinds[Kind.WEIGHTS] == kinds[Kind.GRADIENTS] == weights
    assert kinds[Kind.OPTIMIZER_STATE] == 2 * weights + 3 * 4
    assert kinds[Kind.ACTIVATIONS] == pytest.approx(1000 * 64 * 4, abs=16)
    assert (kinds[Kind.BATCH], kinds[Kind.KEPT]) == (1000 * 8 * 4, 400)
    assert kinds[Kind.OTHER] == pytest.approx(2 * 1000 * 64 * 4, abs=16)
    assert breakdown.sections()["Largest tensors"][0] == (
        "body.1 (tanh), 1000 x 64 float32",
        256_000,
    )


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_backward_pass_is_attributed_by_layer(checkpointed):
    sites = tracked_step(Net(checkpointed)).sites
    layers = [site.layer for site in sites if site[:2] == (2, "backward") and site.operator == "mm"]
    assert layers == ["head", "head", "body.0"]


def test_tracking_keeps_nothing_alive_and_leaves_nothing_behind():
    net = Net()
    tracker = MemoryTracker(net, CPU)
    with tracker.tracking():
        tensor = torch.ones(256)
        view, storage = tensor[:2], weakref.ref(tensor.untyped_storage())
        del tensor
        assert tracker.live_bytes == 1024
        view.resize_(512)
        assert tracker.live_bytes == 2048
        del view
        assert (tracker.live_bytes, storage()) == (0, None)
    count = len(tracker.timeline.sites)
    net(torch.ones(1, 8))
    assert len(tracker.timeline.sites) == count
    assert not nn.modules.module._global_forward_pre_hooks


def test_unusual_tensors_and_transforms_run_under_it():
    net = nn.Embedding(10, 4, sparse=True)
    tracker = MemoryTracker(net, CPU)
    with tracker.tracking():
        net(torch.arange(3)).sum().backward()
        tracker.claim(training_state(net, []))
        gradient = torch.func.vmap(torch.func.grad(torch.sin))(torch.zeros(2))
        torch.eye(2).to_sparse_coo().to_dense()
    assert gradient.tolist() == [1, 1]
    assert Kind.GRADIENTS in {each.allocation.kind for each in tracker.timeline.lifetimes}


def test_repeated_blocks_count_together():
    layers = ["blocks.0.mlp", "blocks.11.mlp", "net.3", "conv2.up"]
    breakdown = Breakdown(tuple(Allocation(Kind.WEIGHTS, 10, layer) for layer in layers))
    assert breakdown.sections()["By layer"] == [
        ("blocks.*.mlp", 20),
        ("net.3", 10),
        ("conv2.up", 10),
    ]


def test_contract_the_cpu_allocator_reports_to_the_legacy_profiler():
    kept, changes = with_host_allocations(lambda: (torch.empty(100), torch.empty(50))[0])
    assert changes == [kept.nbytes, 200, -200]


def test_contract_a_result_s_size_is_known_without_computing_it():
    rows = torch.ones(1, 1).expand(2**20, 1)
    assert result_bytes(torch.ops.aten.mm.default, (rows, rows.T), {}) == 4 * 2**40
    assert result_bytes(torch.ops.aten.nonzero.default, (rows,), {}) == 0
