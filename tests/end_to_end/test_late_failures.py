"""The first failure comes late, when steps reuse what earlier ones have found out."""

import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memguard import OOMRecovery
from tests.end_to_end.test_recompute import Deep, run_pair
from tests.support.memory_limit import LimitedSteps
from tests.support.steps import (
    Limit,
    Net,
    as_loader,
    assert_exact,
    distance,
    fit,
    kinds,
    loader,
    messages,
    token_mean,
)

pytestmark = pytest.mark.slow

LAST = 6


class Late(Limit):
    """Holds everything for the first batches."""

    def __init__(self, rows):
        super().__init__()
        self.later = rows

    def __call__(self, hidden):
        if len(self.passes) == LAST:
            self.rows = self.later
        return super().__call__(hidden)


def assert_exact_late(make, data=None):
    guard, limited, free = assert_exact(make, Late(4), data or loader(LAST + 2))
    assert guard.events[0].step == LAST
    return limited, free


class TakesApart(Net):
    def training_step(self, batch, batch_idx):
        y = batch.pop("y" if isinstance(batch, dict) else 1)
        return token_mean(self(batch["x" if isinstance(batch, dict) else 0]), y)


@pytest.mark.parametrize("pack", [list, lambda pair: dict(zip("xy", pair, strict=True))])
def test_a_container_that_the_step_empties_is_whole_again(pack):
    assert_exact_late(TakesApart, as_loader([pack(batch) for batch in loader(LAST + 2)]))


class Dotted(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 cannot copy such a dict")
@pytest.mark.parametrize("first", [0, LAST - 2])
def test_an_item_whose_attributes_raise_does_no_harm(first):
    batches = [
        [x, y, Dotted(name="a") if index >= first else torch.zeros(11)]
        for index, (x, y) in enumerate(loader(LAST + 2))
    ]
    assert_exact_late(Net, DataLoader(batches, batch_size=None, collate_fn=list))


def test_a_step_that_edits_its_batches_has_them_copied():
    class Edits(Net):
        def training_step(self, batch, batch_idx):
            batch[0].mul_(0.5)
            return super().training_step(batch, batch_idx)

    assert_exact_late(Edits)


def test_a_first_edit_in_the_step_that_fails_is_not_retried():
    class EditsOnce(Net):
        def training_step(self, batch, batch_idx):
            if batch_idx == LAST:
                batch[0].mul_(0.5)
            return super().training_step(batch, batch_idx)

    with pytest.raises(torch.OutOfMemoryError, match="edited its batch in place"):
        fit(EditsOnce(Late(4)), loader(LAST + 1), OOMRecovery())


def test_a_batch_of_another_shape_is_measured_for_itself():
    data = as_loader([*loader(LAST), *loader(1, batch_size=22)])
    guard, *_ = assert_exact(Net, Limit(11), data)
    assert "22 x 5 x 3; the usual is 11 x 5 x 3" in messages(guard, "oom_recovered")[0]


class Renames(Net):
    """Has as many attributes as before, but not the same."""

    def __init__(self, limit):
        super().__init__(limit)
        self.early = 0

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == LAST:
            del self.early
            self.rows = []

    def training_step(self, batch, batch_idx):
        if batch_idx >= LAST:
            self.rows.extend(batch[0][:, 0, 0].tolist())
        return super().training_step(batch, batch_idx)


class Retypes(Renames):
    """An attribute that was nothing becomes a list."""

    def __init__(self, limit):
        super().__init__(limit)
        self.rows = None

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == LAST:
            self.rows = []


def after_one_real_failure(make, limit_bytes=4096):
    """An operator fails once, in a step that nothing has marked as likely to."""
    guard, model, free, data = OOMRecovery(), make(None), make(None), loader(LAST + 2)
    fit(free, data)
    fit(model, data, LimitedSteps(limit_bytes, LAST, failures=1), guard)
    assert distance(model, free) < 1e-10
    return guard, model, free


def test_state_that_only_code_which_has_yet_to_run_names_is_undone():
    guard, model, free = after_one_real_failure(Retypes)
    assert (model.rows, "notice" in kinds(guard)) == (free.rows, False)


def test_state_that_nothing_had_saved_is_named():
    guard, *_ = after_one_real_failure(Renames)
    assert "self.rows" in messages(guard, "notice")[0]


class Scales(nn.Module):
    def forward(self, x):
        return x * (0.5 if self.training else 2.0)


def hooked_layer():
    layer = nn.Tanh()
    layer.register_forward_hook(lambda layer, _, x: x * (0.5 if layer.training else 2.0))
    return layer


class FlipsMode(Net):
    def forward(self, x):
        hidden, was_training = self.middle(self.first(x)), self.middle.training
        self.middle.eval()
        hidden = self.middle(self.limit(hidden))
        self.middle.train(was_training)
        return self.last(hidden)


@pytest.mark.parametrize("middle", [Scales, hooked_layer, lambda: nn.Sequential(Scales())])
def test_a_mode_that_the_step_was_flipping_is_put_back(middle):
    assert_exact_late(lambda limit: FlipsMode(limit, middle=middle))


def test_a_mode_that_only_the_step_reads_is_put_back():
    class ReadsMode(FlipsMode):
        def forward(self, x):
            return super().forward(x) * (1.0 if self.middle.training else 3.0)

    assert_exact_late(ReadsMode)


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        self.rows.add_(x.shape[0])
        return x.tanh()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_s_new_buffer_is_undone():
    class Rebinds(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == LAST - 1:
                self.middle.rows = self.middle.rows.clone()

    make = lambda limit: Rebinds(limit, middle=lambda: torch.jit.script(Counts()))  # noqa: E731
    assert after_one_real_failure(make, 6000)[1].middle.rows == 11 * (LAST + 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "middle",
    [
        lambda: torch.jit.trace(nn.Tanh(), torch.ones(1)),
        lambda: torch.jit.script(Scales()),
        lambda: torch.compile(Scales(), backend="eager"),
    ],
)
def test_modules_that_keep_their_state_elsewhere(middle):
    assert_exact_late(lambda limit: FlipsMode(limit, middle=middle))


def leave(norm):
    """The buffers are edited in place, as always."""


def rebind(norm):
    norm.running_mean = norm.running_mean + 1


def swap_data(norm):
    norm.running_var.data = norm.running_var + 1


@pytest.mark.parametrize("meddle", [leave, rebind, swap_data])
def test_running_statistics_count_the_batch_once(meddle):
    class Normed(Deep):
        def __init__(self, budget):
            super().__init__(None, extra=lambda: nn.BatchNorm1d(5))
            self.later = budget

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == LAST:
                self.budget.elements = self.later
                meddle(self.middle[0].layers[1])

    guard, model, free = run_pair(Normed, 10_000, loader(LAST + 2))
    assert {(event.kind, event.step) for event in guard.events} == {
        ("recompute_enabled", LAST),
        ("oom_recovered", LAST),
    }
    assert distance(model, free) < 1e-10
