import pytest

from tests.support.steps import quick_collections


@pytest.fixture(autouse=True)
def _quick_collections():
    with quick_collections():
        yield
