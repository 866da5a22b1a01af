"""Memory runs out at each operation of a step in turn."""

import pytest
import torch
from torchmetrics.classification import MulticlassAccuracy

from lightning_memguard import OOMRecovery
from tests.support.steps import EveryOperation, Net, distance, fit, kinds, loader, token_mean


class Busy(Net):
    """Shares a weight, logs, updates a metric and keeps its outputs."""

    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(4, average="micro", validate_args=False)
        self.outputs, self.losses = [], []

    def training_step(self, batch, batch_idx):
        x, y = batch
        z = self.last(self.first(self.first(x).tanh()[..., :3]))
        self.outputs.append(z.detach())
        self.accuracy(z[:, 0], y[:, 0].clamp(min=0))
        loss = token_mean(z, y)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.losses.append(self.trainer.callback_metrics["loss"])


@pytest.mark.parametrize("batches", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_an_oom_at_every_operation(batches):
    free, model, guard = Busy(), Busy(), OOMRecovery()
    faults = EveryOperation(guard)
    options = {"accumulate_grad_batches": batches, "max_epochs": 110}
    fit(free, loader(batches), **options)
    fit(model, loader(batches), guard, faults, **options)

    assert faults.struck[-1] is None, "the step has more operations than were tried"
    assert {"aten.addmm.default", "aten.tanh_backward.default"} <= set(faults.struck)
    assert set(kinds(guard)) == {"oom_recovered"}
    assert distance(model, free) < 1e-10
    torch.testing.assert_close(model.outputs, free.outputs)
    torch.testing.assert_close(model.losses, free.losses)
    assert model.accuracy.metric_state == free.accuracy.metric_state
