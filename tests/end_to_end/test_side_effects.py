"""What a step logs, stores and returns counts each row once, and each hook fires once."""

import math
from collections import Counter, defaultdict, deque

import lightning.pytorch as pl
import pandas as pd
import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_memguard import OOMRecovery
from tests.support.memory_limit import LimitedSteps
from tests.support.steps import (
    Limit,
    Net,
    as_loader,
    assert_exact,
    assert_exact_under_cap,
    fit,
    kinds,
    loader,
    messages,
    token_mean,
)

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


def logged(model, folder, *callbacks, rows=33):
    logger = CSVLogger(folder, str(len(callbacks)), version=0)
    fit(model, loader(3, rows), *callbacks, logger=logger, log_every_n_steps=1, max_epochs=2)
    return pd.read_csv(f"{logger.log_dir}/metrics.csv")


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("offload", [True, False])
def test_logs_metrics_lists_and_outputs_under_a_cap(start, offload, tmp_path):
    """Without offloading, the shortage passes after the first failure."""
    free, model, meter = Chatty(None), Chatty(None), LimitedSteps()
    expected = logged(free, tmp_path, meter)
    limit = LimitedSteps(0.6 * meter.peak_bytes, start, failures=math.inf if offload else 1)
    found = logged(model, tmp_path, limit, guard := OOMRecovery(offload=offload))

    assert {"oom_recovered"} <= set(kinds(guard)) <= {"oom_recovered", "offload_enabled"}
    pd.testing.assert_frame_equal(found, expected, check_exact=True)
    for name in ("outputs", "by_name", "recent", "returned", "rows", "total"):
        torch.testing.assert_close(getattr(model, name), getattr(free, name), rtol=0, atol=0)
    for name in ("scores", "seen_targets"):
        torch.testing.assert_close(getattr(model, name).compute(), getattr(free, name).compute())


class Measures(Net):
    """Logs and returns, and calls metrics that do not add up over rows, but keeps no list."""

    def __init__(self, limit):
        super().__init__(limit)
        self.positive = torchmetrics.Accuracy("binary")
        self.least, self.mean = torchmetrics.MinMetric(), torchmetrics.MeanMetric()
        self.scores = torchmetrics.MetricCollection(
            [torchmetrics.Precision("multiclass", num_classes=4, average="macro")], prefix="p/"
        )
        self.returned = []

    def training_step(self, batch, batch_idx):
        x, y = batch
        z = self(x)
        loss = token_mean(z, y)
        # Only one row lies outside 0 to 1, so only its micro-batch would be taken for logits.
        scores = (0.5 * z[:, 0, 0].sigmoid() + (x[:, 0, 0] > 1.5)).detach()
        self.log("positive", self.positive(scores, y[:, 0] > 0), on_epoch=True)
        self.log_dict(self.scores(z[:, 0], y[:, 0]))
        self.least(loss), self.mean.update(loss)
        self.log_dict({"least": self.least, "mean": self.mean}, on_step=False, on_epoch=True)
        self.log("rows", float(len(x)), reduce_fx="sum", on_epoch=True)
        self.log("loss", loss, on_epoch=True, batch_size=len(x))
        correct = (z.argmax(-1) == y).sum()
        return {"loss": loss, "z": z.detach(), "correct": correct, "n": len(x), "id": batch_idx + 9}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.returned.append(outputs)


@pytest.mark.parametrize("limit", [None, *LIMITS])
def test_a_split_step_logs_returns_and_measures_as_the_whole_one(limit, tmp_path):
    free, model, meter = Measures(None), Measures(limit and Limit(**limit)), LimitedSteps()
    rows = 6 if limit else 33
    expected = logged(free, tmp_path, meter, rows=rows)
    cap = LimitedSteps(math.inf if limit else 0.7 * meter.peak_bytes, 2)
    found = logged(model, tmp_path, cap, guard := OOMRecovery(), rows=rows)
    assert "micro-batches" in messages(guard, "oom_recovered")[0]
    assert set(kinds(guard)) <= {"oom_recovered", "unverified_split"}
    pd.testing.assert_frame_equal(found, expected)
    torch.testing.assert_close(model.returned, free.returned)


class Rows(Net):
    def __init__(self, limit):
        super().__init__(limit)
        self.labels = []

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.labels.extend(batch[1][:, 0].tolist())
        return loss


def test_the_last_resort_fills_a_list_row_by_row_and_says_so():
    guard, model, free = assert_exact(Rows, Limit(3))
    assert model.labels == free.labels
    assert "self.labels" in messages(guard, "notice")[0]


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


def test_a_logged_value_that_is_no_mean_is_exact_or_left_out():
    _, model, free = assert_exact_under_cap(Perplexity)
    assert model.trainer.callback_metrics == free.trainer.callback_metrics
    guard, model, _ = assert_exact(Perplexity, Limit(3), guard=OOMRecovery(strict=True))
    (notice,) = messages(guard, "notice")
    assert ("'perplexity'" in notice, model.trainer.callback_metrics) == (True, {})


def test_a_value_that_is_left_out_is_not_replaced_by_the_last_steps(tmp_path):
    (x, y), logger = next(iter(loader())), CSVLogger(tmp_path)
    data = as_loader([(x[:3], y[:3]), (x, y), (x[3:6], y[3:6])])
    fit(Perplexity(Limit(3)), data, OOMRecovery(), logger=logger, log_every_n_steps=1)
    assert pd.read_csv(f"{logger.log_dir}/metrics.csv").dropna().step.tolist() == [0, 2]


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
