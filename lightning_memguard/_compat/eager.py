"""Switches ``torch.compile`` off for micro-batches, and while memory is tracked.

Compiled code would hide its operators, and recompile for each new size.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


class _ForcedEager:
    """The compiler's stance is global, so fits in several threads must share one change of it."""

    def __init__(self) -> None:
        self._lock, self._users, self._stance = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._stance.close()


forced_eager = _ForcedEager()
