"""After `preflight`, everything is as it was."""

import copy
import os
import random
import shutil
import threading
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_memguard import MemGuard, preflight
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.cpu_only

GLOBAL_RNG = np.random.default_rng(0)


class Augmented(Dataset):
    def __init__(self):
        self.rng, self.reads = np.random.default_rng(1), 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.reads += 1
        noise = self.rng.random() + GLOBAL_RNG.random() + random.random() + np.random.rand()
        return torch.randn(8) + index + noise + self.reads


class Teacher:
    def __init__(self, layer):
        self.weight, self.updates = layer.weight.detach().clone(), 0

    def follow(self, layer):
        self.updates += 1
        self.weight.lerp_(layer.weight.detach(), 1 / self.updates)


class Stateful:
    """Every kind of state that a step changes, and several things that cannot be deep-copied."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.net = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.3), nn.LazyLinear(8))
        self.teacher, self.queue, self.features = Teacher(self.first), [], []
        self.first.register_forward_hook(lambda *call: self.features.append(call[2].mean()))
        self.mean, self.counts = torchmetrics.MeanMetric(), np.zeros(1)
        self.generator, self.lock = torch.Generator().manual_seed(2), threading.Lock()

    def setup(self, stage):
        self.late = nn.Linear(8, 8)
        self.late.weight.register_hook(lambda grad: 2 * grad)
        self.first.weight.register_hook(lambda grad: 2 * grad)

    def training_step(self, batch, index):
        self.counts += 1
        self.teacher.follow(self.first)
        output = self.late(self.net(self.first(batch.mul_(0.5)))) @ self.teacher.weight
        self.queue = [*self.queue[-2:], output.detach().mean()]
        noise = torch.rand((), generator=self.generator) + self.mean(output.detach())
        self.log("mean", self.mean, on_epoch=True)
        loss = (output * noise + sum(self.queue) + self.features.pop()).square().mean()
        return loss / self.counts[0] / (1 + self.mean.compute().abs())

    def validation_step(self, batch, index):
        self.log("val", self.net(batch).mean())

    def on_train_epoch_end(self):
        self.first.bias.requires_grad_(False)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fitted(namespace, workers, *, check_first):
    pl.seed_everything(0, workers=True, verbose=False)
    GLOBAL_RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
    model = type("Model", (Stateful, namespace.LightningModule), {})()
    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    order = torch.Generator().manual_seed(3)
    train = DataLoader(Augmented(), 4, shuffle=True, generator=order, **options)
    loaders = train, DataLoader(Augmented(), 6)
    trainer = quiet_trainer(MemGuard(summary=False), namespace=namespace, max_epochs=2)
    if check_first:
        preflight(trainer, model, *loaders)
    trainer.fit(model, *loaders)
    return model.state_dict(), trainer.callback_metrics


@pytest.mark.filterwarnings("ignore:Lazy modules", "ignore:.*UninitializedParameter")
@pytest.mark.parametrize(("namespace", "workers"), [(pl, 0), (pytorch_lightning, 1)])
def test_a_following_fit_is_bit_identical(namespace, workers, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with_it, without = (fitted(namespace, workers, check_first=first) for first in (True, False))
    torch.testing.assert_close(with_it, without, rtol=0, atol=0)


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))

    def training_step(self, batch, index):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def loader():
    return DataLoader(torch.randn(16, 8), 8)


@pytest.mark.parametrize("has_disk", [True, False], ids=["copies in a file", "copies in memory"])
def test_the_model_and_the_trainer_are_as_they_were(has_disk, tmp_path, monkeypatch):
    if not has_disk:
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _: SimpleNamespace(total=9, used=9, free=0)
        )
    monkeypatch.setenv("WORLD_SIZE", "1")
    model, data = Plain().eval(), loader()
    weight = model.net[0].weight
    weight.grad = gradient = torch.ones(8, 8)
    trainer = quiet_trainer(precision="bf16-true", logger=True, enable_checkpointing=True)
    state = {name: value.clone() for name, value in model.state_dict().items()}
    before = dict(vars(model)), weight.data_ptr(), dict(os.environ), torch.get_rng_state().tolist()

    preflight(trainer, model, data)

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert before == (vars(model), weight.data_ptr(), os.environ, torch.get_rng_state().tolist())
    assert model.net[0].weight is weight
    assert weight.grad is gradient
    assert gradient.eq(1).all()
    assert not any(layer.training for layer in model.modules())
    assert (trainer.lightning_module, trainer.global_step, trainer.state.fn) == (None, 0, None)
    assert list(tmp_path.iterdir()) == []


def test_closures_large_arrays_and_the_user_s_own_iterator_are_put_back():
    class Counter:
        def __init__(self):
            self.position = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.position += 1

    def count(*_):
        nonlocal calls
        calls += 1
        model.table += 1
        next(model.counter)

    model, calls = Plain(), 0
    model.table, model.counter = np.zeros(2**18), Counter()
    model.net.register_forward_hook(count)
    preflight(quiet_trainer(), model, loader())
    assert (calls, model.table.max(), model.counter.position) == (0, 0, 0)


def test_the_items_of_a_long_container_are_put_back():
    def count(*_):
        model.tallies[-1]["seen"] += 1
        model.tallies[-1]["sum"].add_(1)

    model = Plain()
    model.tallies = [*range(9_999), {"seen": 0, "sum": torch.zeros(())}]
    model.net.register_forward_hook(count)
    preflight(quiet_trainer(), model, loader())
    assert model.tallies[-1] == {"seen": 0, "sum": 0}


def test_an_optimizer_that_the_model_owns_keeps_its_state():
    model = Plain()
    model.optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model.configure_optimizers = lambda: model.optimizer
    quiet_trainer().fit(model, loader())
    state = copy.deepcopy(model.optimizer.state_dict())
    preflight(quiet_trainer(), model, loader())
    torch.testing.assert_close(
        model.optimizer.state_dict()["state"], state["state"], rtol=0, atol=0
    )


def test_an_error_of_the_step_reaches_the_user_and_is_undone():
    class Broken(Plain):
        def training_step(self, batch, index):
            if index:
                raise KeyError("labels")
            return super().training_step(batch, index)

    model = Broken()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(KeyError, match="labels"):
        preflight(quiet_trainer(), model, loader())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_datamodule_is_set_up_once_and_torn_down(capsys):
    class Data(pl.LightningDataModule):
        def setup(self, stage):
            print("setup")
            self.rows = torch.randn(16, 8)

        def train_dataloader(self):
            return DataLoader(self.rows, 8)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch.repeat(100, 1)

        def teardown(self, stage):
            print("teardown")

    data = Data()
    result = preflight(quiet_trainer(), Plain(), data)
    assert capsys.readouterr().out == f"setup\nteardown\n{result}\n"
    assert (800, 8) in set(result.breakdown["shape"])
    assert data.trainer is None
    assert not hasattr(data, "rows")


def test_a_file_that_a_dataset_reads_is_rewound(tmp_path):
    class Lines(IterableDataset):
        def __init__(self, file):
            self.file = file

        def __iter__(self):
            return (torch.full((8,), float(line)) for line in self.file)

    (tmp_path / "data").write_text("1\n2\n3\n4\n")
    with open(tmp_path / "data") as file:
        preflight(quiet_trainer(), Plain(), DataLoader(Lines(file), 2))
        assert file.read() == "1\n2\n3\n4\n"


def test_a_compiled_model_is_still_compiled_afterwards():
    graphs = []
    model = torch.compile(Plain(), backend=lambda graph, _: graphs.append(graph) or graph)
    assert "eager" in str(preflight(quiet_trainer(), model, loader()))
    assert not graphs
    quiet_trainer().fit(model, loader())
    assert graphs


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_tensors_of_a_scripted_layer_are_put_back():
    model = Plain()
    model.net = torch.jit.script(model.net)
    state = {name: value.clone() for name, value in model.state_dict().items()}
    preflight(quiet_trainer(), model, loader())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
