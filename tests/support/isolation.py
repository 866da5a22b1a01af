"""Runs a function in a process of its own, for tests that cap memory, fork, hang or die."""

import contextlib
import multiprocessing
import os
import random
import signal
import traceback
from multiprocessing import forkserver
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support import idle_machine, mock_cuda

_CONTEXT = multiprocessing.get_context("forkserver")
# Importing these takes seconds. The fork server pays once for all tests.
_PRELOAD = ["lightning.pytorch", "pytorch_lightning", "torch._dynamo", "pytest"]
_PRELOAD += ["lightning_memguard.callbacks.memguard", "tests.support.frozen_imports"]
_PRELOAD_WITH_DEVICE = ["tests.support.mock_cuda.preload", *_PRELOAD]
_CONTEXT.set_forkserver_preload(_PRELOAD_WITH_DEVICE if mock_cuda.is_loaded() else _PRELOAD)
# The device is loaded before torch, so an ordinary session needs a second server for it.
_SERVER_WITH_DEVICE = forkserver.ForkServer()
_SERVER_WITH_DEVICE.set_forkserver_preload(_PRELOAD_WITH_DEVICE)


def seed_generators():
    """Then a test draws the same values in every run, whichever came before it."""
    for seed in random.seed, np.random.seed, torch.default_generator.manual_seed:
        seed(0)


def _child(connection, function, args, kwargs):
    os.setsid()
    seed_generators()
    idle_machine.install()
    multiprocessing.set_start_method(None, force=True)
    try:
        connection.send((True, function(*args, **kwargs)))
    except BaseException:
        connection.send((False, traceback.format_exc()))


class Isolated:
    """A module-level function, started in a fresh process. Its result must pickle.

    Return NumPy arrays rather than tensors, which travel as descriptors of a live process.
    """

    def __init__(self, function, *args, **kwargs):
        self._results, sender = _CONTEXT.Pipe(duplex=False)
        self.process = _CONTEXT.Process(target=_child, args=(sender, function, args, kwargs))
        self.process.start()
        sender.close()

    def result(self, timeout=120):
        """What the function returned. Raises `ChildProcessError` if the process died first."""
        try:
            if not self._results.poll(timeout):
                raise TimeoutError(f"no result in {timeout} s")
            returned, value = self._results.recv()
        except EOFError:
            self.process.join()
            raise ChildProcessError(f"exit code {self.process.exitcode}") from None
        finally:
            self.kill()
        assert returned, value
        return value

    def kill(self):
        """End the process and all that it started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


def run_isolated(function, *args, timeout=120, **kwargs):
    return Isolated(function, *args, **kwargs).result(timeout)


def run_on_mock_cuda(function, *args, timeout=120, **kwargs):
    """As `run_isolated`, on mock CUDA. Skips the test where that cannot be built."""
    if mock_cuda.is_loaded():
        return run_isolated(function, *args, timeout=timeout, **kwargs)
    if reason := mock_cuda.build.why_unavailable():
        pytest.skip(reason)
    mock_cuda.build.libraries()  # Here, a compiler's error reaches the test.
    connect = _SERVER_WITH_DEVICE.connect_to_new_process
    with mock.patch.object(forkserver, "connect_to_new_process", connect):
        process = Isolated(function, *args, **kwargs)
    return process.result(timeout)
