"""Both callbacks as members of MemGuard, beside the others."""

import functools

import pytest
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from lightning_memguard import HostGuard, MemGuard, StallWatchdog
from tests.host.data import Hang, Rows, end_by
from tests.host.tools import Model, OnStall, examine_only_while, of_kind
from tests.support.trainers import quiet_trainer


def test_a_run_that_stopped_resumes_at_the_next_batch(tmp_path):
    stopped, resumed = Model(), Model()
    guard = MemGuard(host=HostGuard(limit="1MiB", stop=True))
    quiet_trainer(guard, accumulate_grad_batches=2).fit(stopped, DataLoader(Rows()))
    (path,) = tmp_path.glob("*.ckpt")
    trainer = quiet_trainer(MemGuard(), accumulate_grad_batches=2)
    trainer.fit(resumed, DataLoader(Rows()), ckpt_path=path)
    assert (stopped.column(0), resumed.column(0)) == ([0, 1], [2, 3, 4, 5, 6, 7])


def test_a_stall_and_then_a_death(tmp_path, monkeypatch):
    monkeypatch.setattr(_MultiProcessingDataLoaderIter._try_get_data, "__defaults__", (0.05,))
    hang, guard = Hang(tmp_path), MemGuard(stall=StallWatchdog(timeout=0.1))
    examine_only_while(monkeypatch, hang.is_on)
    trainer = quiet_trainer(guard, OnStall(lambda _: hang.released.touch()))
    rows = Rows(at=0, call=functools.partial(hang_and_die, hang))
    with pytest.raises(RuntimeError, match="Last readings"):
        trainer.fit(Model(), DataLoader(rows, num_workers=1))
    assert "in users_own_function" in of_kind(guard, "stall")[0].message
    assert len(of_kind(guard, "worker_died")) == 1


def hang_and_die(hang):
    hang.users_own_function()
    end_by(9)
