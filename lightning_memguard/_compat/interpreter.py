"""Keeps CPython's own frame stack from running out of memory in the middle of a run."""

from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def _in_large_frame(function: Callable[[], Result], has_entered: list[bool]) -> Result:
    has_entered.append(True)
    return function()


# The block that holds such a frame has 128 KiB to spare, which is several hundred more frames.
_in_large_frame.__code__ = _in_large_frame.__code__.replace(co_stacksize=1 << 14)


def with_stack_reserve(function: Callable[[], Result]) -> Result:
    """Call a function, with the memory for its nested calls mapped beforehand.

    Python maps its frame stack 16 KiB at a time. If a ulimit refuses one such block, 3.11 raises
    ``SystemError`` and drops a reference to the callee, which is then freed while it is in use.
    """
    has_entered: list[bool] = []
    try:
        # With a keyword, the call takes the interpreter's general path, which fails cleanly.
        return _in_large_frame(function, has_entered=has_entered)
    except (MemoryError, SystemError):
        if has_entered:
            raise
    return function()
