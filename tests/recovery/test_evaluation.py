"""Validation, test and prediction recover with their own plans."""

import pytest
import torch
import torchmetrics

from lightning_memguard import OOMRecovery
from tests.support.steps import Limit, Net, kinds, loader, messages, token_mean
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
        self.kept.append(z)

    test_step = validation_step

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
    assert set(kinds(guard)) == {"oom_recovered"}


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


def test_a_metric_that_is_no_mean_is_reported():
    class Spread(Net):
        def validation_step(self, batch, batch_idx):
            self.log("spread", self(batch[0]).std())

    guard = OOMRecovery()
    quiet_trainer(guard).validate(Spread(Limit(without_grad=4)), loader(), verbose=False)
    (message,) = messages(guard, "inexact_split")
    assert "'spread'" in message


def test_predictions_of_different_lengths_come_back_as_rows_and_say_so():
    class Generates(Net):
        def predict_step(self, batch, batch_idx):
            self(batch[0])
            return batch[1][:, : (batch[1] >= 0).sum(1).max()]

    guard, data = OOMRecovery(), loader(1)
    (rows,) = quiet_trainer(guard).predict(Generates(Limit(without_grad=1)), data)
    assert [row.tolist() for row in rows] == [y[y >= 0].tolist() for _, y in data.dataset]
    assert "list of rows" in messages(guard, "inexact_split")[0]
