import contextlib
import copy
import gc
import itertools
import multiprocessing
import os
import pickle
import time
import weakref

import numpy as np
import pytest
import pytorch_lightning
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

from lightning_memguard import HostGuard, LeakDetector, MemGuard, StallWatchdog
from lightning_memguard.diagnosis.advice.leaks import WITHOUT_HOLDER, holder_cure
from lightning_memguard.host import pressure
from lightning_memguard.host.pressure import PressureTrend
from lightning_memguard.probes import host
from lightning_memguard.probes.data_cap import can_cap_host, host_cap, prepare_host
from lightning_memguard.probes.host import HostLimit, HostReading
from lightning_memguard.probes.process import MachineMemory, rss_bytes
from lightning_memguard.units import GIB, MIB
from tests.host.data import Rows
from tests.host.tools import (
    Model,
    OtherModel,
    Validated,
    kinds,
    of_kind,
    set_cgroup,
)
from tests.support.isolation import run_isolated
from tests.support.ranks import run_ranks
from tests.support.trainers import quiet_trainer


def trend_of(*used_mib, limit_mib=1000):
    trend = PressureTrend()
    for batch, used in enumerate(used_mib):
        trend.add(batch, HostReading((HostLimit("cgroup", used * MIB, limit_mib * MIB),), 0))
    return trend


@pytest.mark.parametrize(
    ("used_mib", "pressed"),
    [
        ((900,), True),
        ((899, 899, 899, 899), False),
        ((300, 400, 500, 600), True),
        ((570, 580, 590, 600), False),
        ((100, 500, 800, 801), False),  # warm-up
        ((400, 401, 402, 850), False),  # one jump
        ((500, 850, 500, 850), False),  # ragged batches
    ],
)
def test_pressure_is_ninety_percent_or_a_steady_rise(used_mib, pressed):
    assert (trend_of(*used_mib).pressure(horizon=5) is not None) == pressed


def test_the_wording_of_pressure():
    trend = trend_of(300, 400, 500, 600)
    assert trend.describe(trend.pressure(horizon=5)) == (
        "host memory is at 600 MiB, 60% of the job's 1000 MiB cgroup limit, where the kernel kills "
        "it. It grows by 100 MiB a batch: 4 more fit."
    )


def test_checks_come_sooner_near_the_limit():
    ample, tight, rising = trend_of(9, 9, limit_mib=64_000), trend_of(700, 700), trend_of(300, 400)
    assert ample.pause_s(5) > tight.pause_s(5) > rising.pause_s(5) == 0


@pytest.mark.parametrize(
    "limit", [0, 16, -1, True, "lots", "0", float("nan"), float("inf"), 0.9, [1]]
)
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="GiB"):
        HostGuard(limit=limit)


def grow_towards_the_limit(folder):
    gc.freeze()
    quiet_trainer(max_steps=1).fit(Model(), DataLoader(Rows()))
    limit, kept = rss_bytes() + 300 * MIB, []
    guard = HostGuard(limit=limit, stop=True)
    model = Model(lambda _: kept.append(np.ones(40 * MIB, np.uint8)))
    quiet_trainer(guard, default_root_dir=folder).fit(model, DataLoader(Rows(14)))
    return guard.events, rss_bytes() / limit


def test_real_growth_is_stopped_before_ninety_percent(tmp_path):
    (event,), fraction = run_isolated(grow_towards_the_limit, tmp_path)
    (checkpoint,) = tmp_path.glob("*.ckpt")
    assert event.kind == "host_pressure"
    assert str(checkpoint) in event.message
    assert fraction < 0.9


class WithData(Model):
    def __init__(self, rows):
        super().__init__()
        self.save_hyperparameters(logger=False)


def advice_for(case):
    gc.freeze()

    def hold():
        held = np.ones(60 * MIB, np.uint8)
        ready.release()
        time.sleep(held.size)

    def start_child(_):
        context.Process(target=hold, daemon=True).start()
        ready.acquire()

    context = multiprocessing.get_context("fork")
    ready = context.Semaphore(0)
    model = Model(start_child if case == "children" else None)
    if case == "hyperparameters":
        model = WithData(torch.ones(80 * MIB, dtype=torch.uint8))
    if case == "cycle":
        model.extra = itertools.cycle(np.ones(40 * MIB, np.uint8) for _ in range(99))
        model.each = lambda model: next(model.extra).size
    guard = HostGuard(
        limit=rss_bytes() + (0 if case == "hyperparameters" else 480 * MIB), stop=True
    )
    quiet_trainer(guard).fit(model, DataLoader(Rows(12)))
    return guard.events[0].message


@pytest.mark.parametrize(
    ("case", "cause", "cure"),
    [
        ("children", "from 1 to", WITHOUT_HOLDER["children"]),
        ("hyperparameters", "WithData._hparams", holder_cure("hyperparameters", {})),
        ("cycle", "Model.extra", holder_cure("cycle", {})),
    ],
    ids=["children", "hyperparameters", "cycle"],
)
def test_pressure_names_what_holds_the_memory(case, cause, cure):
    advice = run_isolated(advice_for, case).splitlines()[3]
    assert cause in advice
    assert cure in advice


class Ragged(Model):
    """A step of a few MiB a row, which differs from batch to batch."""

    def training_step(self, batch, batch_idx):
        wide = self.layer(batch[:, :1].float()).expand(-1, (2 + batch_idx % 3) * MIB // 16)
        return wide.sin().cos().mean()


def fit_under_a_cap(case):
    gc.freeze()
    prepare_host()
    quiet_trainer(MemGuard(summary=False), max_steps=1).fit(Model(), DataLoader(Rows()))
    guard, kept = MemGuard(host=HostGuard(stop=True), stall=False), []
    model, headroom_mib = {
        "healthy": (Model(), 16),
        "recovered": (Ragged(), 28),
        "leaking": (Model(lambda _: kept.append(np.ones(20 * MIB, np.uint8))), 200),
    }[case]
    trainer = quiet_trainer(guard)
    with host_cap(headroom_mib * MIB):
        trainer.fit(model, DataLoader(Rows(12 * 16), batch_size=16))
    return trainer.global_step, guard.events


@pytest.mark.skipif(not can_cap_host(), reason="needs RLIMIT_DATA")
@pytest.mark.parametrize("case", ["healthy", "recovered"])
def test_living_near_a_ulimit_is_no_pressure(case):
    steps, events = run_isolated(fit_under_a_cap, case)
    seen = {event.kind for event in events}
    assert steps == 12
    assert ("oom_recovered" in seen) == (case == "recovered")
    assert not seen & {"host_pressure", "leak"}


@pytest.mark.skipif(not can_cap_host(), reason="needs RLIMIT_DATA")
def test_growth_towards_a_ulimit_is_stopped_with_a_checkpoint(tmp_path):
    steps, events = run_isolated(fit_under_a_cap, "leaking")
    (found,) = (event for event in events if event.kind == "host_pressure")
    assert steps < 10
    assert "ulimit" in found.message
    assert next(tmp_path.rglob(f"host_pressure-step={steps}.ckpt")).name in found.message


@pytest.mark.parametrize("fails", [False, True])
def test_the_callbacks_keep_no_model_alive(fails):
    guards = HostGuard(limit="1MiB"), LeakDetector(), StallWatchdog()
    model = Model(lambda model: 1 / (len(model.seen) - 3 if fails else 1))
    weight = weakref.ref(model.layer.weight)
    with contextlib.suppress(ZeroDivisionError):
        quiet_trainer(*guards).fit(model, DataLoader(Rows()))
    del model
    gc.collect()
    assert weight() is None
    assert kinds(guards[0]) == ["host_pressure"]


def test_a_healthy_run_hears_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "machine_memory", lambda: MachineMemory(64 * GIB, 60 * GIB))
    guard = HostGuard(limit="60GiB")
    quiet_trainer(guard, max_epochs=2).fit(Model(), DataLoader(Rows(), num_workers=2))
    assert guard.events == []
    assert list(tmp_path.iterdir()) == []
    assert guard._gauges() == {"host_limit_mib": 60 * 1024}


@pytest.mark.parametrize("source", ["machine", "cgroup", "limit"])
def test_each_limit_gives_one_event_and_one_checkpoint(source, tmp_path, monkeypatch):
    if source == "machine":
        monkeypatch.setattr(host, "machine_memory", lambda: MachineMemory(64 * GIB, GIB))
    set_cgroup(monkeypatch, 950 if source == "cgroup" else 10)
    guard = HostGuard(limit="1MiB" if source == "limit" else "60GiB")
    trainer = quiet_trainer(guard, max_epochs=2)
    trainer.fit(Model(), DataLoader(Rows()))
    (event,) = guard.events
    assert source in event.message.splitlines()[0]
    assert len(list(tmp_path.glob("*.ckpt"))) == 1
    assert trainer.global_step == 16


def test_the_checkpoint_and_the_stop_wait_for_the_optimizer(tmp_path):
    guard, model = HostGuard(limit="1MiB", stop=True), Model()
    quiet_trainer(guard, accumulate_grad_batches=3).fit(model, DataLoader(Rows()))
    (path,) = tmp_path.glob("*.ckpt")
    assert kinds(guard) == ["host_pressure", "notice"]
    assert str(path) in guard.events[1].message
    assert len(model.seen) == 3
    assert torch.equal(torch.load(path)["state_dict"]["layer.bias"], model.layer.bias)


def test_pressure_in_validation_saves_at_once_and_resumes(tmp_path, monkeypatch):
    def fill_up(model):
        set_cgroup(monkeypatch, 950 if model.trainer.validating else 10)

    guard, loader = HostGuard(), DataLoader(Rows(4))
    quiet_trainer(guard).fit(Validated(fill_up), loader, loader)
    (path,) = tmp_path.glob("*.ckpt")
    assert str(path) in of_kind(guard, "host_pressure")[0].message
    resumed, trainer = Validated(), quiet_trainer(max_epochs=2)
    trainer.fit(resumed, loader, loader, ckpt_path=path)
    assert resumed.column(0) == [0, 1, 2, 3]
    assert trainer.global_step == 8


def test_the_checkpoint_waits_while_validation_has_other_weights(tmp_path, monkeypatch):
    class Averaged(Validated):
        def on_validation_start(self):
            set_cgroup(monkeypatch, 950)
            self.kept = self.layer.weight.data.clone()
            self.layer.weight.data.fill_(7)

        def on_validation_end(self):
            self.layer.weight.data.copy_(self.kept)

    set_cgroup(monkeypatch, 10)
    loader, weights = DataLoader(Rows(4)), {}
    model = Averaged(lambda model: weights.update({model.global_step: model.layer.weight.item()}))
    quiet_trainer(HostGuard(), max_epochs=2).fit(model, loader, loader)
    (saved,) = map(torch.load, tmp_path.glob("*.ckpt"))
    assert (saved["global_step"], saved["state_dict"]["layer.weight"].item()) == (5, weights[5])


@pytest.mark.parametrize("call", ["validate", "test", "predict"])
def test_other_stages_only_warn(call, tmp_path):
    guard, model = HostGuard(limit="1MiB", stop=True), Validated()
    getattr(quiet_trainer(guard), call)(model, DataLoader(Rows()))
    assert kinds(guard) == ["host_pressure"]
    assert len(model.seen) == 8
    assert list(tmp_path.iterdir()) == []


def test_a_checkpoint_that_fails_ends_no_run(tmp_path):
    (tmp_path / "file").touch()
    guard = HostGuard(limit="1MiB")
    trainer = quiet_trainer(guard, default_root_dir=tmp_path / "file" / "folder")
    trainer.fit(Model(), DataLoader(Rows()))
    assert "could not be saved" in guard.events[0].message
    assert trainer.global_step == 8


def test_a_failing_probe_is_reported_once(monkeypatch):
    monkeypatch.setattr(host, "job_memory", lambda: 1 / 0)
    guard = HostGuard()
    quiet_trainer(guard).fit(Model(), DataLoader(Rows()))
    assert kinds(guard) == ["notice"]


def test_it_pickles_in_mid_run_and_fits_again_in_the_other_namespace():
    guard, copies = HostGuard(limit="1MiB"), []
    model = Model(lambda _: copies.append(copy.deepcopy(pickle.loads(pickle.dumps(guard)))))
    quiet_trainer(guard).fit(model, DataLoader(Rows(2)))
    quiet_trainer(copies[-1], namespace=pytorch_lightning).fit(OtherModel(), DataLoader(Rows(2)))
    assert kinds(copies[-1]) == ["host_pressure"] * 2


class Sharded(Model):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.SGD, lr=1e-3)


def fits_on_two_ranks(folder):
    gc.freeze()
    one_rank = "1MiB" if os.environ["RANK"] == "1" else None
    results = {}
    for name, guard, model in [
        ("unguarded", None, Model()),
        ("one", HostGuard(limit=one_rank), Model()),
        ("both", HostGuard(limit="1MiB"), Model()),
        ("stop", HostGuard(limit=one_rank, stop=True), Model()),
        ("sharded", HostGuard(limit=one_rank), Sharded()),
        ("sharded-stop", HostGuard(limit=one_rank, stop=True), Sharded()),
    ]:
        trainer = quiet_trainer(
            *filter(None, [guard]), strategy="ddp", devices=2, default_root_dir=folder / name
        )
        counts = []
        model.each = lambda _, counts=counts: counts.append(
            torch.distributed.group.WORLD._get_sequence_number_for_group()
        )
        trainer.fit(model, DataLoader(Rows()))
        results[name] = trainer.global_step, counts[-1] - counts[0], guard and guard.events
    return results


def test_ranks(tmp_path):
    first, second = run_ranks(fits_on_two_ranks, tmp_path)
    saved = {name: len(list((tmp_path / name).glob("*.ckpt"))) for name in first}
    assert saved == {
        "unguarded": 0,
        "one": 1,
        "both": 1,
        "stop": 1,
        "sharded": 0,
        "sharded-stop": 1,
    }
    for rank in first, second:
        # As many steps, and as many collectives.
        assert rank["one"][:2] == rank["both"][:2] == rank["unguarded"][:2]
        assert rank["stop"][0] == rank["sharded-stop"][0] == 1
    assert [(event.kind, event.rank) for event in first["one"][2]] == [("host_pressure", 1)]
    assert "stop=True" in second["sharded"][2][0].message


def test_the_horizon_covers_an_accumulation_window(monkeypatch):
    monkeypatch.setattr(pressure, "LONGEST_PAUSE_S", 0)
    monkeypatch.setattr(PressureTrend, "pause_s", lambda *_: 0)
    guard = HostGuard(stop=True)
    model = Model(lambda model: set_cgroup(monkeypatch, 50 * len(model.seen)))
    quiet_trainer(guard, accumulate_grad_batches=8).fit(model, DataLoader(Rows(32)))
    assert 50 * len(model.seen) < 1000
