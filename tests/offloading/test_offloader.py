"""What is moved and when, which operators run again, and what is left afterwards."""

import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lightning_memguard import offload_on_oom
from lightning_memguard.offloading.offloader import Offloader
from tests.offloading import models
from tests.offloading.meters import FailsAfter, Meter, files_open_in, out_of_memory

pytestmark = pytest.mark.cpu_only
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LAYER_BYTES = 64 * models.WIDTH * 4


def chain(depth=10):
    """A loss whose graph alone holds `depth` activations of `LAYER_BYTES`, and its input."""
    hidden = x = torch.ones(64, models.WIDTH, requires_grad=True)
    for _ in range(depth):
        hidden = hidden.tanh()
    return hidden.sum(), x


@pytest.fixture(scope="module")
def free():
    return models.run(models.batch_norm, meter := Meter()), meter.peak


def test_only_what_is_needed_moves_and_the_next_step_does_not_fail(free):
    expected, peak = free
    for share in (0.8, 0.5, 0.25):
        first = Offloader()
        assert torch.equal(models.run(models.batch_norm, Meter(share * peak), first), expected)
        assert first.failures > 0
        assert 1 - share <= first.offloaded_bytes / peak + 0.05 < 1.2 - share
        second = Offloader(budget_bytes=first.next_budget_bytes)
        assert torch.equal(models.run(models.batch_norm, Meter(share * peak), second), expected)
        assert (second.failures, second.next_budget_bytes) == (0, first.next_budget_bytes)


def test_a_mode_above_sees_the_same_work(free):
    expected, peak = free
    bare, above = FlopCounterMode(display=False), FlopCounterMode(display=False)
    models.run(models.batch_norm, bare)
    assert torch.equal(models.run(models.batch_norm, Meter(peak / 3), Offloader(), above), expected)
    assert above.get_total_flops() == bare.get_total_flops() > 0


def test_the_budget_is_what_stays():
    with Offloader(budget_bytes=3 * LAYER_BYTES) as offloader:
        chain(10)
    assert offloader.offloaded_bytes == 7 * LAYER_BYTES


def test_what_something_else_holds_stays_and_views_move_once():
    layer = nn.Linear(models.WIDTH, models.WIDTH)
    with Offloader(budget_bytes=0) as offloader:
        held = layer(batch := torch.ones(64, models.WIDTH)).tanh()
        dropped = layer(held)
        loss = dropped[:8].sin().sum() + dropped.T.cos().sum()
        del dropped
        (loss + batch.sum()).item()
    assert offloader.offloaded_bytes == LAYER_BYTES


def test_loading_evicts_others():
    with Meter() as meter, Offloader(budget_bytes=5 * LAYER_BYTES) as offloader:
        (first, x), (second, _) = chain(), chain()
        meter.cap = 7 * LAYER_BYTES + 64
        first.backward(retain_graph=True)
    assert offloader.failures > 0
    expected, same = chain()
    expected.backward()
    assert torch.equal(x.grad, same.grad)
    assert second.grad_fn is not None


@pytest.mark.parametrize("budget", [None, 0])
def test_an_edit_in_place_is_still_refused(budget):
    with Offloader(budget_bytes=budget):
        loss = torch.ones(4, requires_grad=True).exp().add_(1).sum() + 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_an_optimizer_step_before_backward_is_still_refused():
    net = models.layers(2)
    with Offloader(budget_bytes=0):
        loss = net(torch.ones(2, models.WIDTH)).sum()
        loss.backward(retain_graph=True)
        torch.optim.SGD(net.parameters(), lr=0.1).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize(
    ("make", "name"),
    [(models.batch_norm, "native_batch_norm"), (models.dropout, "bernoulli_")],
)
def test_a_retry_repeats_no_draw_and_no_statistic(make, name):
    actual = models.run(make, FailsAfter(name), offloader := Offloader())
    assert torch.equal(actual, models.run(make))
    assert offloader.failures == 1


def test_a_generator_of_the_users_is_restored():
    with FailsAfter("randn"), Offloader():
        drawn = torch.randn(4, generator=torch.Generator().manual_seed(1))
    assert torch.equal(drawn, torch.randn(4, generator=torch.Generator().manual_seed(1)))


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("add_", lambda x: x.add_(1)),
        ("add", lambda x: torch.add(x, 1, out=x)),
        ("index_add_", lambda x: x.index_add_(0, torch.arange(4), torch.ones(4))),
        ("rrelu_with_noise_", lambda x: torch.rrelu_(x.fill_(-1), -1, -1, training=True)),
        ("_foreach_add_", lambda x: torch._foreach_add_([x], 1)),
    ],
)
def test_an_edit_that_may_have_begun_is_not_made_twice(name, edit):
    x = torch.zeros(4)
    with pytest.raises(torch.OutOfMemoryError), FailsAfter(name), Offloader():
        edit(x)
    assert x.tolist() == [1] * 4


def test_an_operator_that_only_overwrites_runs_again():
    x = torch.zeros(4)
    with FailsAfter("add"), Offloader():
        torch.add(torch.ones(4), 1, out=x)
    assert x.tolist() == [2] * 4


@pytest.mark.parametrize("text", ["shapes differ", "CUDA error: an illegal memory access"])
def test_another_error_passes_untouched(text):
    fails = FailsAfter("sum", error=RuntimeError(text))
    with pytest.raises(RuntimeError, match=text), fails, Offloader() as offloader:
        chain()
    assert (fails.calls, offloader.failures, offloader.offloaded_bytes) == (1, 0, 0)


@pytest.mark.parametrize("budget", [None, 5 * LAYER_BYTES])
def test_when_nothing_is_left_to_move_the_error_is_raised_and_the_budget_stays(budget):
    offloader = Offloader(budget_bytes=budget)
    with pytest.raises(torch.OutOfMemoryError), FailsAfter("sum", times=99), offloader:
        chain(10)
    assert (offloader.failures, offloader.offloaded_bytes) == (1, 9 * LAYER_BYTES)
    assert (offloader.next_budget_bytes, offloader.problem) == (budget, None)


def test_an_error_from_no_operator_lowers_the_budget_until_that_cannot_help():
    def step():
        _loss = chain(16)
        raise out_of_memory(1)

    budgets = [None]
    for _ in range(4):
        with pytest.raises(torch.OutOfMemoryError), Offloader(budget_bytes=budgets[-1]) as tried:
            step()
        budgets.append(tried.next_budget_bytes)
    assert budgets == [None, 8 * LAYER_BYTES, 4 * LAYER_BYTES, 0, 0]


def test_one_object_entered_at_every_step_remembers_what_fitted(free):
    expected, peak = free
    offloading = offload_on_oom()
    models.run(models.batch_norm, Meter(peak / 2), offloading)
    assert torch.equal(models.run(models.batch_norm, meter := Meter(), offloading), expected)
    assert meter.peak <= peak / 2 <= offloading.offloaded_bytes * 1.1


@pytest.mark.parametrize(
    "context", [torch.inference_mode, torch.no_grad, lambda: torch.device("meta")]
)
def test_room_is_made_from_within_any_context(context):
    with FailsAfter("sin"), Offloader() as offloader:
        loss, x = chain()
        with context():
            x.sin()
        loss.backward()
    expected, same = chain()
    expected.backward()
    assert torch.equal(x.grad, same.grad)
    assert offloader.offloaded_bytes == LAYER_BYTES


def test_room_is_made_from_within_a_transform():
    with FailsAfter("sin"), Offloader() as offloader:
        loss, x = chain()
        torch.vmap(torch.func.grad(torch.sin))(torch.ones(3))
        (slopes,) = torch.vmap(lambda v: torch.autograd.grad(loss, x, v))(torch.ones(2))
    expected, same = chain()
    expected.backward()
    assert torch.equal(slopes[1], same.grad)
    assert offloader.offloaded_bytes == LAYER_BYTES


@linux
def test_a_forked_worker_leaves_the_file_alone():
    def child_offloads(_):
        held.clear()
        torch.ones(1)
        return offloader.offloaded_bytes

    with Offloader(budget_bytes=0) as offloader:
        held = [torch.ones(4, requires_grad=True).exp()]
        _loss = held[0].sum()
        loader = torch.utils.data.DataLoader(
            [0], num_workers=1, collate_fn=child_offloads, multiprocessing_context="fork"
        )
        assert list(loader) == [0]


def test_contexts_nest(free):
    expected, peak = free
    outer, inner = Offloader(), Offloader()
    assert torch.equal(models.run(models.batch_norm, Meter(peak / 3), outer, inner), expected)
    assert outer.offloaded_bytes > inner.offloaded_bytes == 0


def test_hooks_of_the_users_stay_in_force():
    packed = []
    hooks = torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: None)
    with hooks, Offloader(budget_bytes=0):
        chain(3)
    assert len(packed) == 3


def test_torch_func_still_refuses_the_users_hooks_and_ours_resume():
    slope = torch.func.grad(torch.sin)
    with Offloader(budget_bytes=0) as offloader:
        with pytest.raises(RuntimeError, match="hooks"), torch.autograd.graph.save_on_cpu():
            slope(torch.ones(()))
        slope(torch.ones(()))
        chain(3)
    assert offloader.offloaded_bytes == 2 * LAYER_BYTES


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

    x = torch.ones(4, requires_grad=True)
    for budget in (None, 0):
        with Offloader(budget_bytes=budget):
            step(x).backward()
    step(x).backward()
    assert len(calls) == 6
    # Older versions of torch compile once more for any dispatch mode.
    assert len(graphs) == (2 if hasattr(Meter.__base__, "ignore_compile_internals") else 4)


@linux
def test_the_graph_may_outlive_the_context_and_then_nothing_is_left(tmp_path):
    resize = torch.UntypedStorage.resize_
    gc.disable()
    try:
        with Offloader(directory=tmp_path, budget_bytes=2 * LAYER_BYTES) as offloader:
            loss, x = chain()
            last = weakref.ref(loss.grad_fn.next_functions[0][0]._saved_result.untyped_storage())
        assert len(files_open_in(tmp_path)) == 1
        loss.backward()
        assert (files_open_in(tmp_path), last()) == ([], None)
    finally:
        gc.enable()
    expected, same = chain()
    expected.backward()
    assert torch.equal(x.grad, same.grad)
    assert offloader.offloaded_bytes == 8 * LAYER_BYTES
    assert torch.UntypedStorage.resize_ is resize


def test_an_offloader_serves_one_step():
    with Offloader() as offloader:
        pass
    with pytest.raises(RuntimeError, match="one step"), offloader:
        pass
