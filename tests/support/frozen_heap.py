"""A fixture for tests that collect garbage or fork, and whose subject is not what that costs."""

import gc

import pytest


@pytest.fixture(autouse=True)
def frozen_heap():
    """The collector leaves out what was there before the test, such as torch's million objects."""
    gc.freeze()
    yield
    gc.unfreeze()
