import pytest
import torch

from lightning_memguard.recovery import fallbacks
from tests.support.steps import quick_collections


@pytest.fixture(autouse=True)
def _quick_and_repeatable(monkeypatch):
    monkeypatch.setattr(fallbacks, "WAIT_S", 0)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with quick_collections():
        yield
