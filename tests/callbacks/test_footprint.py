import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_memguard import MemoryMonitor
from lightning_memguard.probes import footprint
from lightning_memguard.probes.footprint import held_bytes
from lightning_memguard.units import MIB
from tests.callbacks.models import Model, loader
from tests.support.trainers import quiet_trainer

LINEAR_BYTES = (4 * 4 + 4) * 4
ADAM_BYTES = 2 * LINEAR_BYTES + 2 * 4  # Two moments, and a step count for each tensor.


def fitted_bytes(model, batches=2, **options):
    monitor = MemoryMonitor()
    quiet_trainer(monitor, **options).fit(model, loader(batches))
    assert monitor.events == []
    peaks = monitor._history.peaks()
    return [peaks[f"{name}_mib"] * MIB for name in ("parameters", "gradients", "optimizer_state")]


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2}])
def test_parameters_gradients_and_optimizer_state_are_exact(options):
    assert fitted_bytes(Model(), **options) == [LINEAR_BYTES, LINEAR_BYTES, ADAM_BYTES]


def test_each_stage_shows_what_it_adds():
    class Staged(Model):
        """Keeps 32 MiB more in each stage."""

        def grow(self, *_):
            self.__dict__.setdefault("kept", []).append(torch.ones(8 * MIB))

        on_train_batch_start = on_before_optimizer_step = grow

        def setup(self, stage):
            self.grow()

        def backward(self, loss):
            self.grow()
            loss.backward()

    quiet_trainer().fit(Model(), loader(1))  # Whatever torch loads on first use is loaded now.
    monitor = MemoryMonitor()
    quiet_trainer(monitor).fit(Staged(), loader(2))
    stages = monitor.history().iloc[0].filter(like="footprint_").astype(float)
    assert [name.removeprefix("footprint_").removesuffix("_mib") for name in stages.index] == [
        *["before_setup", "model_on_device"],
        *["after_forward", "after_backward", "after_optimizer_step"],
    ]
    assert list(stages.diff()[1:]) == pytest.approx([32] * 4, abs=8)


def test_lazy_parameters_count_once_they_exist():
    assert fitted_bytes(Model(nn.LazyLinear(4)))[0] == LINEAR_BYTES


def test_tied_weights_count_once():
    first, second, third = (nn.Linear(4, 4, bias=False) for _ in range(3))
    second.weight = first.weight
    third.weight = nn.Parameter(first.weight.data, requires_grad=False)
    assert fitted_bytes(Model(nn.Sequential(first, second, third)))[:2] == [64, 64]


def test_manual_optimization_is_measured_before_it_clears_its_gradients():
    class Manual(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.net(batch).sum())
            self.optimizers().step()
            self.optimizers().zero_grad()

    assert fitted_bytes(Manual()) == [LINEAR_BYTES, LINEAR_BYTES, ADAM_BYTES]


def test_a_skipped_first_batch_does_not_stand_for_the_run():
    class Skipping(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if batch_idx else None

    assert fitted_bytes(Skipping()) == [LINEAR_BYTES, LINEAR_BYTES, ADAM_BYTES]


def test_an_update_that_the_scaler_skips_does_not_stand_for_the_run():
    class Overflowing(Model):
        def training_step(self, batch, batch_idx):
            return self.net(batch).float().sum() * (1 if batch_idx else torch.inf)

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    plugin = MixedPrecision("16-mixed", "cpu", scaler)
    assert fitted_bytes(Overflowing(), plugins=[plugin])[2] == ADAM_BYTES


def test_a_test_after_a_fit_leaves_the_footprint_alone():
    monitor = MemoryMonitor()
    trainer = quiet_trainer(monitor)
    trainer.fit(Model(), loader(1))
    trainer.test(Model(), loader(1), verbose=False)
    assert monitor.history().footprint_after_forward_mib.count() == 1


def test_a_footprint_that_cannot_be_measured_is_reported_and_left(monkeypatch):
    monkeypatch.setattr(footprint, "dense_parts", lambda tensor: 1 / 0)
    monitor = MemoryMonitor()
    quiet_trainer(monitor).fit(Model(), loader(2))
    (notice,) = monitor.events
    assert "could not measure the footprint" in notice.message
    assert monitor.history().host_rss_mib.count() == 1


def test_sparse_meta_and_nested_values():
    table = nn.Embedding(1000, 4, sparse=True)
    table(torch.tensor([1, 1, 2])).mul(2).sum().backward()
    assert held_bytes([table.weight.grad]) == 3 * 8 + 3 * 4 * 4
    assert held_bytes([torch.ones(9, device="meta"), None, "text"]) == 0
    assert held_bytes([{"old": [torch.ones(2), (torch.ones(3),)], "count": 4}]) == 20
