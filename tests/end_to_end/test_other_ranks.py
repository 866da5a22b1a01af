"""Rank 0 gives up while a rank that Lightning has launched waits, as it would under NCCL."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ranks import free_port

SCRIPT = """
import time

from lightning_memguard import OOMRecovery
from lightning_memguard.trainer import other_ranks
from tests.support.steps import Net, fit, oom


class Stuck(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1 and self.global_rank == 0:
            raise oom()
        if batch_idx == 1:
            time.sleep(100)
            print("still waiting")


other_ranks.GRACE_S = 0.5
fit(Stuck(), None, OOMRecovery(), strategy="ddp", devices=2, accelerator="cpu")
"""


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_waiting_rank_ends_with_rank_0_and_the_checkpoint_is_whole(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    paths = [str(Path(__file__).parents[2]), *sys.path]
    network = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env = {
        **os.environ,
        **network,
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(paths),
    }
    # The pipes stay open for as long as either rank lives.
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert done.returncode != 0
    assert "still waiting" not in done.stdout
    assert "The last completed step is saved" in done.stderr
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["memguard-oom-step=1-rank=0.ckpt"]
