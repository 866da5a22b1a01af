"""What moves and when, what comes back, and what is left afterwards."""

import gc
import math
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lightning_memguard import offload_on_oom
from lightning_memguard.offloading.offloader import FailedOperator, Offloader
from lightning_memguard.probes.overflow import is_in_overflow, overflow_bytes
from tests.offloading import models, workloads
from tests.offloading.meters import EverythingMoves, FailsAfter, files_open_in
from tests.support.memory_limit import MemoryLimit

pytestmark = pytest.mark.cpu_only
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SIZE, BYTES = 1024, 4096
NOWHERE = f"{__file__}/none"


def outside(*tensors):
    return [is_in_overflow(tensor.untyped_storage()) for tensor in tensors]


@pytest.fixture(scope="module")
def free():
    return models.run(models.batch_norm, limit := MemoryLimit()), limit.peak_bytes


@pytest.mark.parametrize("share", [0.8, 0.5, 0.25])
def test_only_what_is_needed_moves(free, share):
    expected, peak = free
    limit, offloading = MemoryLimit(share * peak), offload_on_oom()
    assert torch.equal(models.run(models.batch_norm, limit, offloading), expected)
    assert 1 - share <= offloading.offloaded_bytes / peak + 0.01 < 1.1 - share
    assert limit.peak_bytes <= share * peak


@pytest.mark.parametrize("make", models.STEPS[:-1])
def test_a_step_is_exact_with_no_memory_at_all(make):
    actual = models.run(make, MemoryLimit(0), Offloader().watch(), rows=32)
    assert torch.equal(actual, models.run(make, rows=32))


@pytest.mark.parametrize("options", [{"foreach": True}, {"foreach": False}, {"fused": True}])
def test_updates_are_exact_with_no_memory_at_all(options):
    def make(device):
        net, rows = (
            models.layers(1, lambda: nn.BatchNorm1d(models.WIDTH)),
            torch.randn(8, models.WIDTH),
        )
        return net, lambda: net(rows).sin().sum()

    actual = workloads.train(make, MemoryLimit(0), Offloader().watch(), **options)
    assert torch.equal(actual, workloads.train(make, **options))


def test_the_oldest_idle_tensor_moves_first_and_long_lived_ones_last():
    with MemoryLimit(4 * BYTES):
        weight, state = torch.ones(SIZE), torch.ones(SIZE)
        with Offloader(long_lived=lambda: [weight, state]).watch() as usage:
            used, idle = weight * 2, weight * 3
            first = used + 1
            assert outside(weight, state, used, idle, first) == [False, False, False, True, False]
            torch.stack([used, first])[0].clone()
            assert outside(weight, state, used, first) == [True, True, False, False]
    assert (usage.failures, usage.problem, usage.failed_operator) == (3, None, None)
    assert usage.operators == 6
    assert (usage.overflow_bytes, usage.allocated_bytes) == (4 * BYTES, 6 * BYTES)
    assert torch.stack([weight, state, idle]).tolist() == [[1] * SIZE, [1] * SIZE, [3] * SIZE]


def test_nothing_moves_for_a_result_that_could_never_fit():
    with MemoryLimit(3 * BYTES), Offloader().watch():
        idle, row = torch.ones(SIZE), torch.ones(SIZE)
        large = row.expand(8, SIZE) + 1
    assert outside(idle, row, large) == [False, False, True]


def test_nothing_moves_for_a_buffer_since_an_extension_may_hold_addresses():
    with MemoryLimit(BYTES), Offloader().watch():
        first = torch.ones(SIZE)
        buffers = torch.empty(SIZE), torch.zeros_like(first), first.clone(), first.double()
    assert outside(first, *buffers) == [False] + [True] * 4


@pytest.mark.parametrize(
    "export",
    [torch.Tensor.numpy, torch.Tensor.share_memory_, torch.from_dlpack, lambda x: x.data_ptr()],
)
def test_a_tensor_whose_address_is_known_elsewhere_stays_where_it_is(export):
    offloader = Offloader()
    with MemoryLimit(BYTES), offloader.watch():
        inside, out = torch.ones(SIZE), torch.ones(SIZE)
        _held = export(inside), export(out)
        before = outside(inside, out)
        torch.ones(1).expand(SIZE).sin()
    offloader.close()
    assert outside(inside, out) == before


def test_garbage_is_collected_before_anything_moves():
    gc.disable()
    try:
        with MemoryLimit(2 * BYTES), Offloader().watch() as usage:
            kept, cycle = torch.ones(SIZE), [torch.ones(SIZE)]
            cycle.append(cycle)
            del cycle
            kept.sin()
    finally:
        gc.enable()
    assert (usage.failures, usage.offloaded_bytes) == (1, 0)


def test_a_search_for_long_lived_tensors_that_runs_out_of_memory_is_not_repeated():
    def search():
        searches.append(1)
        raise MemoryError

    searches, row = [], torch.ones(SIZE)
    with MemoryLimit(0), Offloader(long_lived=search).watch():
        assert row.neg().neg().neg().sum() == -SIZE
    assert searches == [1]


def test_garbage_is_not_collected_at_every_failure(monkeypatch):
    offloader, collections = Offloader(), []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(sum(range(10**6))))
    with MemoryLimit(0), offloader.watch() as usage:
        [torch.ones(SIZE) for _ in range(20)]
    assert len(collections) < 5 < usage.failures


@linux
def test_tensors_come_back_and_the_file_goes(tmp_path):
    offloader, before = Offloader(directory=tmp_path), overflow_bytes()
    with MemoryLimit(0) as limit:
        with offloader.watch():
            state = torch.ones(SIZE).cumsum(0) - 1
        offloader.bring_back()
        assert offloader.overflow_bytes == overflow_bytes() - before == BYTES
        assert len(files_open_in(tmp_path)) == 1
        limit.limit_bytes = math.inf
        offloader.bring_back()
    assert (offloader.overflow_bytes, files_open_in(tmp_path)) == (0, [])
    assert state.tolist() == list(range(SIZE))


def test_a_tensor_that_must_leave_again_comes_back_ever_more_rarely():
    with MemoryLimit(2 * BYTES + 4):
        state, moves = torch.ones(SIZE), 0
        offloader = Offloader(long_lived=lambda: [state])
        for _ in range(40):
            with offloader.watch() as usage:
                torch.ones(SIZE).sin()
            offloader.bring_back()
            moves += usage.offloaded_bytes > 0
    assert 4 <= moves <= 7


def test_a_tensor_in_overflow_memory_is_an_ordinary_one_afterwards(tmp_path):
    with MemoryLimit(0), Offloader().watch():
        saved, resized, shared = (torch.ones(SIZE) for _ in range(3))
    torch.save(saved, tmp_path / "saved")
    resized.resize_(2 * SIZE)[SIZE:] = 2
    assert torch.load(tmp_path / "saved").sum() == shared.share_memory_().sum() == SIZE
    assert (resized.sum(), outside(saved, resized, shared)) == (3 * SIZE, [True, False, False])


def test_when_there_is_no_overflow_memory_the_original_error_is_raised():
    failing = pytest.raises(torch.OutOfMemoryError, match="24 bytes")
    column = torch.ones(3, 1)
    with failing, MemoryLimit(0), Offloader(directory=NOWHERE).watch() as usage:
        column + column[:2, 0]
    assert usage.failed_operator == FailedOperator("add", (3, 2), torch.float32, 24)
    assert usage.problem == f"cannot map 4 KiB in {NOWHERE}: Not a directory"


def test_the_context_manager_warns_of_the_reason():
    warns, raises = pytest.warns(RuntimeWarning, match=NOWHERE), pytest.raises(RuntimeError)
    with warns, raises, MemoryLimit(0), offload_on_oom(NOWHERE):
        torch.ones(SIZE)


def test_the_context_manager_finds_weights_and_state_that_were_made_outside_it(tmp_path):
    with MemoryLimit() as limit:
        layer = nn.Linear(32, 32, bias=False)
        optimizer = torch.optim.SGD(layer.parameters(), momentum=0.9)
        layer(torch.ones(32)).sum().backward()
        optimizer.step()
        limit.limit_bytes = limit.live_bytes + 4
        with offload_on_oom(tmp_path):
            torch.ones(1).expand(2 * SIZE).sin()
            found = outside(
                layer.weight, layer.weight.grad, *optimizer.state[layer.weight].values()
            )
    assert found == [False, True, True]


def test_the_caller_hears_of_a_failure_first_and_may_leave():
    class Leave(BaseException):
        pass

    def leave(error):
        raise Leave(type(error))

    with pytest.raises(Leave) as caught, MemoryLimit(0), Offloader().watch(leave) as usage:
        torch.ones(SIZE)
    assert (caught.value.args, usage.offloaded_bytes) == ((torch.OutOfMemoryError,), 0)


@pytest.mark.parametrize("text", ["shapes differ", "CUDA error: an illegal memory access"])
def test_another_error_passes_untouched(text):
    fails = FailsAfter("sum", error=RuntimeError(text))
    with pytest.raises(RuntimeError, match=text), fails, Offloader().watch() as usage:
        torch.ones(SIZE).sum()
    assert (fails.calls, usage.failures, usage.offloaded_bytes) == (1, 0, 0)


def test_watches_nest_and_each_counts_what_happens_within_it():
    offloader = Offloader()
    with MemoryLimit(0), offloader.watch() as outer:
        torch.ones(SIZE)
        with offloader.watch() as inner, Offloader().watch() as other:
            torch.ones(SIZE)
    assert [one.offloaded_bytes for one in (outer, inner, other)] == [2 * BYTES, BYTES, 0]


def test_a_mode_above_sees_the_same_work(free):
    bare, above = FlopCounterMode(display=False), FlopCounterMode(display=False)
    models.run(models.batch_norm, bare)
    actual = models.run(models.batch_norm, MemoryLimit(0), Offloader().watch(), above)
    assert torch.equal(actual, free[0])
    assert above.get_total_flops() == bare.get_total_flops() > 0


def test_an_edit_in_place_is_still_refused():
    with EverythingMoves():
        loss = torch.ones(SIZE, requires_grad=True).exp().add_(1).sum()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def in_a_transform(x):
    return torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x.view(2, -1)).flatten()


@pytest.mark.parametrize("function", [torch.cos, in_a_transform])
@pytest.mark.parametrize(
    "context", [torch.inference_mode, torch.no_grad, lambda: torch.device("meta")]
)
def test_memory_is_found_from_within_any_context(context, function):
    with MemoryLimit(2 * BYTES), Offloader().watch():
        idle, x = torch.ones(SIZE), torch.zeros(SIZE)
        with context():
            result = function(x)
    with context():
        expected = function(x)
    assert (outside(idle), idle.sum(), torch.equal(result, expected)) == ([True], SIZE, True)


def test_compiled_code_stays_compiled_during_and_after():
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: calls.append(1) or graph(*args)

    @torch.compile(backend=backend)
    def step(x):
        hidden = x.tanh().tanh().tanh()
        torch._dynamo.graph_break()
        return hidden.tanh().sum()

    x = torch.ones(SIZE, requires_grad=True)
    for _ in range(2):
        with Offloader().watch():
            step(x).backward()
    step(x).backward()
    assert len(calls) == 6
    # Older versions of torch compile once more for any dispatch mode.
    assert len(graphs) == (2 if hasattr(MemoryLimit.__base__, "ignore_compile_internals") else 4)


@linux
def test_the_graph_may_outlive_the_offloader_and_then_nothing_is_left(tmp_path):
    x = torch.zeros(SIZE, requires_grad=True)
    gc.disable()
    try:
        with MemoryLimit(0), (offloader := Offloader(directory=tmp_path)).watch():
            loss = x.exp().sum().item() * x.exp()
        gone = weakref.ref(offloader)
        del offloader
        loss.sum().backward()
        del loss
        assert (files_open_in(tmp_path), gone()) == ([], None)
    finally:
        gc.enable()
    assert x.grad.tolist() == [SIZE] * SIZE
