import pytest

from tests.host.tools import use_empty_machine


@pytest.fixture(autouse=True)
def _empty_machine(monkeypatch):
    use_empty_machine(monkeypatch)
