"""What a step logs, stores and returns counts each row once, and each hook fires once."""

from collections import Counter, defaultdict, deque

import lightning.pytorch as pl
import pandas as pd
import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_memguard import OOMRecovery
from tests.support.steps import Limit, Net, assert_exact, fit, kinds, messages, token_mean

LIMITS = [
    pytest.param({"rows": 3}, id="forward"),
    pytest.param({"rows": 3, "phase": "backward"}, id="backward"),
    pytest.param({"rows": 1, "without_grad": 1}, id="no check"),
]


class Chatty(Net):
    def __init__(self, limit):
        super().__init__(limit)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)
        self.scores = torchmetrics.MetricCollection(
            {
                "precision": torchmetrics.Precision("multiclass", num_classes=4, average="macro"),
                "recall": torchmetrics.Recall("multiclass", num_classes=4, average="macro"),
            }
        )
        self.seen_targets = torchmetrics.CatMetric()
        self.outputs, self.by_name, self.recent = [], defaultdict(list), deque(maxlen=2)
        self.returned, self.rows, self.total = [], 0, torch.zeros((), dtype=torch.float64)

    def training_step(self, batch, batch_idx):
        x, y = batch
        self.rows += len(x)
        self.seen_targets.update(y[:, 0].float())
        self.log("rows", float(len(x)), reduce_fx="sum", on_epoch=True)
        self.log("largest", x.max(), reduce_fx="max", on_epoch=True)
        z = self(x)
        loss, first = token_mean(z, y), (z[:, 0], y[:, 0])
        self.accuracy(*first)
        self.scores.update(*first)
        self.log("accuracy", self.accuracy, on_epoch=True)
        self.log("loss", loss, on_epoch=True)
        self.log("per_token", loss.item(), on_epoch=True, batch_size=int((y >= 0).sum()))
        self.log_dict({"hits": (z[:, 0].argmax(-1) == y[:, 0]).double().mean(), "lr": 0.1})
        self.outputs.append({"loss": loss, "z": z.detach()})
        self.by_name["first"].append(z[:, 0].detach())
        self.recent.append(loss.item())
        self.total += loss.detach().cpu()
        correct = (z.argmax(-1) == y).sum()
        return {"loss": loss, "z": z.detach(), "correct": correct, "n": len(x), "id": batch_idx + 9}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.returned.append(outputs)


@pytest.mark.parametrize("limit", LIMITS)
def test_logs_metrics_lists_and_outputs(limit, tmp_path):
    free, model, guard = Chatty(Limit()), Chatty(Limit(**limit)), OOMRecovery()
    options = {"log_every_n_steps": 1, "max_epochs": 2}
    fit(free, None, logger=CSVLogger(tmp_path, "free"), **options)
    fit(model, None, guard, logger=CSVLogger(tmp_path, "split"), **options)

    assert "inexact_split" not in kinds(guard)
    pd.testing.assert_frame_equal(
        *(pd.read_csv(tmp_path / name / "version_0/metrics.csv") for name in ("split", "free"))
    )
    for name in ("outputs", "by_name", "recent", "returned", "rows", "total"):
        torch.testing.assert_close(getattr(model, name), getattr(free, name))
    for name in ("scores", "seen_targets"):
        torch.testing.assert_close(getattr(model, name).compute(), getattr(free, name).compute())


class Rows(Net):
    def __init__(self, limit):
        super().__init__(limit)
        self.labels = []

    def training_step(self, batch, batch_idx):
        self.labels.extend(batch[1][:, 0].tolist())
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("limit", LIMITS[:2])
def test_a_list_that_gains_an_entry_a_row(limit):
    _, model, free = assert_exact(Rows, Limit(**limit))
    assert model.labels == free.labels


HOOKS = [
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end"),
]


class Order(Net):
    def __init__(self, limit):
        super().__init__(limit)
        self.order = []


class Counting(pl.Callback):
    def __init__(self):
        self.counts = Counter()


for _name in HOOKS:
    setattr(Order, _name, lambda self, *_, name=_name: self.order.append(name))
    setattr(Counting, _name, lambda self, *_, name=_name: self.counts.update([name]))


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("limit", LIMITS)
def test_hooks_fire_as_in_a_free_run(limit, accumulate):
    free, model, counters = Order(Limit()), Order(Limit(**limit)), [Counting(), Counting()]
    fit(free, None, counters[0], accumulate_grad_batches=accumulate)
    fit(model, None, counters[1], OOMRecovery(), accumulate_grad_batches=accumulate)
    assert model.order == free.order
    assert counters[1].counts == counters[0].counts


class Perplexity(Net):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("perplexity", (5 * loss).exp())
        return loss


def test_a_logged_value_that_is_no_mean_is_called_an_estimate():
    guard, *_ = assert_exact(Perplexity, Limit(3))
    (notice,) = messages(guard, "notice")
    assert "'perplexity'" in notice


class RowCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        self.rows += len(x)
        return x


@pytest.mark.parametrize("limit", LIMITS[:2])
def test_a_buffer_in_a_submodule_counts_each_row_once(limit):
    _, model, _ = assert_exact(lambda limit: Net(limit, middle=RowCounter), Limit(**limit))
    assert model.middle.rows == 44
