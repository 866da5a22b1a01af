"""A member of MemGuard gets the same hooks as it would alone."""

import sys
import time
from collections import Counter

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
from torch.utils.data import DataLoader

from lightning_memguard import HostGuard, LeakDetector, MemGuard, MemoryMonitor
from lightning_memguard.callbacks.memguard import _EVERY_STEP
from lightning_memguard.host.pressure import PressureTrend
from lightning_memguard.leaks.tracker import LeakTracker
from lightning_memguard.probes import host
from lightning_memguard.probes.process import MachineMemory
from lightning_memguard.units import GIB
from tests.support.trainers import quiet_trainer

BATCHES = 130


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """A roomy machine, whose clock moves only when a test says so."""
    state = {"now": time.monotonic(), "available": 60 * GIB}
    monkeypatch.setattr(time, "monotonic", lambda: state["now"])
    monkeypatch.setattr(host, "machine_memory", lambda: MachineMemory(64 * GIB, state["available"]))
    monkeypatch.setattr(host, "job_memory", lambda: None)
    return state


def fit(*callbacks, model=None, **options):
    trainer = quiet_trainer(*callbacks, **options)
    train, validate = (DataLoader(RandomDataset(32, rows)) for rows in (BATCHES, 3))
    trainer.fit(model or BoringModel(), train, validate)
    return trainer


class Ticks(BoringModel):
    def __init__(self, machine, fills_at=None):
        super().__init__()
        self.machine, self.fills_at = machine, fills_at

    def on_train_batch_start(self, batch, batch_idx):
        self.machine["now"] += 0.125
        if batch_idx == self.fills_at:
            self.machine["available"] = GIB


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate_grad_batches": 3, "log_every_n_steps": 7}, {"val_check_interval": 41}],
)
def test_the_members_check_when_they_would_alone(options, machine, monkeypatch):
    checks = []

    def check(tracker, run, *_):
        checks.append(("leaks", run.batch, run.stage_batch, run.step))
        tracker.gap = 23
        return []

    def add(trend, batch, reading, add=PressureTrend.add):
        checks.append(("host", batch))
        add(trend, batch, reading)

    monkeypatch.setattr(LeakTracker, "check", check)
    monkeypatch.setattr(PressureTrend, "add", add)

    def run(guard, *others):
        checks.clear()
        machine["now"] = 1000.0
        fit(guard, *others, model=Ticks(machine), max_epochs=2, **options)
        return guard.history()[["step", "stage"]].values.tolist(), checks.copy()

    alone = run(MemoryMonitor(), LeakDetector(), HostGuard())
    assert {each[0] for each in alone[1]} == {"leaks", "host"}
    assert run(MemGuard()) == alone


def test_pressure_in_mid_window_waits_for_the_optimizer_step(machine):
    guard = MemGuard(monitor=False, leaks=False)
    fit(guard, model=Ticks(machine, fills_at=40), accumulate_grad_batches=32)
    pressure, saved = guard.events
    assert "A checkpoint follows at the next optimizer step" in pressure.message
    assert "step=2.ckpt" in saved.message


class Counts:
    seen = 0

    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        self.seen += 1


def test_a_user_s_own_hook_sees_every_batch():
    guard = type("Mine", (Counts, MemGuard), {})()
    member = type("Mine", (Counts, LeakDetector), {})()
    fit(guard)
    fit(MemGuard(leaks=member))
    assert guard.seen == member.seen == BATCHES


def test_a_callback_that_wraps_it_can_always_call_the_hook():
    guard = MemGuard(recovery=False)

    class Wrapper(Callback):
        def setup(self, *args, **kwargs):
            guard.setup(*args, **kwargs)

        def on_train_batch_end(self, *args):
            guard.on_train_batch_end(*args)

        def teardown(self, *args, **kwargs):
            guard.teardown(*args, **kwargs)

    fit(Wrapper())
    assert guard.history().step.tolist()[-2:] == [49, 99]


def calls_in_steps(first, last, *callbacks):
    """How often each Python function is called from one step's start to another's."""
    calls = Counter()

    def count(frame, event, _):
        if event == "call":
            calls[frame.f_code.co_name] += 1

    class Counted(BoringModel):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx in (first, last):
                sys.setprofile(count if batch_idx == first else None)

    fit(*callbacks, model=Counted(), limit_val_batches=0)
    return calls


def calls_a_step(callback):
    added = calls_in_steps(105, 125, callback) - calls_in_steps(105, 125)
    return Counter({name: count // 20 for name, count in added.items() if count >= 20})


def test_between_samples_the_bundle_and_its_monitor_take_three_calls_and_one_hook():
    idle = Callback()
    vars(idle).update(dict.fromkeys(_EVERY_STEP), on_train_batch_end=lambda *_: None)
    guard = MemGuard(recovery=False, leaks=False, host=False)
    assert calls_a_step(guard) - calls_a_step(idle) == {
        "forward": 1,
        "on_train_batch_end": 1,
        "logged_step": 1,
    }
