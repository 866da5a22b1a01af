"""The retry loop: what a failure leaves behind, the order of fallbacks, strict mode and skips."""

import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from lightning_memguard.recovery.fallbacks.fallback import Fallback
from torch import nn

from lightning_memguard.recovery import engine
from lightning_memguard.recovery.fallbacks import FALLBACKS
from lightning_memguard.recovery.result import Cause, Effect
from tests.recovery.models import Deep, assert_same_weights, batches, mlp
from tests.recovery.test_composed_steps import composed
from tests.support.memory_limit import MemoryLimit
from tests.support.plain_loop import compare_loops, run_loop
from tests.support.steps import oom


def blocks():
    return nn.Sequential(*(mlp(3, lambda: nn.BatchNorm1d(5)) for _ in range(4)))


def current_limit():
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return next(mode for mode in modes if isinstance(mode, MemoryLimit))


@pytest.mark.slow
def test_the_engine_imports_no_lightning():
    code = f"import sys, {engine.__name__}; sys.exit('lightning' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("body", [mlp, blocks])
@pytest.mark.parametrize("share", [0.12, 0.25, 0.5])
def test_every_attempt_starts_with_the_same_memory_and_the_same_draws(body, share):
    starts = []

    class Hooked(Deep):
        def __init__(self):
            super().__init__(body=body)
            for layer in self.body.modules():
                layer.register_forward_pre_hook(lambda *_: None)

        def training_step(self, batch, index):
            if index == 2 and len(batch[0]) == 44 and torch.is_grad_enabled():
                starts.append((current_limit().live_bytes, torch.rand(()).item()))
            self.kept = self(batch[0])
            return self.kept.square().mean()

    limited, _ = compare_loops(Hooked, batches(3), start=2, share=share, min_micro_batch=44)
    _, first, *later = starts
    assert len(later) >= 1
    assert all(draw == first[1] for _, draw in later)
    # A retry records the buffers of every module, and may hold one more copy of them.
    assert max(size for size, _ in later) <= first[0] + 2048
    assert all(
        failure.error.__traceback__ is None for failure in limited.results[-1].memory_failures
    )


def test_a_backward_pass_that_fails_on_one_branch_does_not_keep_the_other():
    starts = []

    class Branches(Deep):
        def training_step(self, batch, index):
            starts.append(current_limit().live_bytes)
            other, z = self(batch[0]), self(-batch[0])
            if len(starts) == 1:
                z.register_hook(fail)
            return other.mean() + z.mean()

    def fail(_):
        raise oom()

    run_loop(Branches, batches(1), limit_bytes=2**30)
    assert starts[1] <= starts[0] + 8192  # The micro-batch's own copy of its rows.


def test_coupled_rows_go_to_activation_checkpointing_and_then_to_offloading():
    def enabled(share, **options):
        limited, free = compare_loops(partial(Deep, body=blocks), batches(), share=share, **options)
        assert_same_weights(limited, free)
        return limited.results[-1].plan.enabled, limited.kinds - {"oom_recovered"}

    assert enabled(0.7) == ({"activation checkpointing"}, {"recompute_enabled"})
    assert enabled(0.7, recompute=False) == ({"offloading"}, {"offload_enabled"})
    assert "offloading" in enabled(0.33)[0]


def test_the_faster_of_the_two_is_chosen_by_timing_both():
    limited, free = compare_loops(partial(Deep, body=blocks), batches(11), share=0.7)
    assert_same_weights(limited, free)
    plans = [result.plan.enabled for result in limited.results]
    assert plans[:10] == [{"activation checkpointing"}] * 8 + [{"offloading"}] * 2


def test_batches_that_fit_do_not_pay_for_offloading():
    data = [*batches(1), *batches(2, 11), *batches(1)]
    limited, free = compare_loops(composed({"negatives": 0}), data)
    assert_same_weights(limited, free)
    assert [result.is_routine for result in limited.results] == [False, True, True, False]
    assert not limited.results[-1].memory_failures


def test_a_folder_that_cannot_be_written_drops_offloading_with_the_reason(tmp_path):
    (tmp_path / "file").touch()
    make = composed({"negatives": 0})
    limited, _ = compare_loops(make, batches(), offload_dir=tmp_path / "file" / "folder")
    if limited.module.first.weight.is_cpu:
        assert "activations cannot be offloaded" in limited.said("notice")
        assert "inexact_split" in limited.kinds
    else:
        assert limited.kinds == {"oom_recovered", "offload_enabled"}


def test_a_new_fallback_needs_only_a_place_in_the_list_and_a_broken_one_is_dropped(monkeypatch):
    class Lifts(Fallback):
        name = "lifting the limit"

        def propose(self, situation):
            return situation.plan.enabling(self.name)

        @contextmanager
        def around_attempt(self, plan):
            current_limit().limit_bytes = float("inf")
            yield

        def effect(self, plan):
            return Effect("with the limit lifted")

    class Broken(Lifts):
        name = "something broken"

        def around_attempt(self, plan):
            raise ValueError("of its own")

    monkeypatch.setattr(engine, "FALLBACKS", [Broken, Lifts, *FALLBACKS])
    limited, free = compare_loops(Deep, batches(1))
    assert_same_weights(limited, free)
    assert [f.cause for f in limited.results[0].failures] == [Cause.MEMORY, Cause.ERROR]
    assert "with the limit lifted" in limited.said("oom_recovered")


@pytest.mark.slow
def test_earlier_gradients_are_parked_where_two_sets_do_not_fit():
    class Heavy(Deep):
        def __init__(self):
            super().__init__()
            self.tables = nn.ParameterList(torch.randn(4000).double() for _ in range(16))

        def training_step(self, batch, index):
            return super().training_step(batch, index) + sum(table[0] for table in self.tables)

    data, gradient_bytes = [*batches(1, 4), *batches(1, 220)], 16 * 4000 * 8
    free = run_loop(Heavy, data, accumulate=2, guarded=False)
    limited = run_loop(Heavy, data, accumulate=2, limit_bytes=1.6 * gradient_bytes, is_lasting=True)
    assert_same_weights(limited, free)
    assert limited.results[1].plan.parks_gradients


def test_strict_keeps_the_masks_of_dropout():
    make = partial(Deep, body=partial(mlp, middle=nn.Dropout))
    assert_same_weights(*compare_loops(make, batches(), strict=True))


@pytest.mark.parametrize(
    ("start", "strict", "is_told"), [(0, False, False), (3, True, False), (3, False, True)]
)
def test_numpy_s_draws_are_repeated_too_or_that_is_told(start, strict, is_told):
    class Mixes(Deep):
        def forward(self, x):
            return super().forward(x + np.random.rand() * x.flip(0) if self.mixes else x)

        def training_step(self, batch, index):
            self.mixes = index >= start
            return super().training_step(batch, index)

    limited, free = compare_loops(Mixes, batches(4), start=3, strict=strict)
    assert ("random_split" in limited.kinds, max(limited.gaps(free)) > 0) == (is_told, is_told)


def test_strict_stops_where_only_an_inexact_step_is_left():
    make = composed({"negatives": 0})
    limited, _ = compare_loops(make, batches(), strict=True, offload=False, max_skipped_batches=1)
    assert (limited.states, limited.results[-1].plan) == ([], None)
    assert any("strict=True" in why.reason for why in limited.results[-1].unavailable)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_skipped_batch_leaves_no_trace(phase, accumulate):
    class Doomed(Deep):
        is_free = False

        def __init__(self):
            super().__init__(
                body=lambda: mlp(2, lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Dropout()))
            )

        def training_step(self, batch, index):
            if index in (1, 4) and self.is_free:
                return None
            h = self.body(self.first(batch[0]))
            if index in (1, 4) and h.requires_grad:
                fail() if phase == "forward" else h.register_hook(fail)
            return self.loss(self.last(h), batch[1])

    def fail(*_):
        raise oom()

    free = run_loop(
        type("Free", (Doomed,), {"is_free": True}),
        batches(6, 4),
        accumulate=accumulate,
        guarded=False,
    )
    limited = run_loop(Doomed, batches(6, 4), accumulate=accumulate, max_skipped_batches=2)
    assert max(limited.gaps(free)) == 0
    assert [(index, message.kind) for index, message in limited.messages] == [
        (1, "batch_skipped"),
        (4, "batch_skipped"),
    ]
    once = run_loop(Doomed, batches(6, 4), accumulate=accumulate, max_skipped_batches=1)
    assert len(once.states) == 4
