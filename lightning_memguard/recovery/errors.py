"""Tells which errors can be retried, and keeps of them only what holds no tensor."""

import gc
import sys
import traceback
from traceback import StackSummary
from types import TracebackType

import torch

from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.user_text import headline


def can_retry(error: BaseException) -> bool:
    """Whether memory ran out in a way that leaves the process fit to go on."""
    oom = classify(error)
    return oom is not None and oom.retry_safe


def detach_traceback(error: BaseException) -> StackSummary:
    """Take the traceback off an error and off those that it wraps, and return its lines.

    Clearing the frames' locals is not enough: a frame also holds its function, whose closure can
    hold a layer's input, and with that the whole graph.
    """
    stack = StackSummary.extract(traceback.walk_tb(error.__traceback__), lookup_lines=False)
    seen: set[int] = set()
    pending: list[object] = [error]
    while pending:
        if isinstance(current := pending.pop(), BaseException) and id(current) not in seen:
            seen.add(id(current))
            traceback.clear_frames(current.__traceback__)
            current.__traceback__ = None
            pending += [current.__cause__, current.__context__, *vars(current).values()]
    return stack


def rebuild_traceback(stack: StackSummary) -> TracebackType | None:
    """A traceback that prints as ``stack`` did, made of empty frames."""
    rebuilt = None
    for line in reversed(stack):
        code = compile("current_frame()", line.filename, "eval").replace(co_name=line.name)
        frame = eval(code, {"current_frame": sys._getframe})
        rebuilt = TracebackType(rebuilt, frame, -1, line.lineno or 0)
    return rebuilt


def release_memory(device: torch.device) -> None:
    """Free what only autograd's queue or reference cycles hold. Slow, so only after a failure."""
    _drain_autograd()
    gc.collect()
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        # A backward pass that failed has not joined its side streams, such as DDP's.
        backend.synchronize()
        backend.empty_cache()


def _drain_autograd() -> None:
    """A failed backward pass leaves its other branches in autograd's queue, until the next pass."""
    with torch.inference_mode(False), torch.enable_grad():
        nothing = torch.empty(0, device="cpu", requires_grad=True)
        nothing.view(0).backward(nothing.detach())  # type: ignore[no-untyped-call]


def describe(error: BaseException) -> str:
    """An error's type and first line, to stand inside a sentence."""
    return headline(error).rstrip(":. ")
