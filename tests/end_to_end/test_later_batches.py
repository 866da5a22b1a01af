"""What held for the batch that was compared need not hold for the next: the weights are exact."""

import csv
import dataclasses
import sqlite3
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_memguard import OOMRecovery
from tests.support.memory_limit import LimitedSteps
from tests.support.steps import (
    Limit,
    Net,
    as_loader,
    assert_exact_under_cap,
    assert_refused,
    kinds,
    loader,
    padded_data,
)
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.slow
ROWS, BATCHES = 34, 6


def with_late_outliers(usual, unusual):
    """A value for each row, which is unusual only in a few rows of the last batches."""
    x, values = padded_data(ROWS * BATCHES).tensors[0], torch.full((BATCHES, ROWS), usual)
    values[4:, [1, 2, 5, 6, 20, 30]] = unusual
    return as_loader(list(zip(x.split(ROWS), values.double(), strict=True)))


def errors(z):
    return z.square().mean((1, 2))


def with_enough_positives(z, marks):
    positives = errors(z)[marks > 0]
    return errors(z).mean() + (positives.var() if len(positives) > 4 else 0)


def weighted(function):
    return lambda z, weights: function(errors(z), 0 * weights, weight=weights)


scripted_mean = torch.jit.CompilationUnit("def f(e, m):\n    return (e * m).sum() / m.sum()\n").f
LATE_OUTLIERS = {
    "a mean over chosen rows": (lambda z, kept: z[kept > 0].square().mean(0).sum(), 1.0, 0.0),
    "a branch on a size": (with_enough_positives, 0.0, 1.0),
    "weighted mse_loss": (weighted(F.mse_loss), 1.0, 5.0),
    "weighted l1_loss": (weighted(F.l1_loss), 1.0, 5.0),
    "a mask by position": (
        lambda z, rates: (errors(z) * (1 + rates * (torch.arange(len(z)).to(z.device) < 3))).mean(),
        0.0,
        1.0,
    ),
    "a scripted mean": (lambda z, kept: scripted_mean(errors(z), kept) + z.mean(), 1.0, 0.0),
}


@pytest.mark.parametrize("case", LATE_OUTLIERS)
def test_a_loss_that_adds_up_only_on_the_first_batches(case):
    loss, usual, unusual = LATE_OUTLIERS[case]
    assert_exact_under_cap(partial(Net, loss=loss), with_late_outliers(usual, unusual))


def test_rows_that_python_trims_to_the_longest():
    class Trims(Net):
        def training_step(self, batch, batch_idx):
            x, lengths = batch
            return self(x)[:, : max(lengths)].mean(1).square().mean()

    x = padded_data(ROWS * BATCHES).tensors[0].split(ROWS)
    lengths = [[5] * ROWS] * 4 + [[5] + [3] * (ROWS - 1)] * 2
    assert_exact_under_cap(Trims, as_loader(list(zip(x, lengths, strict=True))))


class ThawsSpectralNorm(Net):
    def __init__(self, limit):
        super().__init__(limit)
        nn.utils.parametrizations.spectral_norm(self.first)

    def on_train_batch_start(self, batch, batch_idx):
        self.first.train(batch_idx > 3)


class StartsObserving(Net):
    def __init__(self, limit):
        super().__init__(limit)
        self.quantize = torch.ao.quantization.FakeQuantize()

    def on_train_batch_start(self, batch, batch_idx):
        self.quantize.enable_observer(batch_idx > 3)

    def forward(self, x):
        self.quantize(x.float())
        return super().forward(x)


class ReadsLastGradient(Net):
    def training_step(self, batch, batch_idx):
        loss, gradient = super().training_step(batch, batch_idx), self.last.bias.grad
        return loss if gradient is None else loss * (1 + gradient.norm())


class AddsToGradient(Net):
    def backward(self, loss, *args, **kwargs):
        loss.backward(*args, **kwargs)
        self.last.weight.grad += 0.01 * self.last.weight.detach().sign()


class ReadsInputGradient(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0].requires_grad_()), batch[1])

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.last.bias.data += batch[0].grad.abs().sum()


class ReadsOutputGradient(Net):
    def training_step(self, batch, batch_idx):
        (z := self(batch[0])).retain_grad()
        return {"loss": self.loss(z, batch[1]), "z": z}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.last.bias.data += outputs["z"].grad.abs().sum()


@pytest.mark.parametrize(
    "model",
    [
        *(ThawsSpectralNorm, StartsObserving, ReadsLastGradient, AddsToGradient),
        *(ReadsInputGradient, ReadsOutputGradient),
    ],
)
def test_state_and_gradients_that_micro_batches_would_change(model):
    assert_exact_under_cap(model, loader(BATCHES, ROWS))


class Blocks(Net):
    """Its loss cannot be split, so that it is recomputed."""

    def __init__(self, limit):
        def block():
            return nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 6))

        super().__init__(limit, lambda z, y: z.norm(), lambda: nn.Sequential(block(), block()))


class Perturbs(Blocks):
    def forward(self, x):
        weights = {name: 1.5 * each for name, each in self.middle.named_parameters()}
        return self.last(torch.func.functional_call(self.middle, weights, self.first(x)))


class Steers(Blocks):
    def forward(self, x):
        with self.middle[0][0].register_forward_hook(lambda layer, inputs, output: output + 0.7):
            return super().forward(x)


@pytest.mark.parametrize("model", [Perturbs, Steers])
def test_blocks_that_would_differ_when_recomputed(model):
    assert_exact_under_cap(model, loader(4, ROWS), share=0.85)


def test_a_bare_except_around_a_branch_that_a_recomputed_step_may_not_take():
    class Forgiving(Blocks):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            try:
                return 2 * loss if batch_idx == 5 else loss
            except:  # noqa: E722
                return loss

    guard, *_ = assert_exact_under_cap(Forgiving, loader(BATCHES, ROWS), share=0.85)
    assert kinds(guard)["recompute_enabled"]


def test_a_bare_except_around_a_write_does_not_let_the_last_resort_drop_it():
    class Saves(Net):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            with suppress(BaseException):
                torch.save(loss, "loss.pt")
            return loss

    assert_refused(Saves, Limit(3))


def test_a_heavy_branch_that_draws_and_updates_a_teacher():
    class Distils(Net):
        def __init__(self, limit):
            super().__init__(limit)
            self.register_buffer("teacher", torch.zeros(4, dtype=torch.float64))
            self.generator = np.random.default_rng(0)

        def training_step(self, batch, batch_idx):
            if batch_idx != 4:
                return self(batch[0][:2]).square().mean()
            self.teacher.lerp_(self.last.bias.detach(), self.generator.random())
            return super().training_step(batch, batch_idx) + self.teacher @ self.last.bias

    assert_exact_under_cap(Distils, loader(BATCHES, ROWS), start=0)


def test_a_long_table_of_lists_gets_each_row_once():
    class Notes(Net):
        def __init__(self, limit):
            super().__init__(limit)
            self.history = {step: [] for step in range(3000)}

        def training_step(self, batch, batch_idx):
            self.history[batch_idx].append(len(batch[0]))
            return super().training_step(batch, batch_idx)

    _, limited, free = assert_exact_under_cap(Notes, loader(4, ROWS), start=0)
    assert limited.history == free.history


def test_a_sampler_that_follows_the_loss():
    class Mines(Net):
        def on_train_start(self):
            self.trainer.train_dataloader.sampler.weights.fill_(1)

        def training_step(self, batch, batch_idx):
            self.trainer.train_dataloader.sampler.weights[::2] *= 2
            return super().training_step(batch, batch_idx)

    data, sampler = padded_data(4 * ROWS), WeightedRandomSampler(torch.ones(4 * ROWS), 4 * ROWS)
    assert_exact_under_cap(Mines, DataLoader(data, ROWS, sampler=sampler), start=0, max_epochs=2)


def predict_twice(model):
    """With enough memory, and then without."""
    meter, guard, data = LimitedSteps(), OOMRecovery(), loader(4, ROWS)
    free = quiet_trainer(meter).predict(model, data)
    limited = quiet_trainer(LimitedSteps(0.7 * meter.peak_bytes), guard).predict(model, data)
    assert guard.events
    return free, limited


def test_writers_that_keep_their_state_in_c_get_each_row_once(tmp_path):
    class Exports(Net):
        def predict_step(self, batch, batch_idx):
            self.database.executemany("insert into batches values (?)", [(batch_idx,)])
            self.writer.writerow([batch_idx])
            return self(batch[0])

    model = Exports()
    with (tmp_path / "batches.csv").open("w") as file:
        model.writer, model.database = csv.writer(file), sqlite3.connect(":memory:")
        model.database.execute("create table batches (number)")
        predict_twice(model)
    assert (tmp_path / "batches.csv").read_text().split() == list("01230123")
    assert model.database.execute("select count(*) from batches").fetchone() == (8,)


def test_flags_and_counts_keep_their_types():
    class Flags(Net):
        def predict_step(self, batch, batch_idx):
            scores = self(batch[0])
            return (scores == scores.new_tensor(9)).any(), (scores > 0).sum(dtype=torch.int32)

    free, limited = predict_twice(Flags())
    torch.testing.assert_close(limited, free, rtol=0, atol=0)


@dataclasses.dataclass
class Prediction:
    scores: torch.Tensor

    def __post_init__(self):
        self.labels = self.scores.argmax(-1)


def labelled(scores):
    scores.labels = scores.argmax(-1)
    return scores


@pytest.mark.parametrize("wrap", [Prediction, labelled])
def test_an_attribute_of_an_output_has_all_rows(wrap):
    class Wraps(Net):
        def predict_step(self, batch, batch_idx):
            return wrap(self(batch[0]))

    free, limited = ([each.labels for each in run] for run in predict_twice(Wraps()))
    torch.testing.assert_close(limited, free)


def test_squeezed_predictions_keep_their_shape_when_micro_batches_shrink_to_one_row():
    class Squeezes(Net):
        def predict_step(self, batch, batch_idx):
            return self(batch[0])[:, :1].squeeze()

    class Shrinks(LimitedSteps):
        def on_predict_batch_end(self, *args):
            super().on_predict_batch_end(*args)
            self.limit_bytes = meter.peak_bytes * (0.7 if self.batches < 4 else 0.2)

    model, data, meter = Squeezes(), loader(6, 8), LimitedSteps()
    free = quiet_trainer(meter).predict(model, data)
    torch.testing.assert_close(quiet_trainer(Shrinks(), OOMRecovery()).predict(model, data), free)


def test_two_views_whose_first_predictions_tie_keep_their_order():
    class TwoViews(Net):
        def predict_step(self, batch, batch_idx):
            return self(torch.cat([batch[0], -batch[0]]) * batch[2][0, 0]).argmax(-1)

    model, meter = TwoViews(), LimitedSteps()
    data = as_loader(
        [(x, y, torch.tensor([[9.0 * (i > 2)]])) for i, (x, y) in enumerate(loader(5))]
    )
    free = quiet_trainer(meter).predict(model, data)
    limited = quiet_trainer(LimitedSteps(0.7 * meter.peak_bytes), OOMRecovery()).predict(
        model, data
    )
    torch.testing.assert_close(limited, free)


def test_pairs_from_a_view_whose_first_margins_are_zero():
    class Prefers(Net):
        def __init__(self, limit):
            super().__init__(limit)
            nn.init.zeros_(self.last.weight)

        def training_step(self, batch, batch_idx):
            chosen, rejected = self(batch[0]).mean((1, 2)).view(2, -1)
            return -F.logsigmoid(chosen - rejected).mean()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step > 2))
            return [optimizer], [{"scheduler": warm_up, "interval": "step"}]

    assert_exact_under_cap(Prefers, loader(BATCHES, 32))


def test_a_step_that_pads_texts_to_the_longest():
    class Tokenizes(Net):
        def training_step(self, batch, batch_idx):
            longest = max(map(len, batch["text"]))
            codes = [[[ord(c) / 99] * 3 for c in text.ljust(longest)] for text in batch["text"]]
            return self(torch.tensor(codes).to(self.first.weight)).square().mean()

    alike, unlike = ["short", "much longer"] * 8, ["short"] * 8 + ["much longer"] * 8
    assert_exact_under_cap(Tokenizes, as_loader([{"text": alike}] * 4 + [{"text": unlike}] * 2))


def test_stored_weights_that_are_sliced_by_the_batchs_size():
    class Weighs(Net):
        def __init__(self, limit):
            super().__init__(limit)
            self.register_buffer("weights", torch.ones(ROWS, dtype=torch.float64))

        def on_train_batch_start(self, batch, batch_idx):
            self.weights[-1] = 1 + 9 * (batch_idx > 3)

        def training_step(self, batch, batch_idx):
            return (errors(self(batch[0])) * self.weights[: len(batch[0])]).mean()

    assert_exact_under_cap(Weighs, loader(BATCHES, ROWS))


def test_a_scale_that_python_takes_from_the_first_row():
    class Scales(Net):
        def training_step(self, batch, batch_idx):
            return errors(self(batch["x"])).mean() * {"web": 1.0, "book": 3.0}[batch["source"][0]]

    sources = [["web"] * ROWS] * 5 + [["web"] * 9 + ["book"] * (ROWS - 9)]
    pairs = zip(loader(BATCHES, ROWS), sources, strict=True)
    assert_exact_under_cap(Scales, as_loader([{"x": x, "source": each} for (x, _), each in pairs]))


def test_a_metrics_result_keeps_the_steps_conversions():
    class Measures(Net):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()

        def predict_step(self, batch, batch_idx):
            return self.mean(self(batch[0])).unsqueeze(0)

    free, limited = predict_twice(Measures())
    torch.testing.assert_close(limited, free)
