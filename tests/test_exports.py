"""The package loads its names on first use."""

import pytest

import lightning_memguard


def test_a_name_that_torch_has_dropped_is_not_taken_for_a_missing_export(monkeypatch):
    def import_module(name):
        raise AttributeError("module 'torch' has no attribute 'dropped'")

    monkeypatch.setattr(lightning_memguard, "import_module", import_module)
    with pytest.raises(ImportError, match="no attribute 'dropped'"):
        from lightning_memguard import MemGuard  # noqa: F401
