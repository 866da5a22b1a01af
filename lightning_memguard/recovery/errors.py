"""Catches an out-of-memory error that can be retried, and lets go of what it holds."""

import gc
import traceback
from dataclasses import dataclass

import torch

from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.reporting.errors import headline


class UnrecoverableError(Exception):
    """The step cannot be finished correctly. The message says why."""


@dataclass(frozen=True)
class Failure:
    """An attempt that ran out of memory.

    Attributes:
        error: The exception, with its traceback's lines but none of its variables.
        phase: ``forward`` or ``backward``.
    """

    error: Exception
    phase: str


def can_retry(error: BaseException) -> bool:
    """Whether memory ran out in a way that leaves the process fit to go on."""
    oom = classify(error)
    return oom is not None and oom.retry_safe


def drop_frames(error: BaseException, *, lines_too: bool = False) -> None:
    """Free the tensors that an error's traceback holds, and those of the errors that it wraps."""
    seen: set[int] = set()
    pending: list[object] = [error]
    while pending:
        if isinstance(current := pending.pop(), BaseException) and id(current) not in seen:
            seen.add(id(current))
            traceback.clear_frames(current.__traceback__)
            if lines_too:
                current.__traceback__ = None
            pending += [current.__cause__, current.__context__]


def collect(device: torch.device) -> None:
    """Free what only cycles hold. It takes long, so it follows a failure and nothing else."""
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def describe(error: BaseException) -> str:
    """An error's type and first line, to stand inside a sentence."""
    return headline(error).rstrip(":. ")
