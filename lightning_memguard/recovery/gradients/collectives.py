"""Keeps a rank that works alone from starting a collective that no other rank would join."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from typing_extensions import override

from lightning_memguard._compat.modes import Operation, OperationFilter


class CollectiveError(RuntimeError):
    """Code that ran on one rank alone asked for a collective."""


class _NoCollectives(OperationFilter):
    @override
    def handle(
        self, name: str, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if name.startswith(("c10d::", "_c10d_functional")):
            raise CollectiveError(
                f"a collective ({name}), as all_gather, SyncBatchNorm and a hook that logs with "
                "sync_dist do, and the other ranks would not join it"
            )
        return operation(*args, **kwargs)


def no_collectives(world_size: int) -> AbstractContextManager[Any]:
    """A context in which a collective raises ``CollectiveError`` instead of hanging."""
    return _NoCollectives() if world_size > 1 else nullcontext()
