import pytest

from lightning_memguard._compat import allocator_settings
from lightning_memguard.recovery import fallbacks


@pytest.fixture(autouse=True)
def _quick_and_alike_on_all_devices(monkeypatch):
    """Expandable segments cannot help against a limit on live bytes. tests/gpu has their tests."""
    monkeypatch.setattr(fallbacks, "WAIT_S", 0)
    monkeypatch.setattr(allocator_settings, "can_enable_expandable_segments", lambda: False)
