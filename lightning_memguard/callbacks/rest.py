"""Spares a run the hook at the end of each training batch while it has nothing to do."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from lightning_memguard._compat.progress import BatchTotals

Hook = TypeVar("Hook", bound=Callable[..., None])


@dataclass(slots=True)
class Rest:
    """A stretch of training batches for which the hook is left out.

    Attributes:
        totals: Lightning's live count of batches.
        start: That count when the rest began.
        last: The count at its last batch.
        until: When it ends in any case, by ``time.monotonic``.
    """

    totals: BatchTotals
    start: int
    last: float
    until: float


class _SkippedAtRest:
    def __init__(self, hook: Any) -> None:
        self._hook = hook

    def __get__(self, callback: Any, owner: type) -> Any:
        rest = None if callback is None else callback._resting
        if (
            rest is not None
            and rest.totals.processed <= rest.last
            and time.monotonic() < rest.until
        ):
            return None
        return self._hook.__get__(callback, owner)


def skipped_at_rest(hook: Hook) -> Hook:
    """Make a method read as ``None`` during its callback's ``_resting``, so Lightning skips it."""
    return cast("Hook", _SkippedAtRest(hook))
