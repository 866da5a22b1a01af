"""The update, hooks and checkpoints go on under a real cap, with the free run's results."""

import copy
import gc
import os
import sys
import weakref
from contextlib import ExitStack, nullcontext, suppress

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, is_in_torch_dispatch_mode
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from lightning_memguard import MemGuard, OOMRecovery
from lightning_memguard.probes.data_cap import can_cap_host, host_cap, prepare_host
from lightning_memguard.units import GIB, MIB
from tests.support import mock_cuda
from tests.support.isolation import run_isolated, run_on_mock_cuda
from tests.support.ranks import run_ranks
from tests.support.steps import quick_collections
from tests.support.torch_features import needs_fsdp2
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*have no `validation_step`")
needs_cap = pytest.mark.skipif(not can_cap_host(), reason="only Linux can cap the host's memory")
WIDTH = 1024


class Wide(pl.LightningModule):
    """32 MiB of weights, and next to no activations."""

    def __init__(self, width=WIDTH, foreach=None, sharded=False):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(*(nn.Linear(width, width) for _ in range(8)))
        self.width, self.foreach, self.sharded, self.found = width, foreach, sharded, []

    def configure_model(self):
        if self.sharded:
            from torch.distributed.fsdp import fully_shard

            for layer in (*self.net, self.net):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        return (self.net(batch.expand(-1, self.width)) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3, foreach=self.foreach)


class Spread(torchmetrics.CatMetric):
    def compute(self):
        return pairwise(super().compute())


def pairwise(seed):
    """Needs 128 MiB."""
    values = torch.linspace(0, 1, 4096, device=seed.device) + seed.mean()
    return (values[:, None] * values).softmax(1)[:, -1].sum()


class Measured(Wide):
    def __init__(self, width):
        super().__init__(width)
        self.spread = Spread()

    def validation_step(self, batch, batch_idx):
        self.spread.update(self.net(batch.expand(-1, self.width))[0])
        self.log("spread", self.spread)

    def on_validation_end(self):
        self.found.append(self.trainer.callback_metrics["spread"])


class Augmenting(Wide):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch * pairwise(batch) if self.global_step == 2 else batch


class Unfreezing(Wide):
    def on_train_batch_start(self, batch, batch_idx):
        self.net[:-1].requires_grad_(batch_idx > 1)


class Samples(pl.Callback):
    """Does a little at each batch, and much at one."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        loss = outputs["loss"] + torch.rand((), device=batch.device)
        module.found.append(pairwise(loss) if batch_idx == 3 else loss)


class CapsAt(pl.Callback):
    def __init__(self, step, make_cap):
        self.step, self.make_cap, self.undo = step, make_cap, ExitStack()

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            self.undo.enter_context(self.make_cap())

    def teardown(self, *_, **__):
        self.undo.close()


def batches(count=4):
    return DataLoader(torch.linspace(0, 1, 2 * count)[:, None], 2)


def train(model, *callbacks, cap=nullcontext, ckpt_path=None, **options):
    """The weights and what the hooks have found."""
    trainer = quiet_trainer(*callbacks, **options)
    gc.collect()
    with cap():
        trainer.fit(model, batches(), batches(1), ckpt_path=ckpt_path)
    weights = [each.to_local() if model.sharded else each for each in model.parameters()]
    return np.concatenate([each.detach().cpu().flatten()[::97] for each in weights + model.found])


def cap_of(mib):
    if mock_cuda.is_loaded():
        return lambda: mock_cuda.headroom(mib * MIB)
    return lambda: host_cap(mib * MIB)


def said(guard):
    return [(event.kind, event.message) for event in guard.events]


CASES = {
    # The model, the other callbacks, the headroom in MiB, and the Trainer's options.
    "update": (Wide, list, 56, {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}),
    "foreach": (lambda: Wide(foreach=True), list, 110, {}),
    "unfrozen": (Unfreezing, list, 90, {}),
    "Samples.on_train_batch_end": (lambda: Wide(8), lambda: [Samples()], 40, {}),
    "end of validation": (lambda: Measured(8), list, 40, {"num_sanity_val_steps": 1}),
    "on_after_batch_transfer": (lambda: Augmenting(8), list, 40, {}),
}


def free_and_capped(case):
    prepare_host()
    make, callbacks, mib, options = CASES[case]
    free = train(make(), *callbacks(), **options)
    with quick_collections():
        with pytest.raises(RuntimeError, match="allocate"):
            train(make(), *callbacks(), cap=cap_of(mib), **options)
        guard = MemGuard(verbose=False)
        return free, train(make(), guard, *callbacks(), cap=cap_of(mib), **options), said(guard)


@needs_cap
@pytest.mark.parametrize("run", [run_isolated, run_on_mock_cuda])
@pytest.mark.parametrize("case", CASES)
def test_what_runs_once_gives_the_free_runs_result(case, run):
    free, capped, events = run(free_and_capped, case)
    np.testing.assert_allclose(capped, free, rtol=0, atol=1e-6)  # A step may get split too.
    place = "the optimizer's update" if case in ("update", "foreach", "unfrozen") else case
    assert [kind for kind, text in events if place in text] == ["offload_enabled", "oom_recovered"]


def capped_in_mid_run():
    prepare_host()
    free, guard = train(Wide(foreach=True)), OOMRecovery()
    with quick_collections():
        return free, train(Wide(foreach=True), guard, CapsAt(2, cap_of(12))), said(guard)


@needs_cap
def test_a_cap_can_appear_in_mid_run():
    free, capped, events = run_isolated(capped_in_mid_run)
    np.testing.assert_array_equal(capped, free)
    assert ("oom_recovered", "step 2") in [(kind, text[:6]) for kind, text in events]


def saved_and_resumed(mib):
    prepare_host()
    free, guards = train(Wide(), max_epochs=2), [OOMRecovery(), OOMRecovery()]
    keeper = ModelCheckpoint("kept", filename="first")
    with quick_collections():
        train(Wide(), guards[0], keeper, cap=cap_of(mib), enable_checkpointing=True)
        options = {"ckpt_path": "kept/first.ckpt", "max_epochs": 2}
        resumed = train(Wide(), guards[1], cap=cap_of(mib), **options)
    return free, resumed, train(Wide(), **options), said(guards[0]), said(guards[1])


@needs_cap
def test_a_checkpoint_that_does_not_fit_is_saved_and_resumed():
    free, resumed, in_plain_lightning, saving, loading = run_isolated(saved_and_resumed, 56)
    np.testing.assert_array_equal(resumed, free)
    np.testing.assert_array_equal(in_plain_lightning, free)
    assert any("Wrote it straight to its file" in text for _, text in saving)
    assert any("in loading the checkpoint" in text for _, text in loading)


def test_a_model_and_a_checkpoint_that_do_not_fit_the_card():
    free, resumed, in_plain_lightning, _, events = run_on_mock_cuda(saved_and_resumed, 24)
    np.testing.assert_array_equal(resumed, free)
    np.testing.assert_array_equal(in_plain_lightning, free)
    for place in ("moving the model", "restoring the checkpoint"):
        assert any(f"out of memory in {place}" in text for _, text in events)


def predicts_a_large_batch():
    class Sums(pl.LightningModule):
        def predict_step(self, batch):
            return batch.sum().item()

    guard, data = OOMRecovery(), DataLoader([torch.ones(4), torch.ones(2**23)], batch_size=None)
    with mock_cuda.headroom(8 * MIB):
        return quiet_trainer(guard).predict(Sums(), data), said(guard)


def test_a_batch_that_does_not_fit_the_card_is_transferred_again():
    sums, events = run_on_mock_cuda(predicts_a_large_batch)
    assert sums == [4, 2**23]
    assert any("in the batch's transfer" in text for _, text in events)


def one_rank_capped(sharded):
    prepare_host()

    def run(*callbacks):
        strategy = ModelParallelStrategy(2, 1) if sharded else "ddp"
        return train(Wide(sharded=sharded, foreach=True), *callbacks, strategy=strategy, devices=2)

    free, guard = run(), OOMRecovery()
    cap = cap_of(44 if sharded else 64) if os.environ["RANK"] == "1" else nullcontext
    with quick_collections():
        return free, run(guard, CapsAt(0, cap)), [event.rank for event in guard.events]


@needs_cap
@pytest.mark.parametrize(
    "sharded", [False, pytest.param(True, marks=needs_fsdp2)], ids=["ddp", "fsdp2"]
)
def test_one_capped_rank_goes_on_alone(sharded):
    for free, capped, ranks in run_ranks(one_rank_capped, sharded):
        np.testing.assert_allclose(capped, free, rtol=0, atol=1e-6)  # A split rounds otherwise.
        assert set(ranks) == {1}


def after_an_earlier_run(is_kept):
    class Buggy(Wide):
        def on_train_end(self):
            raise KeyError("val_loss")

    prepare_host()
    free, guard = train(Wide()), OOMRecovery()
    gc.collect()
    gc.disable()
    with host_cap(200 * MIB):
        try:
            quiet_trainer().fit(Buggy(), batches())
        except KeyError as error:
            sys.last_traceback = error.__traceback__ if is_kept else None
        quiet_trainer(guard).fit(model := Wide(), batches())
    return (
        free,
        np.concatenate([p.detach().flatten()[::97] for p in model.parameters()]),
        said(guard),
    )


@needs_cap
@pytest.mark.parametrize("is_kept", [False, True])
def test_an_earlier_run_is_collected_or_named(is_kept):
    free, capped, events = run_isolated(after_an_earlier_run, is_kept)
    np.testing.assert_array_equal(capped, free)
    assert ("offload_enabled" in dict(events)) == is_kept
    assert ("sys.last_traceback" in dict(events).get("notice", "")) == is_kept


def fails_without_a_disk():
    prepare_host()
    train(Wide(8), Samples())
    open("file", "w").close()
    with pytest.raises(RuntimeError, match="allocate") as raised, quick_collections():
        train(Wide(8), OOMRecovery(offload_dir="file/below"), Samples(), cap=cap_of(40))
    return str(raised.value)


@needs_cap
def test_a_hook_that_cannot_be_offloaded_ends_the_run_with_a_checkpoint():
    message = run_isolated(fails_without_a_disk)
    assert "file/below" in message
    assert "memguard-oom-step=4.ckpt" in message


def test_an_update_that_was_applied_before_its_hook_failed_is_not_saved_to_run_again():
    class Failing(Wide):
        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 512.00 MiB.")

    with pytest.raises(torch.OutOfMemoryError, match="no checkpoint was saved"):
        train(Failing(8), OOMRecovery())


class Observes(pl.Callback):
    """Notes whether its hooks are watched."""

    def __init__(self, operators):
        self.operators, self.hooks, self.updates = operators, [], []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.hooks.append(is_in_torch_dispatch_mode())
        for _ in range(self.operators):
            outputs["loss"].neg()

    def on_fit_start(self, trainer, module):
        note = lambda *_: self.updates.append(is_in_torch_dispatch_mode())  # noqa: E731
        trainer.optimizers[0].register_step_post_hook(note)


def watched_calls(operators, headroom_bytes):
    seen = Observes(operators)
    with host_cap(headroom_bytes) if headroom_bytes else nullcontext():
        quiet_trainer(OOMRecovery(), seen).fit(Wide(8), batches(8))
    return sum(seen.hooks), sum(seen.updates)


@needs_cap
@pytest.mark.parametrize(
    ("operators", "headroom_bytes", "expected"),
    [(1, None, (0, 0)), (1, 64 * GIB, (8, 1)), (20_000, 64 * GIB, (1, 1))],
)
def test_a_healthy_run_is_watched_only_where_it_can_fail_and_that_is_cheap(
    operators, headroom_bytes, expected
):
    assert watched_calls(operators, headroom_bytes) == expected


class CountsFlops(pl.Callback):
    def __init__(self):
        self.counts = []

    def on_train_batch_start(self, *_):
        self.mode = FlopCounterMode(display=False).__enter__()

    def on_train_batch_end(self, *_):
        self.mode.__exit__(None, None, None)
        self.counts.append(self.mode.get_total_flops())


def test_a_watched_hook_can_leave_a_dispatch_mode_on():
    plain, watched = CountsFlops(), CountsFlops()
    train(Wide(8), plain)
    train(Wide(8), OOMRecovery(offload="always"), watched)
    assert watched.counts == plain.counts
    assert not _get_current_dispatch_mode_stack()
    assert not is_in_torch_dispatch_mode()


def test_a_line_search_calls_its_closure_unwatched():
    class Searching(Wide):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3)

    guard = OOMRecovery(offload="always")
    np.testing.assert_array_equal(train(Searching(8), guard), train(Searching(8)))


def test_a_copy_of_the_model_runs_its_own_hooks_and_nothing_stays_patched():
    class Copies(Augmenting):
        def on_train_epoch_end(self):
            self.copies = [copy.deepcopy(self.trainer.callbacks[1]), copy.deepcopy(self)]

        def on_test_end(self):
            return self

    model, samples = Copies(8), Observes(0)
    train(model, OOMRecovery(), samples)
    assert model.copies[1].on_test_end() is model.copies[1]
    assert not [name for each in (model, samples) for name in vars(each) if name.startswith("on_")]


@pytest.mark.parametrize("ending", ["healthy", "recovered", "fatal"])
def test_a_guard_that_is_kept_keeps_no_model(ending):
    class Failing(Wide):
        def training_step(self, batch, batch_idx):
            if ending == "fatal" or (ending == "recovered" and len(batch) > 1):
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 512.00 MiB.")
            return super().training_step(batch, batch_idx)

    guard, model = MemGuard(verbose=False), Failing(8)
    weight, trainer = weakref.ref(model.net[0].weight), quiet_trainer(guard)
    with suppress(torch.OutOfMemoryError):
        trainer.fit(model, batches())
    del model, trainer
    gc.collect()
    assert weight() is None
    assert bool(guard.events) == (ending != "healthy")
