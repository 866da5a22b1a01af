import io
import logging
import pickle
import sys

import lightning
import pytest
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_memguard.events import Event, EventLog
from tests.callbacks.speakers import Speaker
from tests.support.terminal import screen_after
from tests.support.trainers import quiet_trainer


def printed(capsys, *script):
    speaker = Speaker(*script)
    quiet_trainer(speaker, limit_train_batches=len(script)).fit(BoringModel())
    assert len(speaker.events) == len(script)
    return [line for line in capsys.readouterr().err.splitlines() if "[memguard" in line]


@pytest.mark.parametrize(
    ("kind", "steps"),
    [
        ("oom_recovered", [0]),
        ("allocator_pressure", [0]),
        ("notice", [0, 1]),
        ("inexact_split", [0, 1]),
        ("oom_fatal", [0, 1, 2]),
        ("leak", [0, 1, 2]),
        ("stall", [0, 1, 2]),
    ],
)
def test_which_repeats_are_printed(capsys, kind, steps):
    words = ["one", "two", "one"]
    lines = printed(capsys, *((kind, word) for word in words))
    assert lines == [f"[memguard] step {step}: {words[step]}" for step in steps]


def test_the_users_text_stays_text_and_is_not_wrapped(capsys):
    long = "x " * 200 + "end"
    lines = printed(capsys, ("notice", f"[red]a[/b] :smile: \x1b[2J\r {long}"))
    assert lines == [f"[memguard] step 0: [red]a[/b] :smile: \\x1b[2J\\x0d {long}"]


def test_a_closed_stderr_does_not_end_the_run(monkeypatch):
    closed = io.StringIO()
    closed.close()
    speaker, trainer = Speaker(("notice", "a")), quiet_trainer(limit_train_batches=2)
    trainer.callbacks.append(speaker)
    monkeypatch.setattr(sys, "stderr", closed)
    trainer.fit(BoringModel())
    assert (trainer.global_step, len(speaker.events)) == (2, 1)


def _fit_with_bar(bar):
    logging.disable(logging.INFO)  # Lightning's own last words land on Rich's bar.
    trainer = quiet_trainer(
        bar(),
        Speaker(("oom_recovered", "first line\n  second line"), ("notice", "short")),
        Speaker(("stall", "from a thread"), from_thread=True),
        enable_progress_bar=True,
        limit_train_batches=4,
        limit_val_batches=0,
    )
    trainer.fit(BoringModel())


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_events_stand_above_one_whole_progress_bar(bar):
    if bar is RichProgressBar and lightning.__version__.startswith("2.4."):
        pytest.skip("Lightning 2.4's Rich bar does not start under a current rich")
    screen = screen_after(_fit_with_bar, bar)
    assert screen[-5:-1] == [
        "[memguard] step 0: first line",
        "  second line",
        "[memguard] step 0: from a thread",
        "[memguard] step 1: short",
    ]
    assert [line for line in screen if "Epoch 0" in line] == screen[-1:]
    assert "4/4" in screen[-1]


def test_frequent_events_are_bounded_and_spare_the_rare():
    log = EventLog()
    for step in range(20_000):
        log.add(Event("leak" if step == 9_000 else "oom_recovered", step, "", time=step))
    steps = [event.step for event in pickle.loads(pickle.dumps(log)).kept()]
    assert steps == [*range(250), 9_000, *range(19_750, 20_000)]
    assert log.counts(0) == {"oom_recovered": 19_999, "leak": 1}
