"""A run that has enough memory is not touched, and other errors pass."""

import copy
import gc
import pickle
import random
import sys
import threading
import weakref
from collections import Counter
from functools import partial

import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.loops.optimization.automatic import Closure
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

from lightning_memguard import MemGuard, OOMRecovery
from tests.support.steps import (
    Limit,
    Net,
    as_loader,
    assert_exact,
    assert_exact_under_cap,
    distance,
    fit,
    kinds,
    loader,
    oom,
    padded_data,
    token_mean,
)
from tests.support.trainers import quiet_trainer


def random_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.parametrize("guard", [OOMRecovery, MemGuard])
def test_a_healthy_run_is_bit_identical(guard):
    ends = []
    for callbacks in ([], [guard()]):
        random.seed(0), np.random.seed(0)
        model = Net(middle=lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Dropout()))
        data = DataLoader(padded_data(44), batch_size=11, shuffle=True)
        fit(model, data, *callbacks, max_epochs=2, accumulate_grad_batches=2)
        ends.append((model, random_states()))
    assert distance(ends[0][0], ends[1][0]) == 0
    assert ends[0][1] == ends[1][1]
    assert callbacks[0].events == []


class Pair(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_what_cannot_be_copied_does_not_harm_a_healthy_run():
    class Odd(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return Pair(*batch)

    def make(kind, limit=None):
        return kind(limit, middle=lambda: torch.jit.script(nn.BatchNorm1d(5)))

    for kind in (Net, Odd):
        guard, model, free = OOMRecovery(), make(kind), make(kind)
        fit(model, None, guard)
        fit(free)
        assert distance(model, free) == 0
        assert guard.events == []
    assert_exact_under_cap(partial(make, Odd))


def test_a_split_batch_is_freed_without_a_garbage_collection():
    outputs = []

    class Returns(Net):
        def training_step(self, batch, batch_idx):
            z = self(batch[0])
            extra = z.detach().clone()
            outputs.append(weakref.ref(extra.untyped_storage()))
            return {"loss": token_mean(z, batch[1]), "z": extra}

        def on_train_epoch_end(self):
            alive.extend(output for output in outputs if output() is not None)

    alive = []
    gc.disable()
    try:
        fit(Returns(Limit(3)), loader(1), OOMRecovery())
    finally:
        gc.enable()
    assert (len(outputs) > 3, alive) == (True, [])


class Evaluated(Net):
    def validation_step(self, batch, batch_idx):
        self.log("loss", token_mean(self(batch[0]), batch[1]))


def instance_methods(trainer, model):
    loop = trainer.fit_loop.epoch_loop
    owners = [loop.automatic_optimization, loop._results, trainer.strategy, *model.modules()]
    found = [name for owner in owners for name in vars(owner) if hasattr(type(owner), name)]
    return found, [p._backward_hooks for p in model.parameters()], threading.active_count()


@pytest.mark.parametrize("rows", [3, 0])
def test_nothing_is_left_behind_and_the_callback_fits_again(rows):
    free, bare = Evaluated(), quiet_trainer()
    bare.fit(free, loader(), loader())
    guard, model = OOMRecovery(), Evaluated(Limit(rows))
    trainer = quiet_trainer(guard)
    if rows:
        trainer.fit(model, loader(), loader())
    else:
        with pytest.raises(torch.OutOfMemoryError):
            trainer.fit(model, loader(), loader())
    assert instance_methods(trainer, model) == instance_methods(bare, free)

    for again in (guard, pickle.loads(pickle.dumps(guard))):
        assert_exact(Net, Limit(2), guard=again)


class Copies(Evaluated):
    def on_validation_end(self):
        copy.deepcopy(self)
        # As a spawned loader worker gets it, through a datamodule's collate function.
        self.limit.strategy = pickle.loads(pickle.dumps(self.trainer.strategy))


def test_the_model_and_the_strategy_can_be_copied_in_mid_run():
    model = Copies(Limit(3))
    quiet_trainer(OOMRecovery()).fit(model, loader(), loader())
    assert distance(model.limit.strategy.lightning_module, model) == 0


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (ValueError, "CUDA out of memory"),
        (RuntimeError, "CUDA error: an illegal memory access was encountered"),
        (KeyError, "labels"),
    ],
)
def test_any_other_error_passes_untouched_after_one_attempt(kind, text):
    error = kind(text)
    attempts, args, guard = [], error.args, OOMRecovery()

    def loss(z, y):
        attempts.append(len(z))
        raise error

    with pytest.raises(type(error)) as raised:
        fit(Net(loss=loss), None, guard)
    assert raised.value is error
    assert (error.args, attempts, guard.events) == (args, [11], [])


def wrapped_by_compile():
    first_useful_frame = [None] if torch.__version__ >= "2.7" else []
    return torch._dynamo.exc.BackendCompilerFailed(print, oom(), *first_useful_frame)


@pytest.mark.parametrize(
    "make_error",
    [
        MemoryError,
        wrapped_by_compile,
        lambda: RuntimeError("HIP out of memory. Tried to allocate 2.00 GiB."),
        lambda: RuntimeError("XPU out of memory. Tried to allocate 2.00 GiB"),
        lambda: RuntimeError("MPS backend out of memory (MPS allocated: 7.00 GB)."),
    ],
)
def test_every_device_s_error_is_retried(make_error):
    class Device(Limit):
        def fail(self, *_):
            raise make_error()

    assert_exact(Net, Device(3))


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class Iterating(Net):
    def training_step(self, dataloader_iter):
        batch, batch_idx, _ = next(dataloader_iter)
        return super().training_step([tensor.to(self.device) for tensor in batch], batch_idx)


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
@pytest.mark.parametrize("make", [Manual, Iterating])
def test_steps_that_are_watched_train_as_before(make):
    free, model, guard = make(), make(), OOMRecovery()
    fit(free, max_epochs=2)
    fit(model, None, guard, max_epochs=2)
    assert (distance(model, free), guard.events) == (0, [])


def test_a_step_that_returns_none_is_skipped_as_in_a_free_run():
    class Skips(Net):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx % 2 == 0 else loss

    Closure.warning_cache.clear()
    with pytest.warns(UserWarning, match="`training_step` returned `None`"):
        fit(Skips(), None, OOMRecovery())
    assert_exact(Skips, Limit(3))


def test_gradients_that_a_hook_switches_off_are_on_again_after_the_closure():
    seen = []

    class SwitchesOff(Net):
        def on_after_backward(self):
            torch.set_grad_enabled(False)

        def on_train_batch_end(self, *_):
            seen.append(torch.is_grad_enabled())

    fit(SwitchesOff(), None, OOMRecovery(), accumulate_grad_batches=2)
    assert seen == [True] * 4


def test_the_other_namespace():
    class Other(pytorch_lightning.LightningModule):
        def __init__(self, limit):
            super().__init__()
            self.net = Net(limit)

        def training_step(self, batch, batch_idx):
            loss = self.net.training_step(batch, batch_idx)
            self.log("loss", loss)
            return {"loss": loss}

        configure_optimizers = Net.configure_optimizers

    assert_exact(Other, Limit(3, "backward"), namespace=pytorch_lightning)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_grad_scaler(phase):
    class Scaled(MixedPrecision):
        def __init__(self):
            super().__init__("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=1))

    plugins, models = [Scaled(), Scaled()], [Net(), Net(Limit(3, phase))]
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}
    fit(models[0], plugins=plugins[0], **options)
    fit(models[1], None, OOMRecovery(), plugins=plugins[1], **options)
    assert distance(*models) < 1e-10
    assert plugins[1].scaler.get_scale() == plugins[0].scaler.get_scale() == 2**18


def test_torch_compile_keeps_running_the_batches_that_fit():
    runs, limit = [], Limit(4)

    def backend(graph, inputs):
        def run(*args):
            runs.append(len(limit.passes))
            return graph(*args)

        return run

    model, free = Net(torch.compiler.disable(limit.__call__)), Net()
    data = as_loader([*loader(2), *loader(2, 3)])
    fit(free, data)
    fit(torch.compile(model, backend=backend), data, OOMRecovery())
    torch.compiler.reset()
    assert distance(model, free) < 1e-10
    assert limit.failures
    assert runs[-1] == len(limit.passes)


def test_weight_averaging_updates_its_statistics_without_a_backward_pass():
    models = [Net(middle=partial(nn.BatchNorm1d, 5)) for _ in range(2)]
    for model, guards in zip(models, ([], [OOMRecovery()]), strict=True):
        fit(model, None, StochasticWeightAveraging(0.01, 1), *guards, max_epochs=2)
    assert distance(*models) == 0


def test_recovery_stands_aside_for_the_batch_size_finder():
    class Tunable(Net):
        batch_size = 2

        def train_dataloader(self):
            return DataLoader(padded_data(64), batch_size=self.batch_size)

    guard, model = OOMRecovery(), Tunable(Limit(10))
    trainer = quiet_trainer(guard)
    assert 2 < Tuner(trainer).scale_batch_size(model) <= 10
    assert guard.events == []

    model.limit.rows = 2
    trainer.fit(model)
    assert kinds(guard)["oom_recovered"]


def test_an_error_of_the_step_s_own_passes_under_pressure_too():
    class Breaks(Net):
        def training_step(self, batch, batch_idx):
            if batch_idx == 2:
                raise KeyError("labels")
            return super().training_step(batch, batch_idx)

    with pytest.raises(KeyError, match="labels") as raised:
        fit(Breaks(Limit(6)), None, OOMRecovery(max_skipped_batches=1))
    assert raised.traceback[-1].name == "training_step"


@pytest.mark.parametrize(
    ("option", "valid"),
    [
        ({"amp": "yes"}, "True, False"),
        ({"recompute": 1}, "True, False"),
        ({"offload": "never"}, "True, False, 'always'"),
        ({"offload_dir": 3}, "folder"),
        ({"strict": "yes"}, "True, False"),
        ({"max_skipped_batches": -1}, "at least 0"),
        ({"min_micro_batch": 0}, "at least 1"),
        ({"split_batch": 2}, "function"),
        ({"loss_weight": "tokens"}, "'mean', 'sum'"),
    ],
)
def test_a_wrong_option_names_the_valid_values(option, valid):
    with pytest.raises(ValueError, match=valid):
        OOMRecovery(**option)


def python_calls_a_step(*callbacks, first=105, count=40):
    calls = Counter()

    class Counted(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == first:
                sys.setprofile(lambda frame, event, _: calls.update([event]))
            elif batch_idx == first + count:
                sys.setprofile(None)

    fit(Counted(), loader(first + count + 1, 2), *callbacks)
    return calls["call"] / count


def test_recovery_adds_few_python_calls_to_a_healthy_step():
    guard = MemGuard(monitor=False, leaks=False, host=False, stall=False, summary=False)
    assert 0 < python_calls_a_step(guard) - python_calls_a_step() < 70
