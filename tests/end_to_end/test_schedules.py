"""Whatever fails, where and how often, each step's gradient is the free run's."""

import logging
from collections import Counter
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_memguard import OOMRecovery
from tests.support.memory_limit import MemoryLimit
from tests.support.steps import Net, fit, kinds, loader, oom

BATCHES, EPOCHS = 6, 2
MIDDLES = {
    "plain": nn.Tanh,
    "batch norm": partial(nn.BatchNorm1d, 5),
    "blocks": lambda: nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(2))),
}


class Shortages(pl.Callback, logging.Filter):
    """Fails so many times in each scheduled batch: by hand, or in an operator past a limit."""

    def __init__(self, schedule):
        self.schedule, self.left, self.limit = schedule, Counter(), None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        place, count = self.schedule.get(trainer.current_epoch * BATCHES + batch_idx, (None, 0))
        self.left = Counter({place: count})
        if isinstance(place, int):
            self.limit = MemoryLimit(place, most_failures=count).__enter__()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if self.limit is not None:
            self.limit.most_failures = 0

    def on_train_batch_end(self, *_):
        limit, self.limit = self.limit, None
        if limit is not None:
            limit.__exit__(None, None, None)

    def __call__(self, hidden):
        self.fail("forward")
        if hidden.requires_grad and self.left["backward"] > 0:
            hidden.register_hook(lambda _: self.fail("backward"))
        return hidden

    def fail(self, place):
        self.left[place] -= 1
        if self.left[place] >= 0:
            raise oom()


class Gradients(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen.append(torch.cat([each.grad.flatten().cpu() for each in module.parameters()]))


def gradients(middle, accumulate, schedule, folder=None):
    """With a folder, the run is guarded, and resumes from a checkpoint after its first epoch."""
    found, path, events = Gradients(), None, Counter()
    for epochs in [1, EPOCHS] if folder else [EPOCHS]:
        shortages, guard = Shortages(schedule), OOMRecovery()
        callbacks = [shortages, found, *[guard] * bool(schedule)]
        options = {"accumulate_grad_batches": accumulate, "max_epochs": epochs, "ckpt_path": path}
        trainer = fit(
            Net(shortages, middle=MIDDLES[middle]), loader(BATCHES), *callbacks, **options
        )
        if folder:
            trainer.save_checkpoint(path := folder / "saved.ckpt")
        events += kinds(guard)
    return torch.stack(found.seen), events


places = st.sampled_from(["forward", "backward", 0, 4000, 9000, 12_000])
schedules = st.dictionaries(
    st.integers(0, BATCHES * EPOCHS - 1),
    st.tuples(places, st.integers(1, 2)),
    min_size=1,
    max_size=5,
)


@pytest.mark.slow
@settings(
    max_examples=30,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.explicit, Phase.generate],
)
@given(st.sampled_from(sorted(MIDDLES)), st.integers(1, 4), schedules, st.booleans())
@example("batch norm", 2, {0: ("forward", 1), 6: ("forward", 1)}, False)
def test_every_step_has_the_free_run_s_gradient(
    tmp_path_factory, middle, window, schedule, resumes
):
    expected, _ = gradients(middle, window, {})
    folder = tmp_path_factory.mktemp("run") if resumes else None
    found, events = gradients(middle, window, schedule, folder)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)
    assert set(events) <= {"oom_recovered", "offload_enabled", "recompute_enabled"}
