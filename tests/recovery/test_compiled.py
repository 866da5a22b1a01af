"""Compiled models, and what switching the compiler off must not change."""

import threading
from functools import partial

import pytest
import torch
from torch import nn

from lightning_memguard._compat.eager import forced_eager
from lightning_memguard.memory.tracker import MemoryTracker
from tests.recovery.models import Deep, assert_same_weights, batches, mlp
from tests.support.plain_loop import compare_loops
from tests.support.torch_features import needs_compile_under_modes

pytestmark = [pytest.mark.slow, pytest.mark.cpu_only]


@pytest.fixture(autouse=True)
def _reset():
    yield
    torch.compiler.reset()


def compiles():
    return bool(torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(0))


@needs_compile_under_modes
def test_a_model_that_is_one_graph_is_offloaded():
    def body():
        return torch.compile(mlp(8, partial(nn.BatchNorm1d, 5)), backend="aot_eager")

    limited, free = compare_loops(
        partial(Deep, body=body), [*batches(2), *batches(1, 4)], share=0.5
    )
    assert_same_weights(limited, free)
    assert limited.results[-1] is None
    assert compiles()


@pytest.mark.parametrize(
    "overlapping", [forced_eager, lambda: MemoryTracker(mlp(), torch.device("cpu")).tracking()]
)
def test_recoveries_that_overlap_in_two_threads_leave_the_compiler_on(overlapping):
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with overlapping():
            entered.set()
            may_leave.wait(10)

    thread = threading.Thread(target=other)
    with forced_eager():
        thread.start()
        entered.wait(10)
    may_leave.set()
    thread.join()
    assert compiles()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="cond had no gradient for captured tensors")
def test_a_higher_order_operator_keeps_the_gradient_of_what_it_captures():
    class Captures(Deep):
        def __init__(self):
            super().__init__(body=nn.Identity)
            self.scale = nn.Parameter(torch.ones((), dtype=torch.float64))

        def forward(self, x):
            h = self.first(x)
            is_big = torch.tensor(True)
            return self.last(
                torch.cond(is_big, lambda h: h * self.scale, lambda h: h.clone(), (h,))
            )

    limited, free = compare_loops(Captures, batches(3), start=2)
    assert max(limited.gaps(free)) < 1e-10
    assert limited.module.scale != 1
