"""One rank gives up while the other waits, as it would under NCCL."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ranks import free_port

SCRIPT = """
import atexit
import sys
import time

import torch
from lightning.fabric.utilities.distributed import _destroy_dist_connection

from lightning_memguard import OOMRecovery
from lightning_memguard.trainer import other_ranks
from tests.support.steps import Net, fit, oom


class Stuck(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1 and self.global_rank == int(sys.argv[1]):
            raise oom()
        if batch_idx == 1:
            wait()


def wait():
    time.sleep(100)
    print("still waiting")


# What Lightning does at exit under NCCL, and how that ends when the other rank waits.
atexit.register(_destroy_dist_connection)
torch.distributed.destroy_process_group = wait
other_ranks.GRACE_S = 0.5
fit(Stuck(), None, OOMRecovery(), strategy="ddp", devices=2, accelerator="cpu")
"""


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("rank", ["0", "1"])
def test_both_ranks_end_and_the_checkpoint_is_whole(rank, tmp_path):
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
    done = subprocess.run([sys.executable, script, rank], env=env, capture_output=True, text=True)
    assert done.returncode != 0
    assert "still waiting" not in done.stdout
    assert [path.name for path in tmp_path.glob("*.ckpt")] == [
        f"memguard-oom-step=1-rank={rank}.ckpt"
    ]
