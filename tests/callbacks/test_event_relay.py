"""`on_event` and `verbose`, and what a copy of the guard leaves in the user's own."""

import copy
import pickle
import sys
import threading

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_memguard import MemGuard, MemoryMonitor, StallWatchdog, load_run
from tests.callbacks.speakers import OutOfMemory, Speaker
from tests.callbacks.test_memguard import Careful, short_trainer


class AlertError(Exception):
    pass


def alert(event):
    raise AlertError(event.kind)


def test_the_function_gets_every_event_as_it_happens(tmp_path):
    heard = []

    def listen(event):
        heard.append((event, trainer.global_step, len(load_run(tmp_path).events)))

    guard = MemGuard(on_event=listen)
    trainer = short_trainer(guard, Speaker(("notice", "a"), ("notice", "a")))
    trainer.fit(BoringModel())
    assert heard == [(guard.events[0], 1, 1), (guard.events[1], 2, 2)]


def test_an_error_is_not_taken_for_a_failed_retry(tmp_path):
    guard = MemGuard(on_event=alert)
    trainer = short_trainer(guard)
    with pytest.raises(AlertError):
        trainer.fit(OutOfMemory(rows=2))
    assert trainer.global_step == 1
    assert "oom_recovered" in [event.kind for event in guard.events]
    assert load_run(tmp_path).endings[0].startswith("AlertError")


@pytest.mark.parametrize(("fail", "error"), [(alert, AlertError), (sys.exit, SystemExit)])
def test_an_error_in_the_watchdogs_thread_is_logged_and_then_raised(fail, error, caplog):
    stalled = threading.Event()

    def listen(event):
        if event.kind == "stall":
            stalled.set()
            fail(event)

    def hang(*_):
        assert stalled.wait(60)
        while "on_event raised" not in caplog.text:
            threading.Event().wait(0.01)

    guard = MemGuard(stall=StallWatchdog(timeout=0.3), on_event=listen)
    with pytest.raises(error):
        short_trainer(guard, LambdaCallback(on_train_batch_start=hang)).fit(BoringModel())
    assert "notice" not in [event.kind for event in guard.events]


def test_an_error_on_the_last_event_is_raised_and_the_next_run_starts_clean():
    kinds = []

    def alert_once(event):
        kinds.append(event.kind)
        if len(kinds) == 1:
            alert(event)

    guard = MemGuard(host=Careful(), on_event=alert_once)
    with pytest.raises(AlertError, match="host_pressure"):
        short_trainer(guard).fit(BoringModel())
    short_trainer(guard).fit(BoringModel())


def test_an_error_on_a_fatal_event_joins_the_runs_own(caplog):
    closed = []
    after = LambdaCallback(on_exception=lambda *_: closed.append(True))
    with pytest.raises(torch.OutOfMemoryError, match="on_event also raised AlertError"):
        short_trainer(MemGuard(on_event=alert), after).fit(OutOfMemory(rows=0))
    assert closed
    assert "raise AlertError" in caplog.text


def test_verbose_false_prints_nothing_and_records_everything(capsys, tmp_path):
    guard = MemGuard(verbose=False)
    with pytest.raises(torch.OutOfMemoryError):
        short_trainer(guard).fit(OutOfMemory(rows=0))
    short_trainer(guard, Speaker(("leak", "a"))).fit(OutOfMemory(rows=2))
    assert capsys.readouterr() == ("", "")
    assert {"oom_fatal", "oom_recovered", "leak"} <= {event.kind for event in guard.events}


class HoldsItsCallbacks(BoringModel):
    def __init__(self, callbacks):
        super().__init__()
        self.save_hyperparameters(logger=False)


def test_a_lambda_breaks_no_checkpoint():
    heard = []
    guard = MemGuard(on_event=lambda event: heard.append(event))
    trainer = short_trainer(guard, Speaker(("notice", "a")))
    trainer.fit(HoldsItsCallbacks([guard]))
    trainer.save_checkpoint("last.ckpt")
    (stored,) = torch.load("last.ckpt", weights_only=False)["hyper_parameters"]["callbacks"]
    with pytest.warns(UserWarning, match="on_event could not be pickled"):
        short_trainer(stored, Speaker(("notice", "b"))).fit(BoringModel())
    assert len(heard) == 1


class Listener:
    def __init__(self):
        self.guard, self.heard = MemGuard(on_event=self.hear), []

    def hear(self, event):
        self.heard.append(event.kind)


def test_a_method_is_pickled_with_its_object_and_shared_with_a_copy():
    original = Listener()
    unpickled = pickle.loads(pickle.dumps(original))
    short_trainer(unpickled.guard, Speaker(("leak", "a"))).fit(BoringModel())
    short_trainer(copy.deepcopy(original.guard), Speaker(("notice", "a"))).fit(BoringModel())
    assert (unpickled.heard, original.heard) == (["leak"], ["notice"])


def test_the_original_gets_the_records_of_its_copies_which_stay_apart():
    guard = MemGuard()
    first, second = copy.deepcopy(copy.deepcopy(guard)), copy.deepcopy(guard)
    short_trainer(first, Speaker(("leak", "a"))).fit(BoringModel())
    short_trainer(second).fit(OutOfMemory(rows=2))
    assert [event.kind for event in first.events] == ["leak"]
    assert guard.events == first.events + second.events
    assert len(guard.history()) == len(first.history()) + len(second.history())
    assert "The run finished, after recovering" in guard.report().read_text(encoding="utf-8")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy.copy])
def test_a_lone_monitor_gets_each_row_of_a_copy_once(duplicate):
    monitor, reference = MemoryMonitor(), MemoryMonitor()
    short_trainer(duplicate(monitor)).fit(BoringModel())
    short_trainer(reference).fit(BoringModel())
    assert len(monitor.history()) == len(reference.history())
