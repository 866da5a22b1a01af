"""The loaders and steps that `preflight` takes, and those that it refuses."""

import itertools

import pytest
import torch
from lightning.pytorch.callbacks import Callback, EarlyStopping
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from lightning_memguard import MemGuard, preflight
from lightning_memguard.forecast import scan
from tests.forecast.models import with_estimate
from tests.forecast.test_no_trace import Plain, loader
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.cpu_only


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Endless(IterableDataset):
    def __iter__(self):
        return (torch.ones(8) for _ in itertools.count())


@pytest.mark.parametrize(("bound", "value", "seen"), [("BATCHES", 7, 7), ("SECONDS", 0, 1)])
def test_the_scan_of_an_endless_loader_has_a_stated_bound(bound, value, seen, monkeypatch, capsys):
    monkeypatch.setattr(scan, f"MOST_{bound}", value)
    result = preflight(quiet_trainer(enable_progress_bar=True), Plain(), DataLoader(Endless(), 8))
    assert f"only the first {seen} training batches" in str(result)
    assert "Scanning training batches (at most" in capsys.readouterr().err


def test_batches_past_the_trainers_limit_do_not_count():
    batches = DataLoader([torch.ones(rows, 8) for rows in (6, 9, 500)], batch_size=None)
    _, estimate = with_estimate(quiet_trainer(limit_train_batches=2), Plain(), batches)
    assert estimate.samples.train[0].rows == 9


def test_a_combined_loader_that_has_been_started_goes_on_where_it_was():
    rows = torch.randn(24, 8)
    combined = iter(CombinedLoader(DataLoader(rows, 8)))
    next(combined)
    assert preflight(quiet_trainer(), Plain(), combined).fits
    assert torch.equal(next(combined)[0], rows[8:16])


def test_a_one_shot_iterator_is_refused_and_left_unread():
    rows = (torch.ones(8) for _ in range(4))
    with pytest.raises(ValueError, match=r"training loader \(generator\) is a one-shot"):
        preflight(quiet_trainer(), Plain(), rows)
    dataset = Stream(rows)
    with pytest.raises(ValueError, match=r"Stream\.rows is a one-shot iterator"):
        preflight(quiet_trainer(), Plain(), DataLoader(dataset, 2))
    assert len(list(dataset)) == 4


def test_a_step_that_draws_from_an_iterator_is_refused():
    class Draws(Plain):
        def training_step(self, batch, index):
            return super().training_step(batch + next(self.noise), index)

    model = Draws()
    model.noise = itertools.count()
    with pytest.raises(ValueError, match=r"Draws\.noise is a one-shot iterator"):
        preflight(quiet_trainer(), model, loader())
    assert next(model.noise) == 0


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"limit": "a lot"}, ValueError, "is not a size"),
        ({"limit": 0}, ValueError, "limit must be"),
        ({"limit": 24}, ValueError, "24GiB"),
        ({"limit": float("inf")}, ValueError, "limit must be"),
        ({"train_dataloaders": None}, ValueError, "needs training data"),
        ({"train_dataloaders": DataLoader([])}, ValueError, "gave no batch"),
        ({"train_dataloaders": 3}, TypeError, "must be a DataLoader"),
        ({"model": torch.nn.Linear(1, 1)}, TypeError, "must be a `LightningModule`"),
    ],
)
def test_bad_arguments_are_named(arguments, error, text):
    with pytest.raises(error, match=text):
        preflight(quiet_trainer(), **{"model": Plain(), "train_dataloaders": loader(), **arguments})


def test_a_sharded_strategy_is_refused():
    trainer = quiet_trainer(strategy=ModelParallelStrategy(), devices=2)
    with pytest.raises(ValueError, match=r"sharded run \(ModelParallelStrategy\)"):
        preflight(trainer, Plain(), loader())


def test_a_step_for_one_batch_size_still_gets_its_peak():
    class Fixed(Plain):
        def training_step(self, batch, index):
            return super().training_step(batch.view(8, 8), index)

    result, estimate = with_estimate(quiet_trainer(), Fixed(), loader())
    assert (result.fits, result.max_batch_size) == (True, None)
    assert "RuntimeError" in estimate.obstacle


def test_manual_optimization_on_two_loaders_with_callbacks():
    class Manual(Plain):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(self.net(torch.cat([batch["a"], batch["b"]])).square().mean())
            self.optimizers().step()

    class Uploads(Callback):
        def on_train_batch_end(self, *_):
            raise AssertionError("a callback ran")

    loaders = {
        name: DataLoader(torch.ones(2, rows, 8), None) for name, rows in [("a", 4096), ("b", 2048)]
    }
    trainer = quiet_trainer(Uploads(), EarlyStopping("loss"), MemGuard())
    peak_bytes = preflight(trainer, Manual(), loaders).peak_bytes
    result = preflight(trainer, Manual(), loaders, limit=2 * peak_bytes)
    assert result.max_batch_size == pytest.approx(0.95 * 8192, rel=0.03)
