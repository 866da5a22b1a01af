"""Notices collectives, and keeps a rank that works alone from starting one."""

from collections.abc import Callable, Sequence
from typing import Any

from typing_extensions import override

from lightning_memguard._compat.modes import Operation, OperationFilter


class CollectiveError(RuntimeError):
    """Code that ran on one rank alone asked for a collective."""


class OnCollective(OperationFilter):
    """Calls a function with the name of each collective, before that runs."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        super().__init__()
        self._notify = notify

    @override
    def handle(
        self, name: str, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if name.startswith(("c10d::", "_c10d_functional")):
            self._notify(name)
        return operation(*args, **kwargs)


def refuse_collective(name: str) -> None:
    """Raise, where the collective would hang."""
    raise CollectiveError(
        f"the step runs a collective ({name}), as all_gather and SyncBatchNorm do, and the other "
        "ranks would not join it again; OOMRecovery(offload='always') recovers without a second run"
    )
