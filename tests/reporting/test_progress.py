"""While a run goes on, its progress bar and a few lines show how recovery is doing."""

import lightning
import pytest
from lightning.pytorch.callbacks import LambdaCallback, RichProgressBar, TQDMProgressBar

from lightning_memguard import MemGuard
from tests.callbacks.models import Model, loader
from tests.callbacks.speakers import Recoverer, split
from tests.support.trainers import quiet_trainer


def lines(capsys, script, batches, *callbacks):
    quiet_trainer(Recoverer(script), *callbacks).fit(Model(), loader(batches))
    return [line.removeprefix("[memguard] ") for line in capsys.readouterr().err.splitlines()]


def worsening(stage, index):
    rows = {2: 8, 4: 4, 85: 8}.get(index, 1 if 10 <= index < 32 else None)
    return rows and split(16, rows)


def test_a_line_comes_when_it_gets_much_worse_lasts_is_well_and_comes_back(capsys):
    assert lines(capsys, worsening, 90) == [
        "step 10: a training step now needs 16 micro-batches; 2 were enough before.",
        "step 29: the last 20 training steps all needed recovery.",
        "step 81: the last 50 training steps needed no recovery.",
        "step 85: training steps need recovery again.",
    ]
    assert lines(capsys, worsening, 12, MemGuard(recovery=False, verbose=False)) == []


def test_rare_long_batches_do_not_print_for_ever(capsys):
    assert len(lines(capsys, lambda stage, index: index % 60 == 0 and split(16, 8), 250)) == 2


@pytest.mark.parametrize("kind", [TQDMProgressBar, RichProgressBar])
def test_the_bars_have_a_sign_while_steps_are_recovered_and_the_metrics_have_none(kind):
    if kind is RichProgressBar and lightning.__version__.startswith("2.4."):
        pytest.skip("Lightning 2.4's Rich bar does not start under a current rich")
    bar, training, validation = kind(), [], []

    def look_at(seen, name):
        is_rich = kind is RichProgressBar
        shown = bar.progress.tasks[-1].description if is_rich else str(getattr(bar, name))
        seen.append(shown.count("oom=split x4"))

    look = LambdaCallback(
        on_train_batch_end=lambda *_: look_at(training, "train_progress_bar"),
        on_validation_batch_end=lambda *_: look_at(validation, "val_progress_bar"),
    )
    recoverer = Recoverer(lambda stage, index: index == 1 and split(16, 4))
    trainer = quiet_trainer(bar, recoverer, look, enable_progress_bar=True)
    trainer.fit(Model(), loader(13), loader(13))
    assert training == validation == [0, *[1] * 10, 0, 0]
    assert "oom" not in {*trainer.callback_metrics, *trainer.progress_bar_metrics}
