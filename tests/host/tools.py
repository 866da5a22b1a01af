import threading

import lightning.pytorch as pl
import pytorch_lightning
import torch

from lightning_memguard.callbacks.base import GuardCallback
from lightning_memguard.probes import host
from lightning_memguard.probes.cgroup import JobMemory
from lightning_memguard.stalls.watch import StallWatch
from lightning_memguard.units import MIB


class Steps:
    """Keeps every batch, and calls `each(model)` in every step of every stage."""

    def __init__(self, each=None):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.each = each
        self.seen = []

    def training_step(self, batch, batch_idx, dataloader_idx=0):
        rows = batch["a"] if isinstance(batch, dict) else batch
        rows = rows.reshape(-1, rows.shape[-1])
        self.seen.append((self.trainer.state.stage.value, self.current_epoch, rows.tolist()))
        if self.each:
            self.each(self)
        return self.layer(torch.nn.functional.dropout(rows[:, :1].float())).square().mean()

    test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)

    def __getstate__(self):
        # Lightning gives every callback the model's `log`, so the model is pickled with it.
        return {**super().__getstate__(), "each": None}

    def column(self, index, stage="train", epoch=None):
        return [
            row[index]
            for seen_stage, seen_epoch, rows in self.seen
            if seen_stage == stage and epoch in (None, seen_epoch)
            for row in rows
        ]


class Model(Steps, pl.LightningModule):
    pass


class OtherModel(Steps, pytorch_lightning.LightningModule):
    pass


class Validated(Model):
    validation_step = Steps.training_step


def of_kind(callback, kind):
    return [event for event in callback.events if event.kind == kind]


def kinds(callback):
    return [event.kind for event in callback.events]


def set_cgroup(monkeypatch, used_mib, oom_kills=0):
    """Stand in for a cgroup that allows 1000 MiB."""
    job = JobMemory(1000 * MIB, used_mib * MIB, oom_kills)
    monkeypatch.setattr(host, "job_memory", lambda: job)


def examine_only_while(monkeypatch, condition):
    """On a loaded machine any pause can outlast a short timeout. Count only the staged one."""
    examine = StallWatch._examine
    monkeypatch.setattr(StallWatch, "_examine", lambda *args: condition() and examine(*args))


class OnStall(GuardCallback):
    """Calls `action(event)` a while after a stall, in which a second event would show."""

    def __init__(self, action, delay_s=0.0):
        super().__init__()
        self.action, self.delay_s = action, delay_s

    def _on_event(self, trainer, event):
        if event.kind == "stall":
            threading.Timer(self.delay_s, self.action, [event]).start()
