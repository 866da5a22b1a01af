"""Validation, test and prediction recover with their own plans."""

import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
from torch import nn

from lightning_memguard import OOMRecovery
from tests.support.memory_limit import LimitedSteps
from tests.support.steps import Limit, Net, as_loader, assert_exact, kinds, loader, token_mean
from tests.support.trainers import quiet_trainer


class Evaluated(Net):
    def __init__(self, limit=None):
        super().__init__(limit)
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=4, average="macro")
        self.kept = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        x, y = batch
        self.log("rows", float(len(x)), reduce_fx="sum")
        z = self(x.mul_(2))
        self.f1.update(z[:, 0], y[:, 0])
        self.log_dict({"loss": token_mean(z, y), "f1": self.f1, "mean": z.mean()})
        return z

    def on_validation_batch_end(self, outputs, *_, **__):
        self.kept.append(outputs)

    test_step, on_test_batch_end = validation_step, on_validation_batch_end

    def predict_step(self, batch, batch_idx):
        z = self(batch[0])
        labels = z.argmax(-1)
        return {"z": z, "time_first": z.transpose(0, 1), "texts": [str(r) for r in labels.tolist()]}


@pytest.mark.parametrize("rows", [4, 1])
@pytest.mark.parametrize("stage", ["validate", "test"])
def test_metrics_are_unchanged(stage, rows):
    guard, model, free = OOMRecovery(), Evaluated(Limit(without_grad=rows)), Evaluated()
    loaders = [loader(), loader(2, 7)]
    expected = getattr(quiet_trainer(), stage)(free, loaders, verbose=False)
    found = getattr(quiet_trainer(guard), stage)(model, loaders, verbose=False)
    assert found == [pytest.approx(metrics, rel=1e-6) for metrics in expected]
    torch.testing.assert_close(model.kept, free.kept)
    assert set(kinds(guard)) == {"oom_recovered", *["unverified_split"] * (rows == 1)}


def test_predictions_come_back_whole_and_in_order():
    expected = quiet_trainer().predict(Evaluated(), loader())
    found = quiet_trainer(OOMRecovery()).predict(Evaluated(Limit(without_grad=2)), loader())
    assert [batch.pop("texts") for batch in found] == [batch.pop("texts") for batch in expected]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("limit", [{"rows": 3}, {"without_grad": 6}])
def test_each_stage_has_its_own_plan(limit):
    sizes = {True: [], False: []}

    class Sized(Evaluated):
        def forward(self, x):
            sizes[self.trainer.training].append(len(x))
            return super().forward(x)

    trainer = quiet_trainer(OOMRecovery(), num_sanity_val_steps=1)
    trainer.fit(Sized(Limit(**limit)), loader(), loader())
    splits_training = "rows" in limit
    assert sizes[splits_training][-1] < 11
    assert set(sizes[not splits_training]) == {11}


def under_cap(make, stage, data, start=0):
    """The module and the results of a stage with 60% of its peak, and the same with all of it."""
    free, model, meter, guard = make(), make(), LimitedSteps(), OOMRecovery()
    options = {} if stage == "predict" else {"verbose": False}
    expected = getattr(quiet_trainer(meter), stage)(free, data, **options)
    trainer = quiet_trainer(LimitedSteps(0.6 * meter.peak_bytes, start), guard)
    found = getattr(trainer, stage)(model, data, **options)
    assert {"oom_recovered"} <= set(kinds(guard)) <= {"oom_recovered", "offload_enabled"}
    torch.testing.assert_close(found, expected)
    return guard, model, free


def test_means_and_an_accuracy_run_as_micro_batches_from_the_first_failure():
    class Usual(Net):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)

        def validation_step(self, batch, batch_idx):
            z, y = self(batch[0]), batch[1]
            self.accuracy.update(z[:, 0], y[:, 0])
            self.log_dict({"loss": token_mean(z, y), "accuracy": self.accuracy})

        def predict_step(self, batch, batch_idx):
            return self(batch[0])[:, 0].softmax(-1)

    for stage in ("validate", "predict"):
        guard, *_ = under_cap(Usual, stage, loader(4, 66), start=1)
        assert set(kinds(guard)) == {"oom_recovered"}
        assert "micro-batches" in guard.events[0].message


class Spread(Net):
    def validation_step(self, batch, batch_idx):
        self.log("spread", self(batch[0]).std())

    def predict_step(self, batch, batch_idx):
        self(batch[0])
        return batch[1][:, : (batch[1] >= 0).sum(1).max()]


@pytest.mark.parametrize("stage", ["validate", "predict"])
def test_what_does_not_merge_is_exact_under_a_cap_and_refused_in_the_last_resort(stage):
    under_cap(Spread, stage, loader(), start=2)
    run = getattr(quiet_trainer(OOMRecovery()), stage)
    with pytest.raises(torch.OutOfMemoryError, match="allow_inexact_split"):
        run(Spread(Limit(without_grad=2)), loader())
    guard = OOMRecovery(allow_inexact_split=True)
    getattr(quiet_trainer(guard), stage)(Spread(Limit(without_grad=2)), loader())
    assert kinds(guard)["inexact_split"] == 1


class AverageMeter:
    def __init__(self):
        self.sum = self.count = 0

    def update(self, value, count):
        self.sum, self.count = self.sum + value * count, self.count + count


class Gathers(Net):
    def __init__(self, limit=None):
        super().__init__(limit)
        self.mean, self.meter = torchmetrics.MeanMetric(), AverageMeter()
        self.loose = {"sum": torchmetrics.SumMetric()}
        self.all, self.by_loader = torch.empty(0).double(), [[], []]
        self.padded, self.per_class, self.confusion = 0, [0] * 4, np.zeros(4, dtype=int)

    def validation_step(self, batch, batch_idx, dataloader_idx):
        x, y = batch
        z = self(x)
        self.mean(token_mean(z, y))
        self.meter.update(z.mean().item(), len(x))
        self.loose["sum"].update(z.sum().cpu())
        self.all = torch.cat([self.all, z[:, 0, 0].cpu()])
        self.by_loader[dataloader_idx].append(z if dataloader_idx else z.mean())
        self.padded += (y < 0).sum().item()
        for label in y[:, 0].tolist():
            self.per_class[label] += 1
            self.confusion[label] += 1

    def results(self):
        metrics = [self.mean.compute(), self.loose["sum"].compute(), vars(self.meter)]
        return [*metrics, self.all, self.by_loader, self.padded, self.per_class, self.confusion]


@pytest.mark.parametrize("start", [0, 1])
def test_what_a_step_gathers_on_the_module_counts_each_row_once(start):
    _, model, free = under_cap(Gathers, "validate", [loader(), loader(2, 7)], start)
    torch.testing.assert_close(model.results(), free.results())


@pytest.mark.parametrize(
    "form",
    [
        lambda z: z[:, 0, 0].squeeze(),
        lambda z: z.transpose(0, 1),
        lambda z: [{"scores": row[:1]} for row in z],
        lambda z: pd.DataFrame(z[:, 0].cpu().numpy()),
    ],
)
def test_predictions_of_single_rows_are_never_averaged(form):
    class Predicts(Net):
        def predict_step(self, batch, batch_idx):
            return form(self(batch[0]))

    (expected,) = quiet_trainer().predict(Predicts(), loader(1))
    (found,) = quiet_trainer(OOMRecovery()).predict(Predicts(Limit(without_grad=1)), loader(1))
    is_table = isinstance(expected, pd.DataFrame)
    (pd.testing.assert_frame_equal if is_table else torch.testing.assert_close)(found, expected)


ACCURACIES = {
    "a share in Python": lambda found, y: (found == y).sum().item() / len(y),
    "a count in Python": lambda found, y: (found == y).sum().item(),
    "torchmetrics": lambda found, y: torchmetrics.functional.accuracy(
        found, y, "multiclass", num_classes=4
    ),
}


@pytest.mark.parametrize("case", ACCURACIES)
def test_an_accuracy_that_ties_on_the_compared_rows_merges_in_the_last_resort(case):
    class Scores(Net):
        def predict_step(self, batch, batch_idx):
            found = self(batch[0])[:, 0].argmax(-1)
            return ACCURACIES[case](found, (found + batch[1]) % 4)

    errors = torch.tensor([[1] * 9 + [0, 0, 1, 0, 1, 1, 0], [1] * 12 + [0] * 4])
    data = as_loader([(x, each) for (x, _), each in zip(loader(2, 16), errors, strict=True)])
    found = quiet_trainer(OOMRecovery()).predict(Scores(Limit(without_grad=4)), data)
    torch.testing.assert_close(found, quiet_trainer().predict(Scores(), data))


def test_a_metric_that_returns_a_dict_counts_each_row_once_in_the_last_resort():
    class ByClass(Net):
        def __init__(self, limit=None):
            super().__init__(limit)
            accuracy = torchmetrics.Accuracy("multiclass", num_classes=4, average=None)
            self.accuracy = torchmetrics.ClasswiseWrapper(accuracy)

        def training_step(self, batch, batch_idx):
            z = self(batch[0])
            self.log_dict(self.accuracy(z[:, 0], batch[1][:, 0]))
            return token_mean(z, batch[1])

        def on_train_batch_start(self, batch, batch_idx):
            self.trainer.callback_metrics.clear()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            logged = self.trainer.callback_metrics.items()
            self.logged |= {(batch_idx, key, round(float(value), 6)) for key, value in logged}

    ByClass.logged = frozenset()
    _, limited, free = assert_exact(ByClass, Limit(4), loader(6))
    assert limited.logged <= free.logged
    assert limited.accuracy.compute() == free.accuracy.compute()


class Encodes(Net):
    """Torch's fast path leaves zeros at padded positions, and this takes their mean too."""

    def __init__(self, limit=None):
        super().__init__(limit)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, batch_first=True), 1)
        self.float()

    def predict_step(self, batch, batch_idx):
        hidden = self.limit(self.first(batch[0].float()))
        return self.encoder(hidden, src_key_padding_mask=batch[1] < 0).mean(1)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_padded_transformer_encoder_runs_whole_and_is_unverified_in_the_last_resort():
    expected = quiet_trainer(meter := LimitedSteps()).predict(Encodes(), loader())
    limit, guard = LimitedSteps(0.5 * meter.peak_bytes, 2), OOMRecovery()
    torch.testing.assert_close(quiet_trainer(limit, guard).predict(Encodes(), loader()), expected)
    assert kinds(guard)["oom_recovered"]
    quiet_trainer(guard := OOMRecovery()).predict(Encodes(Limit(without_grad=4)), loader())
    assert kinds(guard)["unverified_split"] == 1
