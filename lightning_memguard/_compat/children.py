"""Runs a function at the start of every ``multiprocessing`` child, under any start method.

A ``worker_init_fn`` could do it for DataLoader workers, but setting one suppresses Lightning's
worker seeding, changes the user's loader, and misses loaders that are wrapped in another iterable.
"""

import multiprocessing
import multiprocessing.util
from collections.abc import Callable
from typing import Any


class ChildHook:
    """Has new children call ``function(argument, forked)``, which must pickle and never raise."""

    def __init__(self, function: Callable[[str, bool], None], argument: str) -> None:
        self._function, self._argument = function, argument
        self._key = f"memguard-{id(self)}"
        # A new Process copies this dict. Spawn and forkserver unpickle the copy in the child.
        _inherited_settings()[self._key] = self
        multiprocessing.util.register_after_fork(self, ChildHook._after_fork)

    def remove(self) -> None:
        """Leave later children alone."""
        _inherited_settings().pop(self._key, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, (self._argument, False)

    def _after_fork(self) -> None:
        # The registry has no way to unregister.
        if self._key in _inherited_settings():
            self._function(self._argument, True)


def at_process_exit(function: Callable[[], None]) -> Callable[[], object]:
    """Call ``function`` once: when the result is called, or else when this process ends.

    Unlike ``atexit`` it works in a process of ``ddp_spawn``, and is not inherited by a fork.
    """
    return multiprocessing.util.Finalize(None, function, exitpriority=0)


def _inherited_settings() -> dict[str, Any]:
    return multiprocessing.current_process()._config  # type: ignore[attr-defined, no-any-return]
