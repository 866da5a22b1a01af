import pytest
import torch

from lightning_memguard.recovery import fallbacks


@pytest.fixture(autouse=True)
def _quick_and_repeatable(monkeypatch):
    monkeypatch.setattr(fallbacks, "WAIT_S", 0)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
