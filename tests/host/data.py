"""Datasets for real workers. Spawned ones import this module, so it leaves Lightning out."""

import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


class Rows(Dataset):
    """Each row tells its index, the worker count, and a draw from each generator of its worker."""

    def __init__(self, length=8, at=None, call=None):
        self.length, self.at, self.call = length, at, call

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.at:
            self.call()
        info = get_worker_info()
        draws = [torch.rand(()).item(), random.random(), np.random.rand()] if info else [0, 0, 0]
        return torch.tensor([index, info.num_workers if info else 0, *draws])


class Stream(IterableDataset):
    def __init__(self, length=8):
        self.length = length

    def __iter__(self):
        info = get_worker_info()
        start, step = (info.id, info.num_workers) if info else (0, 1)
        return (Rows()[index] for index in range(start, self.length, step))


class Hang:
    """Hangs until released, in any process."""

    def __init__(self, folder):
        self.begun, self.released = Path(folder, "begun"), Path(folder, "released")

    def is_on(self):
        return self.begun.exists() and not self.released.exists()

    def users_own_function(self):
        self.begun.touch()
        deadline = time.monotonic() + 100
        while not self.released.exists() and time.monotonic() < deadline:
            time.sleep(0.02)


def end_by(number):
    os.kill(os.getpid(), number)


def reseed(worker_id):
    np.random.seed(np.random.randint(1000) + worker_id)


def leave_trace(folder, forked):
    Path(folder, str(os.getpid())).write_text(str(forked))
