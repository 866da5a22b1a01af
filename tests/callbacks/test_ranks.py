import contextlib
import copy
import io
import os
import tempfile

import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_memguard import MemGuard, MemoryMonitor, OOMRecovery
from lightning_memguard._compat import exchange
from tests.callbacks.speakers import OutOfMemory, Speaker
from tests.support.isolation import run_isolated
from tests.support.ranks import run_ranks
from tests.support.trainers import quiet_trainer


def two_ranks(*callbacks, strategy="ddp"):
    limits = {"limit_train_batches": 3, "limit_val_batches": 0, "limit_test_batches": 1}
    return quiet_trainer(*callbacks, strategy=strategy, devices=2, log_every_n_steps=1, **limits)


def seen(callback):
    return {(event.kind, event.rank) for event in callback.events}


class Lopsided(OutOfMemory):
    def on_train_start(self):
        self.ballast = torch.ones(self.global_rank * 100 * 2**20)


def _fit_lopsided(folder):
    os.chdir(folder)
    guard, lone = MemGuard(), OOMRecovery()
    with contextlib.redirect_stderr(io.StringIO()) as told:
        trainer = two_ranks(guard)
        trainer.fit(Lopsided(rows=2, rank=1))
    page = guard.report().read_text() if trainer.is_global_zero else None
    two_ranks(lone).fit(OutOfMemory(rows=2, rank=1))
    return seen(guard), seen(lone), told.getvalue(), page


def test_rank_zero_learns_every_rank_s_events_and_memory(tmp_path):
    (events, lone, told, page), (_, _, told_by_1, _) = run_ranks(_fit_lopsided, tmp_path)
    assert events == {("oom_recovered", 1), ("rank_imbalance", 0)}
    assert lone == {("oom_recovered", 1)}
    assert "[memguard, rank 1] step 0: " in told_by_1
    assert "Summary" not in told_by_1
    assert "imbalanced: rank 1 peaked" in told
    rows = [line.strip() for line in told.splitlines() if line.startswith("  rank ")]
    assert [(row[:6], "MiB" in row, "oom_recovered" in row) for row in rows] == [
        ("rank 0", True, False),
        ("rank 1", True, True),
    ]
    assert 'id="ranks"' in page
    assert "The run finished, after recovering" in page


def _fit_with_a_callback_on_one_rank(rank):
    exchange.PATIENCE_SECONDS = 0.1
    speaker = Speaker()
    two_ranks(*[speaker] * (os.environ["RANK"] == str(rank))).fit(BoringModel())
    torch.distributed.barrier()
    return [event.message for event in speaker.events]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_callback_on_one_rank_alone_hangs_nothing(rank):
    messages, others = run_ranks(_fit_with_a_callback_on_one_rank, rank)
    assert ["rank 1 did not send" in message for message in messages] == [True] * (rank == 0)
    assert others == []


def _launch(folder, strategy, run_files):
    os.chdir(folder)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TMPDIR=str(folder))
    tempfile.tempdir = None
    guard = MemGuard(monitor=MemoryMonitor(run_files=run_files))
    twin = copy.deepcopy(guard)
    # Longer than a pipe holds.
    lone = Speaker(("notice", "x" * 100_000), rank=1)
    trainer, model = two_ranks(guard, lone, strategy=strategy), OutOfMemory(rows=2, rank=1)
    trainer.fit(model)
    count = len(guard.events)
    if strategy == "ddp_fork":
        trainer.test(model)
    assert (len(guard.events), twin.events) == (count, [])
    assert not list(folder.glob("memguard-????????"))
    return seen(guard), seen(lone), set(guard.history()["stage"]), guard.report().read_text()


@pytest.mark.parametrize(("strategy", "run_files"), [("ddp_spawn", True), ("ddp_fork", False)])
def test_the_parent_process_gets_the_results(tmp_path, strategy, run_files):
    events, lone, stages, page = run_isolated(_launch, tmp_path, strategy, run_files, timeout=200)
    assert events == {("oom_recovered", 1), ("notice", 1)}
    assert lone == {("notice", 1)}
    assert stages == ({"train", "test"} if strategy == "ddp_fork" else {"train"})
    assert "The run finished, after recovering" in page
    assert 'id="ranks"' in page
