"""The retry loop: what a failure leaves behind, the order of fallbacks, strict mode and skips."""

import gc
import logging
import signal
import subprocess
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from lightning_memguard.recovery import engine, errors
from lightning_memguard.recovery.situation import Situation
from tests.recovery.models import Deep, assert_same_weights, batches, mlp, was_split
from tests.recovery.test_composed_steps import composed
from tests.support.memory_limit import MemoryLimit
from tests.support.plain_loop import compare_loops, run_loop
from tests.support.steps import Limit, oom


class Notes(logging.Filter):
    """As with `Limit`, its base class keeps the notes from being a side effect."""

    def __init__(self):
        self.notes = []

    def note(self, *values):
        self.notes.append(values)
        return len(self.notes)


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
def test_every_attempt_starts_with_the_same_memory_and_the_same_draws(body, monkeypatch):
    monkeypatch.setattr(engine, "_FIRST_WATCHED_RUNS", 0)  # A watched step would run only once.
    starts = Notes()

    class Hooked(Deep):
        def __init__(self):
            super().__init__(body=body)
            for layer in self.body.modules():
                layer.register_forward_pre_hook(lambda *_: None)

        def training_step(self, batch, index):
            starts.note(index, current_limit().live_bytes, torch.rand(()).item())
            self.kept = self(batch[0])
            return self.kept.square().mean()

    limited, _ = compare_loops(Hooked, batches(3), start=2, share=0.25)
    _, first, *later = [start for index, *start in starts.notes if index == 2]
    assert later
    assert all(draw == first[1] and size <= first[0] + 2048 for size, draw in later)
    assert all(each.error.__traceback__ is None for each in limited.results[-1].memory_failures)


def test_a_failure_collects_garbage_only_if_a_cycle_holds_its_graph(monkeypatch):
    class Cyclic(Deep):
        def training_step(self, batch, index):
            hidden = self.first(batch[0])
            cycle = [hidden] * (index == 4)
            cycle.append(cycle)
            return self.loss(self.last(self.body(hidden)), batch[1])

    collections = []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(1))
    for count in (4, 5):
        collections.clear()
        data = [each for rows in (11, 11, 44, 43, 42)[:count] for each in batches(1, rows)]
        peak = run_loop(Deep, data, limit_bytes=float("inf"), guarded=False).peak_bytes
        with mock.patch.object(Situation, "expects_failure", return_value=False):
            run_loop(Cyclic, data, limit_bytes=0.7 * peak)
        assert (len(collections) > 1) == (count == 5)  # A run's first failure always collects.


def test_ctrl_c_during_a_collection_is_not_lost():
    class Presses:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    garbage = [Presses()]
    garbage.append(garbage)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            del garbage
            errors.release_memory(torch.device("cpu"))
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("at", range(3, 9))
def test_ctrl_c_in_any_pass_leaves_the_modes_and_the_statistics(at):
    passes, modules = Notes(), []

    class Interrupted(Deep):
        def __init__(self):
            super().__init__(body=lambda: mlp(1, lambda: nn.BatchNorm1d(5)))
            self.limit = Limit(22)
            modules.append(self)

        def training_step(self, batch, index):
            z = self(batch[0])
            if passes.note() == at:
                raise KeyboardInterrupt
            return self.limit(z).mean()

    with pytest.raises(KeyboardInterrupt):
        run_loop(Interrupted, [*batches(2, 4), *batches(1)], recompute=False)
    assert all(module.training for module in modules[0].modules())
    # As in plain Lightning, the batch's own first pass stays.
    assert modules[0].body[1].num_batches_tracked == 2 + (at == 3)


def test_a_backward_pass_that_fails_on_one_branch_does_not_keep_the_other():
    starts = Notes()

    class Branches(Deep):
        def training_step(self, batch, index):
            count = starts.note(current_limit().live_bytes)
            other, z = self(batch[0]), self(-batch[0])
            if count == 1:
                z.register_hook(fail)
            return other.mean() + z.mean()

    def fail(_):
        raise oom()

    run_loop(Branches, batches(1), limit_bytes=2**30)
    assert starts.notes[1][0] <= starts.notes[0][0] + 8192


def test_coupled_rows_go_to_activation_checkpointing_and_then_to_offloading():
    def used(share, **options):
        make = partial(Deep, body=blocks)
        limited, free = compare_loops(make, batches(3), share=share, start=2, **options)
        assert_same_weights(limited, free)
        return limited.results[-1].plan.key, limited.kinds - {"oom_recovered"}

    assert used(0.7) == ("+recompute", {"recompute_enabled"})
    assert used(0.7, recompute=False) == used(0.1) == ("+offload", {"offload_enabled"})


def test_the_faster_of_the_two_is_chosen_by_timing_both():
    limited, free = compare_loops(partial(Deep, body=blocks), batches(8), share=0.7, start=2)
    assert_same_weights(limited, free)
    keys = [result.plan.key for result in limited.results[2:]]
    assert keys == ["+recompute"] * 4 + ["+offload"] * 2


def test_batches_that_fit_do_not_pay_for_offloading():
    data = [*batches(1), *batches(2, 11), *batches(1)]
    limited, free = compare_loops(composed({"negatives": 0}), data)
    assert_same_weights(limited, free)
    assert [result is None for result in limited.results] == [False, True, True, False]
    assert not limited.results[-1].memory_failures


@pytest.mark.cpu_only
def test_a_folder_that_cannot_be_written_drops_offloading_with_the_reason(tmp_path):
    (tmp_path / "file").touch()
    limited, free = compare_loops(Deep, batches(), offload_dir=tmp_path / "file" / "folder")
    assert_same_weights(limited, free)
    assert "overflow memory cannot be used" in limited.said("notice")
    assert all(was_split(limited))


def test_two_sets_of_gradients_that_do_not_fit_go_to_overflow_memory():
    class Heavy(Deep):
        def __init__(self):
            super().__init__()
            self.tables = nn.ParameterList(torch.randn(4000).double() for _ in range(16))

        def training_step(self, batch, index):
            return super().training_step(batch, index) + sum(table[0] for table in self.tables)

    data, gradient_bytes = [*batches(1, 4), *batches(1, 64)], 16 * 4000 * 8
    free = run_loop(Heavy, data, accumulate=2, guarded=False)
    limited = run_loop(Heavy, data, accumulate=2, limit_bytes=1.3 * gradient_bytes, is_lasting=True)
    assert_same_weights(limited, free)
    assert limited.results[1].offloaded_bytes


def test_strict_keeps_the_masks_of_dropout():
    make = partial(Deep, body=partial(mlp, middle=nn.Dropout))
    assert_same_weights(*compare_loops(make, batches(), strict=True))


@pytest.mark.parametrize("start", [0, 3])
def test_numpy_s_draws_are_repeated_too_also_if_they_begin_unobserved(start):
    class Mixes(Deep):
        def forward(self, x):
            return super().forward(x + np.random.rand() * x.flip(0) if self.mixes else x)

        def training_step(self, batch, index):
            self.mixes = index >= start
            return super().training_step(batch, index)

    limited, free = compare_loops(Mixes, batches(4), start=3)
    assert ("random_split" in limited.kinds, max(limited.gaps(free))) == (False, 0)


def test_strict_stops_where_only_an_inexact_step_is_left():
    make = composed({"negatives": 0})
    limited, _ = compare_loops(make, batches(), strict=True, offload=False, max_skipped_batches=1)
    assert (limited.states, limited.results[-1].plan) == ([], None)
    assert any("strict=True" in note for note in limited.results[-1].notes)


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
