"""Keeps torch's stack of dispatch modes in order around code that leaves a mode on, or ends one."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

from torch.utils import _python_dispatch

T = TypeVar("T")
# The base class's own methods move a mode and torch's flags, and leave the mode's records alone.
_Mode: Any = _python_dispatch.TorchDispatchMode
_stack: Any = _python_dispatch._get_current_dispatch_mode_stack


@contextmanager
def tolerating_other_modes(context: AbstractContextManager[T]) -> Iterator[T]:
    """Enter a context that may enter one mode, although the body need not nest its own in it.

    Callbacks enter a mode such as ``FlopCounterMode`` in one hook and leave it in another, and
    torch takes off whichever mode is on top.
    """
    depth = len(_stack())
    with ExitStack() as later, context as value:
        before = _stack()
        try:
            yield value
        finally:
            if len(before) > depth and (now := _stack()) != before:
                for mode in reversed(now):
                    if mode not in before:
                        _Mode.__exit__(mode, None, None, None)
                        later.callback(_Mode.__enter__, mode)
                if before[-1] not in now:  # It was taken off in place of the mode that ended.
                    _python_dispatch._pop_mode()
                    _Mode.__enter__(before[-1])
