"""The private names behind HostGuard and StallWatchdog. `tests/host` covers their effects."""

import multiprocessing
import os
import signal
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_memguard._compat import exchange, frames, workers
from lightning_memguard._compat.steps import batch_counts, optimizer_steps
from lightning_memguard._compat.workers import ChildHook, ResizedLoader
from tests.host.data import Rows, leave_trace
from tests.host.tools import Model, Validated
from tests.support import isolation  # noqa: F401  Sets the preload of the one fork server.
from tests.support.trainers import quiet_trainer


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_hook_runs_in_children_until_it_is_removed(tmp_path):
    def start(method):
        child = multiprocessing.get_context(method).Process(target=os.getpid)
        child.start()
        child.join()
        return Path(tmp_path, str(child.pid))

    hook = ChildHook(leave_trace, str(tmp_path))
    try:
        assert [start(method).read_text() for method in ("fork", "forkserver")] == ["True", "False"]
    finally:
        hook.remove()
    assert not any(start(method).exists() for method in ("fork", "forkserver"))


def test_a_resized_loader_reads_its_sampler_as_far_ahead_as_before():
    class Counting:
        drawn = 0

        def __iter__(self):
            while self.drawn < 19:
                self.drawn += 1
                yield self.drawn

    loader = DataLoader(Rows(20), sampler=Counting(), num_workers=2, prefetch_factor=3)
    ResizedLoader(loader).resize(1, 1)
    batches = iter(loader)
    assert (len(batches._workers), loader.sampler.drawn) == (1, 6)
    assert (next(batches)[0, 0], loader.sampler.drawn) == (1, 7)


def test_the_store_takes_posts_and_claims():
    assert (exchange.read_posts("topic", 1), exchange.claim("task")) == ([], True)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        exchange.post("topic", 0, "word")
        assert (exchange.read_posts("topic", 1), exchange.read_posts("topic", 2)) == (["word"], [])
        assert [exchange.claim("task"), exchange.claim("task")] == [True, False]
        exchange.release("task")
        assert exchange.claim("task")
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("call", ["fit", "validate", "test", "predict"])
def test_a_batch_has_begun_in_its_step_and_ended_when_the_next_is_fetched(call):
    trainer, seen = quiet_trainer(), []

    def note(*_):
        seen.append(batch_counts(trainer)[trainer.state.stage.value])

    model = Model(note) if call == "fit" else Validated(note)
    getattr(trainer, call)(model, DataLoader(Rows(2, at=1, call=note)))
    assert seen == [(1, 0, 1), (1, 1, 1), (2, 1, 2)]
    assert batch_counts(trainer)["train"].begun == trainer.global_step


def test_optimizer_steps_are_the_global_step():
    class Manual(Model):
        def training_step(self, batch, batch_idx):
            if batch_idx % 4 == 0:
                self.optimizers().step()

    manual = Manual()
    manual.automatic_optimization = False
    for model, steps in [(Model(), 8), (manual, 2)]:
        trainer = quiet_trainer()
        trainer.fit(model, DataLoader(Rows()))
        assert optimizer_steps(trainer) == trainer.global_step == steps


def test_frames_of_loading_and_backward():
    stacks = []
    next(iter(DataLoader(Rows(at=0, call=lambda: stacks.append(traceback.extract_stack())))))
    weight = torch.ones((), requires_grad=True)
    weight.register_hook(lambda _: stacks.append(traceback.extract_stack()[:-1]))
    (weight * 2).backward()
    assert [frames.LOADING.is_in(stack) for stack in stacks] == [True, False]
    assert [frames.BACKWARD.is_in(stack[-1:]) for stack in stacks] == [False, True]


@pytest.mark.parametrize(
    ("text", "exit_code"),
    [
        ("(pid 7) is killed by signal: Segmentation fault. ", -signal.SIGSEGV),
        ("(pid 7) exited unexpectedly with exit code 3. Details are lost.", 3),
        ("(pid(s) 7, 8) exited unexpectedly", None),
    ],
)
def test_a_worker_death_is_found_behind_another_error(text, exit_code):
    death, wrapper = RuntimeError(f"DataLoader worker {text}"), ValueError()
    wrapper.__cause__ = death
    assert workers.find_worker_death(wrapper) == (death, exit_code)
