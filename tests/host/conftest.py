import pytest

from lightning_memguard.probes import host
from lightning_memguard.probes.process import SharedMemory
from lightning_memguard.units import GIB


@pytest.fixture(autouse=True)
def _empty_shared_memory(monkeypatch):
    monkeypatch.setattr(host, "shared_memory", lambda: SharedMemory(0, 8 * GIB))
