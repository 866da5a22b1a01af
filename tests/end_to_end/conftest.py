import pytest

from lightning_memguard.recovery import fallbacks
from tests.support.steps import quick_collections


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(fallbacks, "WAIT_S", 0)
    with quick_collections():
        yield
