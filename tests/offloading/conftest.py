import pytest

from tests.support.steps import quick_collections


@pytest.fixture(autouse=True)
def _quick():
    with quick_collections():
        yield
