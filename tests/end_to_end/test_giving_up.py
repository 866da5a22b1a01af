"""A run that cannot go on saves its last step, and says what happened."""

import errno
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn

from lightning_memguard import OOMRecovery
from lightning_memguard.probes.allocator import DeviceMemory
from lightning_memguard.trainer import patches as session
from tests.support.steps import (
    Limit,
    Net,
    as_loader,
    distance,
    fit,
    loader,
    messages,
    oom,
    token_mean,
)
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:You're resuming", "ignore:.*no `val_dataloader`")


class Doomed(Net):
    """Runs out of memory for good in `place`, at the batch numbered `at` across epochs."""

    def __init__(self, place=None, at=None, middle=nn.Tanh):
        super().__init__(middle=middle)
        self.place, self.at = place, at

    def fail_in(self, place):
        loop = self.trainer.fit_loop.epoch_loop
        if place == self.place and loop.batch_progress.total.completed == self.at:
            raise oom()

    def forward(self, x):
        z = super().forward(x)
        self.fail_in("forward" if self.training else "validation")
        if z.requires_grad:
            z.register_hook(lambda _: self.fail_in("backward"))
        return z

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        if self.trainer.training:
            self.fail_in("transfer")
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def on_train_epoch_start(self):
        self.fail_in("epoch start")

    def on_after_backward(self):
        self.fail_in("on_after_backward")

    def on_before_optimizer_step(self, optimizer):
        self.fail_in("on_before_optimizer_step")

    def validation_step(self, batch, batch_idx):
        self.log("loss", token_mean(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        optimizer.register_step_post_hook(lambda *_: self.fail_in("update"))
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(model, *callbacks, ckpt_path=None, **options):
    trainer = quiet_trainer(*callbacks, max_epochs=3, default_root_dir="root", **options)
    trainer.fit(model, loader(), loader(1), ckpt_path=ckpt_path)
    return trainer


def die(model, *callbacks, **options):
    guard = OOMRecovery()
    with pytest.raises(torch.OutOfMemoryError) as raised:
        train(model, guard, *callbacks, **options)
    assert type(raised.value) is torch.OutOfMemoryError
    (message,) = messages(guard, "oom_fatal")
    assert message.partition(": ")[2] in str(raised.value)
    return guard, message


@pytest.mark.parametrize(
    ("place", "at", "accumulate"),
    [
        *(("forward", at, 1) for at in (0, 4, 5, 7)),
        *(("backward", at, 2) for at in (5, 6, 7)),
        ("backward", 7, 3),
        *(("transfer", at, 2) for at in (4, 5, 7)),
        ("on_after_backward", 6, 1),
        ("on_before_optimizer_step", 5, 2),
        ("validation", 8, 1),
    ],
)
def test_the_checkpoint_resumes_to_the_free_run_s_weights(place, at, accumulate):
    free, resumed = Doomed(), Doomed()
    steps = train(free, accumulate_grad_batches=accumulate).global_step
    _, message = die(Doomed(place, at), accumulate_grad_batches=accumulate)
    assert place in message.splitlines()[0]

    (path,) = Path("root").iterdir()
    assert f"ckpt_path={str(path)!r}" in message
    torch.load(path, weights_only=True)
    trainer = train(resumed, OOMRecovery(), ckpt_path=path, accumulate_grad_batches=accumulate)
    assert trainer.global_step == steps
    assert distance(resumed, free) < 1e-10


def test_a_run_that_gave_up_resumes_with_whole_batches():
    die(Doomed("forward", 2))
    model = Doomed()
    train(model, OOMRecovery(), ckpt_path="root/memguard-oom-step=2.ckpt")
    assert set(model.limit.passes) == {11}


def test_the_checkpoint_has_no_statistics_of_the_failed_batch():
    die(Doomed("backward", 2, lambda: nn.BatchNorm1d(5)))
    saved = torch.load("root/memguard-oom-step=2.ckpt", weights_only=True)
    assert saved["state_dict"]["middle.num_batches_tracked"] == 2


def test_the_report_has_the_shapes_and_what_was_tried():
    class Long(Net):
        def training_step(self, batch, batch_idx):
            self.limit.rows = 0 if batch.shape[1] > 9 else None
            return self(batch).mean()

    data = as_loader([torch.ones(4, n, 3).double() for n in (5, 6, 7, 90)])
    model = Long()
    with pytest.raises(torch.OutOfMemoryError) as raised:
        fit(model, data, OOMRecovery())
    assert "(batch 3: a batch of 4 x 90 x 3; the usual is 4 x 6 x 3)" in str(raised.value)
    assert "Tried: " in str(raised.value)
    assert "max_skipped_batches" in str(raised.value)


def test_half_updated_weights_are_never_saved_or_stepped_again():
    model = Doomed("update", 2)
    guard, message = die(model, OnExceptionCheckpoint("root"), enable_checkpointing=True)
    assert re.search("optimizer's update.*half updated", message, re.DOTALL)
    assert not list(Path().rglob("*.ckpt"))

    model.place = None
    with pytest.raises(RuntimeError, match="half updated"):
        train(model, guard)
    model.load_state_dict(Doomed().state_dict())
    assert train(model, guard).global_step == 12


def test_a_line_search_that_has_moved_the_weights_is_not_saved():
    class Searching(Net):
        def forward(self, x):
            self.limit.rows = 0 if self.limit.passes else None
            return super().forward(x)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3)

    with pytest.raises(torch.OutOfMemoryError, match="half updated"):
        fit(Searching(), None, OOMRecovery())


def test_a_full_disk_does_not_hide_the_oom(monkeypatch):
    def fill_up(checkpoint, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_up)
    _, message = die(Doomed("forward", 2))
    assert "No space left on device" in message
    assert not list(Path("root").iterdir())


def test_a_large_batch_that_was_edited_without_a_copy_is_not_retried():
    class Sometimes(Net):
        def training_step(self, batch, batch_idx):
            if batch_idx == 3:
                batch.mul_(2)
                self.limit.rows = 4
            return self(batch).mean()

    data = as_loader([torch.ones(8, 1000, 3).double() for _ in range(4)])
    with pytest.raises(torch.OutOfMemoryError, match="edited its batch in place"):
        fit(Sometimes(), data, OOMRecovery())


def saved_plan():
    guard = OOMRecovery()
    fit(Net(Limit(3, without_grad=3)), None, guard).save_checkpoint("saved.ckpt")
    state = torch.load("saved.ckpt", weights_only=True)["callbacks"]["OOMRecovery"]
    assert state == guard.state_dict()
    return state


def test_a_resumed_run_grows_back_by_trying():
    saved_plan()
    model = Net()
    fit(model, None, OOMRecovery(), max_epochs=7, ckpt_path="saved.ckpt")
    assert model.limit.passes[-4:] == [11] * 4


def test_a_resumed_run_grows_back_at_once_on_a_larger_device(monkeypatch):
    monkeypatch.setattr(session, "device_memory", lambda _: DeviceMemory(0, 0, limit_bytes=2**34))
    saved_plan()
    monkeypatch.setattr(session, "device_memory", lambda _: DeviceMemory(0, 0, limit_bytes=2**35))
    model = Net()
    fit(model, None, OOMRecovery(), max_epochs=2, ckpt_path="saved.ckpt")
    assert model.limit.passes == [11] * 4


def test_state_of_version_1_loads():
    plan = {"fits": 60.0, "fails": 80.0, "wait": 3, "backoff": 16, "searching": True}
    guard = OOMRecovery()
    guard.load_state_dict(
        {
            **{"version": 1, "plans": {"train": plan}, "recompute": False, "amp": None},
            **{"scaler": {}, "probe_rows": {}, "capacity_bytes": None, "recoveries": 2},
        }
    )
    state = guard.state_dict()
    assert (state["plans"]["train"]["fails"], state["recoveries"]) == (80.0, 2)


def test_state_of_a_later_version_is_refused():
    with pytest.raises(ValueError, match="upgrade"):
        OOMRecovery().load_state_dict({**saved_plan(), "version": 4})
