import gc
import inspect
import logging
import os
import sys

# Set before torch loads, and inherited by every process that a test starts.
os.environ.update(
    OMP_NUM_THREADS="1",
    MALLOC_MMAP_THRESHOLD_="65536",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
)

import pytest

from tests.support import idle_machine, mock_cuda

# Not in `pytest_configure`: by then a folder's own conftest.py has imported torch.
if "--mock-cuda" in sys.argv:
    os.environ["MEMGUARD_MOCK_CUDA"] = "1"  # xdist's workers have another command line.
if os.environ.get("MEMGUARD_MOCK_CUDA") and not mock_cuda.build.why_unavailable():
    mock_cuda.load()
idle_machine.install()


def pytest_addoption(parser):
    parser.addoption("--mock-cuda", action="store_true", help="run on tests/support/mock_cuda")


def pytest_itemcollected(item):
    """Some tests take the runner as a parameter, which is then in their name."""
    if "run_on_mock_cuda" in inspect.getsource(item.function) and "run_isolated" not in item.name:
        item.add_marker("starts_mock")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """A Trainer's root folder defaults to the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _frozen_heap():
    """No earlier test's finalizer runs in this one, and collections skip torch's many objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _fresh_allocator(_frozen_heap):
    """No earlier test's cached segments or settings decide what fits."""
    import torch

    from lightning_memguard._compat.allocator_settings import disable_expandable_segments

    if torch.cuda.is_initialized():
        disable_expandable_segments()


@pytest.fixture(autouse=True)
def _seeded():
    from tests.support.isolation import seed_generators

    seed_generators()


@pytest.fixture(autouse=True)
def _no_banners():
    for namespace in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(f"{namespace}.utilities.rank_zero").setLevel(logging.WARNING)


def pytest_runtest_setup(item):
    if item.config.getoption("--mock-cuda"):
        if reason := mock_cuda.build.why_unavailable():
            pytest.skip(reason)
        assert mock_cuda.is_loaded(), "give --mock-cuda on the command line itself"
        if item.get_closest_marker("real_gpu") or item.get_closest_marker("cpu_only"):
            pytest.skip("is not for mock CUDA")
    if item.get_closest_marker("gpu") or item.get_closest_marker("real_gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
