"""What a step sets for a moment, or keeps in an unusual place, ends as with enough memory."""

import dataclasses
import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_memguard import OOMRecovery
from tests.end_to_end.test_later_batches import BATCHES, ROWS, Blocks
from tests.support.memory_limit import LimitedSteps
from tests.support.steps import (
    Limit,
    Net,
    assert_exact,
    assert_exact_under_cap,
    distance,
    fit,
    kinds,
    loader,
    messages,
    token_mean,
)

pytestmark = pytest.mark.slow


class Distils(Net):
    """Its teacher takes most of the memory."""

    def teach(self, x):
        return (x[..., None] * torch.linspace(0, 1, 64, device=x.device)).sin().mean(-1)

    def training_step(self, batch, batch_idx):
        hidden = self.first(batch[0])
        with torch.no_grad():
            target = self.teach(hidden)
        return (self.last(hidden) - target[..., :4]).square().mean()


class SwitchesGradients(Distils):
    def training_step(self, batch, batch_idx):
        hidden = self.first(batch[0])
        torch.set_grad_enabled(False)
        target = self.teach(hidden)
        torch.set_grad_enabled(True)
        return (self.last(hidden) - target[..., :4]).square().mean()


@pytest.mark.parametrize("model", [Distils, SwitchesGradients])
def test_a_micro_batch_that_fails_while_gradients_are_off(model):
    guard, *_ = assert_exact_under_cap(model, loader(BATCHES, ROWS), share=0.3)
    assert "micro-batches" in messages(guard, "oom_recovered")[0]
    assert torch.is_grad_enabled()


def test_a_new_branch_that_leaves_a_with_block():
    class LeavesEarly(Net):
        def factor(self, is_late):
            with torch.autocast(self.device.type, torch.bfloat16):
                if is_late:
                    return 2
            return 1

        def training_step(self, batch, batch_idx):
            return self.factor(batch_idx == 5) * super().training_step(batch, batch_idx)

    _, limited, _ = assert_exact_under_cap(LeavesEarly, loader(BATCHES, ROWS))
    assert not any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    assert limited.global_step == BATCHES


def test_a_bare_except_does_not_drop_a_watched_batch():
    class Forgiving(Distils):
        def training_step(self, batch, batch_idx):
            try:
                return super().training_step(batch, batch_idx)
            except:  # noqa: E722
                return None

    data, meter, free, limited = loader(2, ROWS), LimitedSteps(), Forgiving(), Forgiving()
    fit(free, data, meter)
    fit(limited, data, LimitedSteps(0.7 * meter.peak_bytes, start=1), OOMRecovery())
    assert distance(limited, free) < 1e-10


class Scaled(nn.Sequential):
    def forward(self, x):
        return super().forward(x * self.context.scale)


def test_blocks_that_read_a_shared_object_which_the_step_sets_back():
    class Conditions(Blocks):
        def __init__(self, limit):
            super().__init__(limit)
            self.middle = nn.Sequential(*(Scaled(*block) for block in self.middle))
            self.context = SimpleNamespace(scale=1.0)
            for block in self.middle:
                block.context = self.context

        def forward(self, x):
            self.context.scale = 0.5
            z = super().forward(x)
            self.context.scale = 1.0
            return z

    assert_exact_under_cap(Conditions, loader(BATCHES, ROWS), share=0.85)


def test_an_entry_that_the_step_sets_back():
    class Anneals(Distils):
        def __init__(self, limit):
            super().__init__(limit)
            self.settings = {"temperature": 1.0}

        def training_step(self, batch, batch_idx):
            usual, self.settings["temperature"] = self.settings["temperature"], 0.5
            loss = super().training_step(batch, batch_idx)
            self.settings["temperature"] = usual
            return usual * loss

    _, limited, _ = assert_exact_under_cap(Anneals, loader(BATCHES, ROWS), start=4)
    assert limited.settings == {"temperature": 1.0}


class Meter(dict):
    pass


class Strategy:
    pass


@pytest.mark.parametrize(
    "make_counters",
    [
        lambda: [Meter()],
        lambda: [torch.zeros(1)],
        lambda: [SimpleNamespace() for _ in range(3000)],
        lambda: [Strategy()],
    ],
    ids=["on a dict", "on a tensor", "in a long list", "on a namesake of Lightning's"],
)
def test_a_counter_in_an_unusual_place(make_counters):
    class Counts(Net):
        def __init__(self, limit):
            super().__init__(limit)
            self.counters = make_counters()
            self.counters[0].steps = 0

        def training_step(self, batch, batch_idx):
            self.counters[0].steps += 1
            return super().training_step(batch, batch_idx)

    _, limited, _ = assert_exact_under_cap(Counts, loader(BATCHES, ROWS), start=0)
    assert limited.counters[0].steps == BATCHES


def test_rollback_spares_what_only_shares_a_name_with_an_assignment():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Config:
        temperature: float = 2.0

    class Tempers(Net):
        config = Config()

        @staticmethod
        def scale(x):
            return 2 * x

        def training_step(self, batch, batch_idx):
            self.temperature = scale = self.config.temperature
            loss = self.scale(super().training_step(batch, batch_idx))
            return sum(loss * scale for _ in range(1))

    assert_exact_under_cap(Tempers, loader(BATCHES, ROWS), start=4)
    assert isinstance(vars(Tempers)["scale"], staticmethod)


def test_a_graph_that_a_hook_has_begun():
    class HasPrototypes(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.tables = {"prototypes": self.last.weight.tanh()}

        def forward(self, x):
            return self.first(x).tanh().sin() @ self.tables["prototypes"].T

    assert_exact_under_cap(HasPrototypes, loader(BATCHES, ROWS))


def test_a_step_that_seeds_its_masks_runs_whole():
    def loss(z, y):
        with torch.random.fork_rng():
            torch.manual_seed(1)
            return token_mean(nn.functional.dropout(z), y)

    assert_exact_under_cap(partial(Net, loss=loss), loader(BATCHES, ROWS))


def test_a_metric_is_called_under_the_autocast_that_the_step_had():
    class Products(torchmetrics.SumMetric):
        def update(self, rows):
            super().update((rows @ rows.new_full((3,), 1.001)).float().sum())

    class Measures(Net):
        def __init__(self, limit):
            super().__init__(limit)
            self.total = Products()

        def training_step(self, batch, batch_idx):
            with torch.autocast(self.device.type, enabled=False):
                self.total.update(batch[0].float())
            return super().training_step(batch, batch_idx)

    _, limited, free = assert_exact(Measures, Limit(3), precision="bf16-mixed")
    assert limited.total.compute() == free.total.compute()


def test_a_handler_for_the_steps_own_error_runs_once():
    class Jitters(Net):
        def __init__(self, limit):
            super().__init__(limit)
            self.jitters = itertools.count(2)

        def training_step(self, batch, batch_idx):
            try:
                factor = torch.linalg.cholesky(torch.eye(1) * (batch_idx != 5)).item()
            except RuntimeError:
                factor = next(self.jitters)
            return factor * super().training_step(batch, batch_idx)

    assert_exact_under_cap(Jitters, loader(BATCHES, ROWS))


class Table(CSVLogger):
    def note(self, rows):
        self.rows = [*getattr(self, "rows", ()), rows]


def test_a_method_of_the_users_logger_is_called_once_a_batch():
    class Notes(Net):
        def training_step(self, batch, batch_idx):
            self.logger.note(len(batch[0]))
            return super().training_step(batch, batch_idx)

    data, meter, logger = loader(BATCHES, ROWS), LimitedSteps(), Table("logs")
    fit(Net(), data, meter)
    fit(Notes(), data, LimitedSteps(0.7 * meter.peak_bytes), OOMRecovery(), logger=logger)
    assert logger.rows == [ROWS] * BATCHES


def test_a_global_hook_sees_each_batch_once():
    rows = []

    def note(layer, inputs, output):
        rows.extend([len(output)] * isinstance(layer, nn.Tanh))

    with nn.modules.module.register_module_forward_hook(note):
        assert_exact_under_cap(Net, loader(BATCHES, ROWS), start=0)
    assert rows == [ROWS] * 2 * BATCHES


def test_a_large_array_that_the_step_finds_by_getattr():
    class Votes(Net):
        def __init__(self, limit):
            super().__init__(limit)
            self.train_votes = np.zeros(200_000)

        def training_step(self, batch, batch_idx):
            getattr(self, f"{self.trainer.state.stage.value}_votes")[batch_idx] += 1
            return super().training_step(batch, batch_idx)

    _, limited, _ = assert_exact_under_cap(Votes, loader(BATCHES, ROWS), start=0)
    assert limited.train_votes.sum() == BATCHES


def test_what_a_recomputed_block_logs_counts_once():
    class Logs(Blocks):
        def __init__(self, limit):
            super().__init__(limit)
            self.middle[0][1].register_forward_hook(self.count)

        def count(self, *_):
            self.log("calls", 1.0, reduce_fx="sum", on_step=False, on_epoch=True, batch_size=1)

    guard, limited, _ = assert_exact_under_cap(Logs, loader(BATCHES, ROWS), share=0.85)
    assert kinds(guard)["recompute_enabled"]
    assert limited.trainer.callback_metrics["calls"] == BATCHES
