"""Notices collectives, and keeps a rank that works alone from starting one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from lightning_memguard._compat.dispatch import Schema
from lightning_memguard._compat.operators import handling_operators


class CollectiveError(RuntimeError):
    """Code that ran on one rank alone asked for a collective."""


def on_collective(notify: Callable[[str], None]) -> AbstractContextManager[object]:
    """A context that calls a function with the name of each collective, before that runs."""

    def handle(
        schema: Schema, run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if "c10d" in schema.namespace:
            notify(schema.name)
        return run(*args, **kwargs)

    return handling_operators(handle)


def refuse_collective(name: str) -> None:
    """Raise, where the collective would hang."""
    raise CollectiveError(
        f"the step runs a collective ({name}), as all_gather and SyncBatchNorm do, and the other "
        "ranks would not join it again; OOMRecovery(offload='always') recovers without a second run"
    )
