"""The summary's settings, pasted into a run without the guard, fit and give the same weights."""

import re

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from lightning_memguard import MemGuard
from tests.support.memory_limit import LimitedSteps
from tests.support.trainers import quiet_trainer

ROWS = torch.randn(96, 64, 8, generator=torch.Generator().manual_seed(0))
CODE = r"DataLoader\(batch_size=(\d+)\)(?:, Trainer\(accumulate_grad_batches=(\d+)\))?  # (\w+)"


class Regressor(LightningModule):
    def __init__(self, is_coupled=False):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 8))
        self.is_coupled = is_coupled

    def training_step(self, batch, batch_idx):
        output = self.net(batch)
        return (output - (output.mean(0) if self.is_coupled else batch)).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("error", (self.net(batch) - batch).abs().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(model, *callbacks, training=16, validation=48, accumulation=2):
    trainer = quiet_trainer(*callbacks, accumulate_grad_batches=accumulation)
    trainer.fit(model, DataLoader(ROWS, training), DataLoader(ROWS, validation))
    return [*model.parameters(), trainer.callback_metrics["error"]]


def test_the_settings_need_no_recovery_and_keep_the_result(capsys):
    fit(Regressor(), LimitedSteps(2**19), MemGuard())
    summary = capsys.readouterr().err
    found = {stage: (size, count) for size, count, stage in re.findall(CODE, summary)}
    assert re.search(r"Training steps: [45] of 6 split, [12] of 6 offloaded", summary)
    assert "# Try" not in summary

    limit = LimitedSteps(2**19)
    training, accumulation = map(int, found["training"])
    sizes = {"training": training, "validation": int(found["validation"][0])}
    pasted = fit(Regressor(), limit, accumulation=accumulation, **sizes)
    assert (limit.failures, training * accumulation) == (0, 32)
    torch.testing.assert_close(pasted, fit(Regressor()))
    with pytest.raises(torch.OutOfMemoryError):
        fit(Regressor(), LimitedSteps(2**19))


def test_a_step_whose_rows_are_coupled_gets_no_batch_size_to_paste(capsys):
    fit(Regressor(is_coupled=True), LimitedSteps(2**19), MemGuard(), validation=2)
    summary = capsys.readouterr().err
    assert "Training steps: " in summary
    assert re.findall(CODE, summary) == []
