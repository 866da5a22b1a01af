import pytest

from lightning_memguard.recovery import fallbacks


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(fallbacks, "WAIT_S", 0)
