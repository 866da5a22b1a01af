"""Nested calls need no new memory within a reserve, and a reserve that does not fit is skipped."""

import resource
import sys

import psutil
import pytest

from lightning_memguard._compat.interpreter import with_stack_reserve
from tests.support.isolation import Isolated

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA")


def depth_of(count):
    return 1 + depth_of(count - 1) if count else 0


def use_up_the_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data, -1))


def recurse_without_memory():
    def step():
        use_up_the_memory()
        return depth_of(250), with_stack_reserve(lambda: with_stack_reserve(lambda: "ran"))

    references = sys.getrefcount(depth_of)
    try:
        return with_stack_reserve(step), sys.getrefcount(depth_of) - references
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))


def test_a_deep_step_runs_with_no_memory_left():
    assert Isolated(recurse_without_memory).result(60) == ((250, "ran"), 0)
