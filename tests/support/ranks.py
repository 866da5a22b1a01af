"""Runs a function on several gloo ranks on loopback, in the environment that torchrun sets."""

import os
import socket

from tests.support.isolation import Isolated


def _rank(rank, world_size, port, function, args, kwargs):
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo",
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        GROUP_RANK="0",
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        TORCHELASTIC_RUN_ID="test",
    )
    return function(*args, **kwargs)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_ranks(function, *args, world_size=2, timeout=120, **kwargs):
    """Each rank's result. The function makes its own `Trainer(strategy=..., devices=2)`."""
    port = free_port()
    ranks = [
        Isolated(_rank, rank, world_size, port, function, args, kwargs)
        for rank in range(world_size)
    ]
    try:
        return [rank.result(timeout) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
