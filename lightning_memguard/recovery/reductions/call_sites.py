"""Tells apart the places in the user's code from which torch is called."""

import inspect
import sys
import traceback
from collections.abc import Hashable
from functools import lru_cache
from itertools import islice
from types import CodeType


def call_site() -> int:
    """Stands for the user's calls between Lightning's loop and here."""
    calls: list[tuple[str, Hashable]] = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("lightning", "pytorch_lightning") and calls:
            break
        if package not in ("torch", "lightning_memguard"):
            calls.append((frame.f_code.co_name, _position(frame.f_code, frame.f_lasti)))
    return hash(tuple(calls))


@lru_cache(maxsize=1024)
def _position(code: CodeType, offset: int) -> Hashable:
    # A call's offset moves when the interpreter specialises it, and its place in the text does not.
    if sys.version_info >= (3, 11):
        return next(islice(code.co_positions(), offset // 2, None))
    return offset
