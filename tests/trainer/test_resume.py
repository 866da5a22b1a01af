"""A rescue checkpoint resumes as if the run had never stopped."""

import os
import random
from functools import partial
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, RandomSampler

from lightning_memguard import HostGuard, MemGuard, OOMRecovery
from lightning_memguard.recovery import fallbacks
from lightning_memguard.trainer.checkpoint import save_checkpoint, save_checkpoint_on_all_ranks
from tests.support.ranks import run_ranks
from tests.support.torch_features import needs_fsdp2
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers")
ROWS, BATCH_SIZE, EPOCHS = 28, 4, 3


@pytest.fixture(autouse=True, scope="module")
def _quick():
    with mock.patch.object(fallbacks, "WAIT_S", 0):
        yield


class Stochastic(pl.LightningModule):
    """Draws from every kind of generator, and fails for good in `place` at the batch `at`."""

    def __init__(self, place=None, at=None, normalized=True):
        super().__init__()
        middle = nn.BatchNorm1d(6) if normalized else nn.Tanh()
        self.net = nn.Sequential(nn.Linear(1, 6), middle, nn.Dropout(0.3), nn.Linear(6, 1)).double()
        self.own = torch.Generator().manual_seed(5)
        self.place, self.at, self.stepped, self.validated = place, at, [], []

    def fail_in(self, place):
        done = self.trainer.fit_loop.epoch_loop.batch_progress.total.completed
        if (place, done) == (self.place, self.at):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 512.00 MiB.")

    def loss(self, batch):
        rows = torch.cat(batch) if isinstance(batch, list) else batch
        rows = rows.double()[:, None] / ROWS
        return (self.net(rows) - rows.sin()).square().mean()

    def training_step(self, batch, batch_idx):
        self.fail_in("forward")
        scale = 1 + random.random() + np.random.rand() + torch.rand(1, generator=self.own).item()
        return scale * self.loss(batch)

    def validation_step(self, batch, batch_idx):
        noise = torch.rand(())
        self.fail_in("validation")
        self.log("loss", self.loss(batch) + noise)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        if self.trainer.training:
            self.fail_in("transfer")
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def on_train_epoch_start(self):
        torch.rand(1)
        self.fail_in("epoch start")

    def on_before_optimizer_step(self, optimizer):
        self.fail_in("clipping")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.stepped.append((batch_idx, repr(batch)))

    def on_validation_end(self):
        self.validated.append(self.trainer.callback_metrics["loss"].item())

    def on_train_epoch_end(self):
        self.fail_in("epoch end")

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        each_step = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.97)
        each_epoch = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.8)
        return [optimizer], [{"scheduler": each_step, "interval": "step"}, each_epoch]


class Augmented(Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return index + torch.rand(())


class Shuffling(IterableDataset):
    """Draws each row's place as it goes, from a generator of its own or from torch's."""

    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        rows = list(range(ROWS))
        while rows:
            yield rows.pop(torch.randint(len(rows), (), generator=self.generator))


class Stream:
    """Has no length, saves its position, and counts what it reads."""

    def __init__(self, batches=ROWS // BATCH_SIZE):
        self.batches, self.position, self.start, self.reads = batches, 0, 0, 0

    def __iter__(self):
        start, self.start = self.start, 0
        for index in range(start, self.batches):
            self.position, self.reads = index + 1, self.reads + 1
            yield torch.arange(BATCH_SIZE) + index * BATCH_SIZE

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


class SizedStream(Stream):
    def __len__(self):
        return self.batches


def shuffled(data=range(ROWS), **options):
    return DataLoader(data, BATCH_SIZE, shuffle=True, **options)


def seeded():
    return torch.Generator().manual_seed(7)


LOADERS = {
    "shuffled": shuffled,
    "augmented": lambda: shuffled(Augmented()),
    "own generator": lambda: DataLoader(
        range(ROWS), BATCH_SIZE, sampler=RandomSampler(range(ROWS), generator=seeded())
    ),
    "distributed": lambda: DataLoader(
        range(ROWS), BATCH_SIZE, sampler=DistributedSampler(range(ROWS), 1, 0)
    ),
    "workers": lambda: shuffled(Augmented(), num_workers=1),
    "persistent workers": lambda: shuffled(num_workers=1, persistent_workers=True),
    "cycled": lambda: [shuffled(), shuffled(range(12))],
    "iterable": lambda: DataLoader(Shuffling(seeded()), BATCH_SIZE),
    "stream": Stream,
    "sized stream": SizedStream,
}


def fit(model_options, make_loader, *callbacks, seed=0, ckpt_path=None, **options):
    """Returns the model, also if it has run out of memory."""
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    model_options = dict(model_options)
    model = model_options.pop("kind", Stochastic)(**model_options)
    trainer = quiet_trainer(*callbacks, **{"max_epochs": EPOCHS, **options})
    try:
        trainer.fit(model, make_loader(), DataLoader(range(8), 4), ckpt_path=ckpt_path)
    except torch.OutOfMemoryError:
        assert model.place
    return model


def quick_guard():
    return OOMRecovery(amp=False, recompute=False, offload=False, min_micro_batch=64)


def stop_and_resume(make_loader, *failures, normalized=True, kind=Stochastic, **options):
    """The free run, the stopped and resumed runs, and the last resume's notices."""
    common = {"normalized": normalized, "kind": kind}
    free = fit(common, make_loader, **options)
    runs, path = [], None
    for seed, (place, at) in enumerate([*failures, (None, None)]):
        guard, model = quick_guard(), {"place": place, "at": at, **common}
        runs.append(fit(model, make_loader, guard, seed=seed, ckpt_path=path, **options))
        if place:
            (saved,) = Path().glob("memguard-oom*.ckpt")
            path = saved.replace("rescue.ckpt")
            torch.load(path, weights_only=True)
    return free, runs, [event.message for event in guard.events if event.kind == "notice"]


def assert_same_run(free, runs):
    assert [batch for run in runs for batch in run.stepped] == free.stepped
    assert [loss for run in runs for loss in run.validated] == free.validated
    assert_same_end(free, runs[-1])


def assert_same_end(free, resumed):
    torch.testing.assert_close(resumed.state_dict(), free.state_dict(), rtol=0, atol=0)
    loops = [run.trainer.fit_loop.epoch_loop for run in (free, resumed)]
    assert len({(loop.global_step, loop._batches_that_stepped) for loop in loops}) == 1


@pytest.mark.parametrize("at", [3, 12])
@pytest.mark.parametrize("kind", LOADERS)
def test_each_kind_of_loader_goes_on_with_the_failed_batch(kind, at):
    free, runs, notices = stop_and_resume(LOADERS[kind], ("transfer", at))
    assert_same_run(free, runs)
    assert notices == []


@pytest.mark.parametrize("kind", ["own generator", "sized stream"])
@pytest.mark.parametrize(
    ("place", "at", "options"),
    [
        ("forward", 0, {}),
        ("forward", 7, {}),
        ("forward", 13, {}),
        ("forward", 9, {"accumulate_grad_batches": 3}),
        ("transfer", 13, {"accumulate_grad_batches": 4}),
        ("forward", 10, {"max_steps": 17}),
        ("forward", 10, {"reload_dataloaders_every_n_epochs": 1}),
        ("validation", 14, {}),
        ("validation", 9, {"val_check_interval": 2, "accumulate_grad_batches": 3}),
        ("transfer", 9, {"val_check_interval": 2}),
        ("epoch start", 0, {}),
        ("epoch start", 7, {}),
        ("epoch start", 7, {"reload_dataloaders_every_n_epochs": 1}),
        ("epoch end", 14, {"max_steps": 17}),
    ],
)
def test_a_failure_anywhere_in_the_loop_resumes_exactly(kind, place, at, options):
    free, runs, notices = stop_and_resume(LOADERS[kind], (place, at), **options)
    assert_same_run(free, runs)
    assert notices == []


@pytest.mark.parametrize("kind", ["augmented", "cycled", "stream"])
def test_a_resumed_run_can_be_rescued_again(kind):
    failures = ("transfer", 11), ("transfer", 11), ("transfer", 12), ("validation", 14)
    free, runs, _ = stop_and_resume(LOADERS[kind], *failures, accumulate_grad_batches=3)
    assert_same_run(free, runs)


@pytest.mark.parametrize("kind", ["augmented", "stream"])
@pytest.mark.parametrize("normalized", [False, True])
def test_a_window_whose_gradient_has_part_of_the_failed_batch_runs_again(kind, normalized):
    free, runs, notices = stop_and_resume(
        LOADERS[kind], ("clipping", 12), normalized=normalized, accumulate_grad_batches=3
    )
    assert runs[1].stepped == free.stepped[10:]
    assert all(map(torch.equal, runs[1].parameters(), free.parameters()))
    assert len(notices) == normalized


class Scheduled(Stochastic):
    """Some of its settings are made in one epoch only, and one builds on the last epoch's."""

    def on_train_epoch_start(self):
        self.net[2].p *= 0.5
        self.hparams.scale, self.decay = 1 + self.current_epoch, np.exp(-self.current_epoch)
        if self.current_epoch == 0:
            self.net[3].requires_grad_(False)
        if self.current_epoch == 1:
            self.net[0].requires_grad_(False)
            self.net[1].eval()
            self.trainer.accumulate_grad_batches = 2
        super().on_train_epoch_start()

    def on_validation_end(self):
        self.net[3].requires_grad_(True)
        super().on_validation_end()

    def training_step(self, batch, batch_idx):
        return self.hparams.scale * self.decay * super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    "failure", [("validation", 14), ("forward", 9), ("epoch start", 14), ("forward", 17)]
)
def test_what_the_hooks_at_an_epochs_start_have_set_is_set_again(failure):
    free, runs, notices = stop_and_resume(shuffled, ("forward", 8), failure, kind=Scheduled)
    assert_same_run(free, runs)
    assert notices == []


class ValidatesOtherWeights(Stochastic):
    def on_validation_epoch_start(self):
        self.kept = self.net[0].weight.data.clone()
        self.net[0].weight.data.mul_(0.5)

    def on_validation_end(self):
        self.net[0].weight.data.copy_(self.kept)
        if self.trainer.callback_metrics and self.place != "validation":
            super().on_validation_end()


class KeepsOtherWeights(ValidatesOtherWeights):
    def on_validation_end(self):
        pass


@pytest.mark.parametrize("kind", [ValidatesOtherWeights, KeepsOtherWeights])
def test_weights_that_a_validation_has_swapped_are_put_back_or_named(kind):
    free, runs, notices = stop_and_resume(shuffled, ("validation", 14), kind=kind)
    assert len(notices) == (kind is KeepsOtherWeights)
    if not notices:
        assert_same_end(free, runs[-1])


def test_a_long_stream_is_not_read_again_from_its_start():
    streams = []

    def make_stream():
        streams.append(Stream(batches=40))
        return streams[-1]

    assert_same_run(*stop_and_resume(make_stream, ("transfer", 37), max_epochs=1)[:2])
    assert streams[-1].reads < 12


class Unseeded(torch.utils.data.Sampler):
    def __len__(self):
        return ROWS

    def __iter__(self):
        return iter(random.SystemRandom().sample(range(ROWS), ROWS))


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda: DataLoader(range(ROWS), 7, sampler=Unseeded()),
        lambda: DataLoader(Shuffling(None), BATCH_SIZE),
    ],
)
def test_an_order_that_cannot_be_restored_is_announced(make_loader):
    _, runs, (notice,) = stop_and_resume(make_loader, ("transfer", 10))
    assert "the loader's order cannot be restored" in notice
    assert runs[1].trainer.current_epoch == EPOCHS


class SavesAt(pl.Callback):
    def __init__(self, at):
        self.at = at

    def on_train_batch_end(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx == self.at and trainer.is_global_zero:
            save_checkpoint(trainer, "rescue")


class Manual(Stochastic):
    """Accumulates two batches by hand."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


class TakesTwo(Stochastic):
    def training_step(self, dataloader_iter):
        return super().training_step([next(dataloader_iter)[0] for _ in range(2)], 0)

    def on_train_batch_end(self, *_):
        pass


class OnPlateau(Stochastic):
    """Its schedule follows the mean of the epoch's training loss, and falls at each epoch."""

    def training_step(self, batch, batch_idx):
        self.log("mean", 1.0 + self.current_epoch, on_step=False, on_epoch=True, batch_size=1)
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "mean"}}


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
@pytest.mark.parametrize(("kind", "at"), [(Manual, 9), (TakesTwo, 5), (OnPlateau, 6)])
def test_other_kinds_of_step_resume_exactly(kind, at):
    make_loader = partial(shuffled, range(32 if kind is TakesTwo else ROWS))
    free = fit({"kind": kind}, make_loader, OOMRecovery(), SavesAt(at))
    (path,) = Path().glob("rescue*")
    assert_same_end(free, fit({"kind": kind}, make_loader, OOMRecovery(), seed=1, ckpt_path=path))


def test_a_plateau_scheduler_gets_the_step_that_a_failed_epoch_end_owes_it():
    free, runs, notices = stop_and_resume(shuffled, ("epoch end", 14), kind=OnPlateau)
    assert_same_run(free, runs)
    assert notices == []


def test_a_callbacks_own_generator_goes_on_where_it_was():
    class Noise(pl.Callback):
        def __init__(self):
            self.generator = np.random.default_rng(0)

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            batch += int(self.generator.integers(9))

    free = fit({}, shuffled, Noise(), Noise())
    fit({"place": "forward", "at": 9}, shuffled, Noise(), Noise(), quick_guard())
    (path,) = Path().glob("*.ckpt")
    resumed = fit({}, shuffled, Noise(), Noise(), quick_guard(), seed=1, ckpt_path=path)
    assert_same_end(free, resumed)


def resume_on_each_rank(seeds):
    model, guard = {"normalized": False}, OOMRecovery()
    options = {"strategy": "ddp", "devices": 2, "accumulate_grad_batches": 2}
    options["seed"] = seeds[int(os.environ["RANK"])]
    free = fit(model, shuffled, OOMRecovery(), SavesAt(6), **options)
    resumed = fit(model, shuffled, guard, ckpt_path="rescue-step=3-rank=0.ckpt", **options)
    assert resumed.stepped == free.stepped[6:]
    notices = [event.rank for event in guard.events if event.kind == "notice"]
    return all(map(torch.equal, free.parameters(), resumed.parameters())), notices


@pytest.mark.parametrize(("seeds", "expected"), [((0, 0), (True, [])), ((0, 1), (False, [1]))])
def test_ranks_resume_exactly_if_they_share_a_seed_and_else_say_so(seeds, expected):
    assert run_ranks(resume_on_each_rank, seeds) == [expected] * 2


class Sharded(Stochastic):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        if self.trainer.fit_loop.total_batch_idx == 5:
            save_checkpoint_on_all_ranks(self.trainer, "rescue")


def resume_sharded():
    def run(**options):
        model, strategy = {"kind": Sharded, "normalized": False}, ModelParallelStrategy(2, 1)
        return fit(model, shuffled, OOMRecovery(), strategy=strategy, devices=2, **options)

    free, resumed = run(), run(ckpt_path="rescue-step=6.ckpt")
    assert resumed.stepped == free.stepped[6:]
    for model in (free, resumed):
        model.net.reshard()
    pairs = zip(free.parameters(), resumed.parameters(), strict=True)
    return all(torch.equal(one.to_local(), other.to_local()) for one, other in pairs)


@needs_fsdp2
def test_sharded_ranks_save_together_and_resume_exactly():
    assert run_ranks(resume_sharded) == [True, True]


def test_a_run_that_fails_before_it_has_resumed_saves_nothing():
    class FailsEarly(Stochastic):
        def on_train_start(self):
            self.place, self.at = "start", 9
            self.fail_in("start")

    fit({"place": "transfer", "at": 9}, shuffled, quick_guard())
    (path,) = Path().iterdir()
    fit({"kind": FailsEarly}, shuffled, quick_guard(), ckpt_path=path)
    assert list(Path().iterdir()) == [path]


class Pressure(HostGuard):
    """Sees nothing before a batch of the run, and a limit that is far too low from then on."""

    def __init__(self, at):
        super().__init__(limit="64MiB", stop=True)
        self.at = at

    def on_train_batch_end(self, trainer, *args):
        if trainer.fit_loop.total_batch_idx >= self.at:
            super().on_train_batch_end(trainer, *args)

    on_validation_batch_end = None


@pytest.mark.parametrize("at", [9, 13])
@pytest.mark.parametrize("kind", ["augmented", "stream"])
def test_last_finds_the_checkpoint_of_host_pressure(kind, at):
    def run(guard, **options):
        keeper = ModelCheckpoint("kept", save_last=True)
        return fit({}, LOADERS[kind], guard, keeper, enable_checkpointing=True, **options)

    free, stopped = fit({}, LOADERS[kind]), run(MemGuard(host=Pressure(at), verbose=False))
    assert len(stopped.stepped) == at + 1
    with pytest.warns(UserWarning, match="exists and is not empty"):
        resumed = run(MemGuard(verbose=False), seed=1, ckpt_path="last")
    assert stopped.stepped + resumed.stepped == free.stepped
    assert_same_end(free, resumed)


@pytest.mark.filterwarnings("ignore:.*no last checkpoint")
def test_last_finds_a_rescue_without_save_last_but_not_another_experiments():
    stopped = fit({"place": "transfer", "at": 9}, shuffled, quick_guard())
    resumed = fit({}, shuffled, quick_guard(), seed=1, ckpt_path="last")
    assert_same_run(free := fit({}, shuffled), [stopped, resumed])

    keeper = ModelCheckpoint("other", save_last=True)
    other = fit({}, shuffled, quick_guard(), keeper, enable_checkpointing=True, ckpt_path="last")
    assert_same_run(free, [other])
    assert_same_run(free, [fit({}, shuffled, quick_guard())])


@pytest.mark.filterwarnings("ignore:You're resuming", "ignore:Be aware that when using")
def test_plain_lightning_resumes_at_the_failed_window():
    fit({"place": "transfer", "at": 11}, shuffled, quick_guard(), accumulate_grad_batches=3)
    path = "memguard-oom-step=4.ckpt"
    resumed = fit({}, shuffled, ckpt_path=path, accumulate_grad_batches=3)
    assert (resumed.stepped[0][0], resumed.trainer.global_step) == (3, 9)


def test_a_later_version_is_refused():
    fit({"place": "transfer", "at": 1}, shuffled, quick_guard())
    checkpoint = torch.load("memguard-oom-step=1.ckpt")
    checkpoint["lightning_memguard"]["version"] += 1
    torch.save(checkpoint, "later.ckpt")
    with pytest.raises(ValueError, match="upgrade"):
        fit({}, shuffled, quick_guard(), ckpt_path="later.ckpt")
