"""The private parts of Lightning's loops that resuming and watching rely on."""

import inspect
from contextlib import ExitStack
from importlib import import_module

import lightning.pytorch as pl
import pytest
import pytorch_lightning
from torch.utils.data import DataLoader

from lightning_memguard._compat.checkpoints import FitLoop
from lightning_memguard._compat.outside_step import update_method, watched_methods
from lightning_memguard._compat.patch import Patch
from tests.support.trainers import quiet_trainer


def boring_model(namespace):
    return import_module(f"{namespace.__name__}.demos.boring_classes").BoringModel()


@pytest.mark.parametrize("namespace", [pl, pytorch_lightning])
def test_the_loops_pass_their_points_in_this_order(namespace):
    options = {"limit_train_batches": 1, "limit_val_batches": 1, "max_epochs": 2}
    trainer, calls = quiet_trainer(namespace=namespace, **options), []

    def noting(name):
        return lambda call, *args, **kwargs: (calls.append(name), call(*args, **kwargs))[1]

    with ExitStack() as undo:
        for name, point in {**FitLoop(trainer).points, "update": update_method(trainer)}.items():
            undo.callback(Patch(*point, noting(name)).remove)
        trainer.fit(boring_model(namespace))
    epoch = ["epoch", "batches", "batch", "read_batch", "update", "validation", "read_batch"]
    assert calls == ["load", "new_loaders", *[*epoch, "epoch_end"] * 2, "teardown"]
    assert all(callable(getattr(owner, name)) for owner, name, *_ in watched_methods(trainer))


def test_a_stream_is_fetched_one_batch_ahead():
    class Counts(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            seen.append((*FitLoop(trainer).counts(), trainer.fit_loop._data_fetcher.fetched))

    seen, model = [], boring_model(pl)
    stream = iter(DataLoader(model.train_dataloader().dataset.data[:3]))
    quiet_trainer(Counts(), limit_val_batches=0).fit(model, (batch for batch in stream))
    assert seen == [(1, 1, 2), (2, 2, 3), (3, 3, 3)]


def test_only_hooks_with_code_are_found_and_a_patch_keeps_their_signature():
    class Draws(pl.Callback):
        def on_test_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx=0):
            pass

        def on_something_of_its_own(self):
            pass

    trainer = quiet_trainer(Draws(), enable_checkpointing=True, enable_progress_bar=True)
    trainer.strategy.connect(boring_model(pl))
    ((owner, name, _, description),) = [one for one in watched_methods(trainer) if one[1] == one[2]]
    assert description == "Draws.on_test_batch_start"
    patch = Patch(owner, name, lambda *_: None)
    assert "dataloader_idx" in inspect.signature(patch).parameters
