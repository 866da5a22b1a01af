"""Both callbacks as members of MemGuard, beside the others."""

import functools

import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from lightning_memguard import HostGuard, MemGuard, StallWatchdog
from tests.host.data import Hang, Rows, end_by
from tests.host.tools import Model, OnStall, examine_only_while, of_kind
from tests.support.trainers import quiet_trainer


@pytest.mark.parametrize("bundled", [False, True])
def test_a_run_that_stopped_resumes_exactly(bundled, tmp_path):
    def fit(guard, **resume):
        torch.manual_seed(0)
        model = Model()
        trainer = quiet_trainer(
            MemGuard(host=guard) if bundled else guard, accumulate_grad_batches=2
        )
        trainer.fit(model, DataLoader(Rows(), shuffle=True), **resume)
        return model

    free, stopped = fit(HostGuard()), fit(HostGuard(limit="1MiB", stop=True))
    (path,) = tmp_path.glob("*.ckpt")
    resumed = fit(HostGuard(), ckpt_path=path)
    assert (stopped.column(0), resumed.column(0)) == (free.column(0)[:2], free.column(0)[2:])
    assert torch.equal(resumed.layer.weight, free.layer.weight)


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
