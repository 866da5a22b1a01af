import contextlib
import copy
import gc
import pickle
import sys
import threading
import weakref

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import Callback
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from pytorch_lightning.demos import boring_classes

from lightning_memguard import (
    HostGuard,
    LeakDetector,
    MemGuard,
    MemoryMonitor,
    OOMRecovery,
    StallWatchdog,
    load_run,
)
from tests.callbacks.speakers import OutOfMemory, Speaker
from tests.support.trainers import quiet_trainer

OFF = dict.fromkeys(("monitor", "recovery", "leaks", "host", "stall"), False)
HOOKS = [name for name in dir(Callback) if name.startswith("on_")] + ["setup", "teardown"]


def short_trainer(*callbacks, **options):
    limits = {f"limit_{stage}_batches": 3 for stage in ("train", "val", "test", "predict")}
    return quiet_trainer(*callbacks, log_every_n_steps=1, **{**limits, **options})


@pytest.mark.parametrize(
    ("options", "valid"),
    [
        ({"recovery": "yes"}, "recovery must be True, False or an instance of OOMRecovery"),
        ({"monitor": None}, "monitor must be True, False"),
        ({"leaks": LeakDetector}, "leaks must be True, False"),
        ({"host": StallWatchdog()}, "instance of HostGuard"),
        ({"summary": 1}, "summary must be one of True, False"),
        ({"verbose": 0}, "verbose must be one of True, False"),
        ({"on_event": "print"}, "on_event must be None or a function"),
    ],
)
def test_a_wrong_option_names_the_valid_values(options, valid):
    with pytest.raises(ValueError, match=valid):
        MemGuard(**options)


def test_two_recoveries_are_refused_and_leave_nothing_behind():
    threads = threading.active_count()
    for callbacks in ([MemGuard(), OOMRecovery()], [OOMRecovery(), MemGuard()]):
        with pytest.raises(ValueError, match=r"MemGuard\(recovery=OOMRecovery"):
            short_trainer(*callbacks).fit(BoringModel())
    assert threading.active_count() <= threads


def test_a_member_hears_what_it_would_hear_alone():
    def hook(name):
        def hear(self, trainer, pl_module, *args, **kwargs):
            self.heard.append((name, [*map(type, args)], kwargs))

        return hear

    listener = type("Listener", (LeakDetector,), {name: hook(name) for name in HOOKS})
    alone, bundled = listener(), listener()
    alone.heard, bundled.heard = [], []
    trainer, model = short_trainer(alone, MemGuard(leaks=bundled)), BoringModel()
    for run in (trainer.fit, trainer.validate, trainer.test, trainer.predict):
        run(model)
    trainer.save_checkpoint("last.ckpt")
    trainer.fit(model, ckpt_path="last.ckpt")
    assert {name for name, *_ in alone.heard} == set(HOOKS) - {"on_exception"} - {
        "on_sanity_check_start",
        "on_sanity_check_end",
    }
    assert [name for name, *_ in bundled.heard] == [name for name, *_ in alone.heard]
    for mine, theirs in zip(bundled.heard, alone.heard, strict=True):
        assert len(mine[1]) + len(mine[2]) == len(theirs[1]) + len(theirs[2])


def test_lightning_skips_the_hooks_that_no_member_has_but_not_a_subclass_s():
    class Mine(MemGuard):
        steps = 0

        def on_before_optimizer_step(self, *args):
            super().on_before_optimizer_step(*args)
            self.steps += 1

    guard = Mine(**OFF)
    trainer = short_trainer(guard, profiler="simple")
    trainer.fit(BoringModel())
    called = set(trainer.profiler.recorded_durations)
    assert guard.steps == 3
    assert "[Callback]MemGuard.on_before_optimizer_step" in called
    assert "[Callback]MemGuard.on_before_zero_grad" not in called
    assert (guard.history().empty, guard.events) == (True, [])
    assert "The run finished" in guard.report().read_text()


def test_a_member_can_be_done_with_a_hook_until_the_next_run():
    class Once(LeakDetector):
        calls = 0

        def setup(self, *args, **kwargs):
            super().setup(*args, **kwargs)
            vars(self).pop("on_before_zero_grad", None)

        def on_before_zero_grad(self, *_):
            self.calls += 1
            self.on_before_zero_grad = None

    member = Once()
    guard = MemGuard(**{**OFF, "leaks": member})
    for runs in (1, 2):
        short_trainer(guard).fit(BoringModel())
        assert (member.calls, guard.on_before_zero_grad) == (runs, None)


def test_a_recovered_run_is_told_once_summed_up_and_reported(capsys, tmp_path):
    guard = MemGuard()
    short_trainer(guard).fit(OutOfMemory(rows=2))
    told = capsys.readouterr().err
    count = guard.history()["recoveries_count"].max()
    assert count >= 1
    assert told.count(guard.events[0].message) == 1
    assert f"Events: {count:.0f} oom_recovered\n  Effect on training: same weights" in told
    assert "Summary: fit finished\n  Peak memory: process " in told
    folder = load_run(tmp_path).folder
    assert f"lightning-memguard report {folder}" in told
    assert guard.report() == folder / "report.html"
    assert f"recovering from {count:.0f} out-of-memory step" in guard.report().read_text()


@pytest.mark.parametrize("kind", ["inexact_split", "amp_enabled"])
def test_the_summary_covers_other_callbacks_and_says_that_the_update_changed(capsys, kind):
    guard = MemGuard(**OFF)
    short_trainer(guard, Speaker((kind, "a"))).fit(BoringModel())
    told = capsys.readouterr().err
    assert [event.kind for event in guard.events] == [kind]
    assert told.count("step 0: a") == 1
    assert "Effect on training: changed" in told
    assert "same weights" not in told


def test_the_summary_takes_the_gauges_and_outlives_one_that_fails(capsys):
    counting, failing = Speaker(("oom_recovered", "a")), Speaker()
    counting._gauges = lambda: {"recoveries_count": 12_000, "amp_flag": 1}
    failing._gauges = lambda: 1 / 0
    short_trainer(failing, MemGuard(**OFF), counting).fit(BoringModel())
    told = capsys.readouterr().err
    assert "Events: 12,000 oom_recovered\n  Effect on training: changed (mixed" in told


def test_the_summary_can_be_off_and_is_not_repeated_for_nothing(capsys):
    short_trainer(MemGuard(summary=False)).fit(BoringModel())
    assert "Summary" not in capsys.readouterr().err
    trainer = short_trainer(MemGuard())
    for _ in range(3):
        trainer.predict(BoringModel())
    assert capsys.readouterr().err.count("Summary: predict finished") == 1


def test_a_fatal_oom_reaches_the_files_and_the_summary(capsys, tmp_path):
    guard = MemGuard()
    with pytest.raises(torch.OutOfMemoryError):
        short_trainer(guard).fit(OutOfMemory(rows=0))
    told = capsys.readouterr().err
    assert told.index("the run cannot go on") < told.index("Summary: fit ended by OutOfMemory")
    assert "1 oom_fatal" in told
    run = load_run(tmp_path)
    assert run.events["kind"].iloc[-1] == "oom_fatal"
    assert run.endings[0].startswith("OutOfMemoryError")
    assert "could not go on" in guard.report().read_text()


class Clumsy(StallWatchdog):
    def teardown(self, *args):
        super().teardown(*args)
        raise RuntimeError("dropped it")

    on_exception = teardown


class Careful(HostGuard):
    def teardown(self, trainer, *args):
        super().teardown(trainer, *args)
        self._emit(trainer, "host_pressure", "last words")

    on_exception = teardown


@pytest.mark.parametrize("fails", [False, True])
def test_a_member_that_fails_to_clean_up_stops_no_other(capsys, tmp_path, fails):
    trainer, model = short_trainer(MemGuard(stall=Clumsy(), host=Careful())), BoringModel()
    if fails:
        model.on_train_end = lambda: {}["mine"]
        with pytest.raises(KeyError, match="mine"):
            trainer.fit(model)
    else:
        trainer.fit(model)
    run = load_run(tmp_path)
    assert run.events["kind"].tolist() == ["notice", "host_pressure"]
    assert run.endings[0].partition(":")[0] == ("KeyError" if fails else "finished")
    printed = capsys.readouterr().err
    assert "dropped it" in printed
    assert "1 notice, 1 host_pressure" in printed


def test_the_report_works_without_run_files_and_before_a_run(tmp_path):
    guard = MemGuard(monitor=MemoryMonitor(run_files=False))
    assert "Nothing has been recorded" in guard.report().read_text()
    short_trainer(guard, Speaker(("leak", "a list grows"))).fit(BoringModel())
    page = guard.report().read_text()
    assert all(part in page for part in ("a list grows", "Host memory", "After backward"))
    assert [path.name for path in tmp_path.iterdir()] == ["memguard-report.html"]


class Remembers(OOMRecovery):
    plan = None

    def state_dict(self):
        return {"plan": self.plan}

    def load_state_dict(self, state_dict):
        self.plan = state_dict["plan"]


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("saved_bundled", [True, False])
@pytest.mark.parametrize("resumed_bundled", [True, False])
def test_state_survives_a_resume_bundled_or_alone(saved_bundled, resumed_bundled):
    first, second = Remembers(), Remembers()
    first.plan = [4, 2]
    trainer = short_trainer(MemGuard(recovery=first) if saved_bundled else first)
    trainer.fit(BoringModel())
    trainer.save_checkpoint("last.ckpt")
    trainer = short_trainer(MemGuard(recovery=second) if resumed_bundled else second, max_epochs=2)
    trainer.fit(BoringModel(), ckpt_path="last.ckpt")
    assert second.plan == [4, 2]


def test_the_state_is_plain_and_versioned():
    guard = MemGuard()
    trainer = short_trainer(guard)
    trainer.fit(OutOfMemory(rows=2))
    trainer.save_checkpoint("last.ckpt")
    state = torch.load("last.ckpt", weights_only=True)["callbacks"]["MemGuard"]
    assert (state["version"], list(state["members"])) == (1, ["OOMRecovery"])
    resumed = MemGuard()
    resumed.load_state_dict(state)
    assert resumed.state_dict()["members"]["OOMRecovery"]["recoveries"] >= 1
    with pytest.warns(UserWarning, match="version 2"):
        resumed.load_state_dict({"version": 2})


def test_it_pickles_at_any_time_and_fits_again_in_the_other_namespace():
    guard, copies = MemGuard(), []

    class Pickler(Callback):
        def on_train_batch_end(self, *_):
            copies.append(pickle.dumps(guard))

    copies.append(pickle.dumps(guard))
    short_trainer(guard, Pickler(), Speaker(("notice", "a"))).fit(BoringModel())
    for again in (pickle.loads(copies[0]), pickle.loads(copies[-1]), copy.deepcopy(guard), guard):
        rows = len(again.history())
        short_trainer(again, namespace=pytorch_lightning).fit(boring_classes.BoringModel())
        assert len(again.history()) > rows
    assert [event.kind for event in pickle.loads(copies[-1]).events] == ["notice"]


def test_it_is_configured_from_yaml(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("""
trainer:
  accelerator: cpu
  callbacks:
    - class_path: lightning_memguard.MemGuard
      init_args:
        leaks: false
        summary: false
        recovery: {class_path: lightning_memguard.OOMRecovery, init_args: {amp: false}}
        host: {class_path: lightning_memguard.HostGuard, init_args: {limit: 64GiB}}
        stall: {init_args: {timeout: 600}}
""")
    monkeypatch.setattr(sys, "argv", ["train.py", "--config=config.yaml"])
    cli = LightningCLI(BoringModel, run=False, seed_everything_default=False)
    (guard,) = (callback for callback in cli.trainer.callbacks if isinstance(callback, MemGuard))
    members = {type(member): member for member in (guard, *guard._bundled)}
    assert set(members) == {MemGuard, MemoryMonitor, OOMRecovery, HostGuard, StallWatchdog}
    assert members[HostGuard]._gauges() == {"host_limit_mib": 65536}


@pytest.mark.parametrize(
    "make", [MemGuard, MemoryMonitor, OOMRecovery, LeakDetector, HostGuard, StallWatchdog]
)
def test_a_kept_callback_keeps_no_model_trainer_or_thread(make):
    guard, references, threads = make(), [], threading.active_count()
    for rows in (4, 2, 0):
        model, trainer = OutOfMemory(rows), short_trainer(guard, enable_progress_bar=True)
        with contextlib.suppress(torch.OutOfMemoryError):
            trainer.fit(model)
        assert guard.log == model.log
        references += map(weakref.ref, (model.layer.weight, trainer))
        del model, trainer
        gc.collect()
        assert [each() for each in references] == [None] * len(references)
    assert threading.active_count() <= threads + 1  # tqdm's monitor.


def test_an_event_arrives_while_the_tuner_has_taken_the_callbacks_away():
    heard, speaker = [], Speaker()
    guard = MemGuard(on_event=heard.append)
    trainer = short_trainer(guard, speaker)
    trainer.fit(BoringModel())
    trainer.callbacks = []
    speaker._emit(trainer, "stall", "a")
    assert heard == guard.events == speaker.events != []
