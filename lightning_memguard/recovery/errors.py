"""Tells which errors can be retried, and keeps of them only what holds no tensor."""

import dis
import gc
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import StackSummary
from types import TracebackType

import torch
from torch import Tensor

from lightning_memguard._compat.tensors import drain_autograd
from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.user_text import headline


def can_retry(error: BaseException) -> bool:
    """Whether memory ran out in a way that leaves the process fit to go on."""
    oom = classify(error)
    return oom is not None and oom.format.retry_safe


def is_raised_by_hand(error: BaseException) -> bool:
    """Whether a ``raise`` statement made it, as when someone tries the library, and no operator."""
    if (last := error.__traceback__) is None:
        return False
    while last.tb_next is not None:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_raise = code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return is_raise and not code.co_name.startswith("__torch_")


def graph_tensors(error: BaseException) -> list[weakref.ref[Tensor]]:
    """The tensors with a graph in an error's frames. If one outlives them, a cycle holds it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    values = (value for frame in frames for value in frame.f_locals.values())
    return [weakref.ref(v) for v in values if type(v) is Tensor and v.grad_fn is not None]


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


def release_memory(device: torch.device, *, collect: Callable[[], bool] = lambda: True) -> None:
    """After a failure, free what only autograd's queue holds, and the allocator's cache.

    A full garbage collection takes tenths of a second, so ``collect`` is asked first.
    """
    for each in {torch.device("cpu"), device}:
        drain_autograd(each)
    if collect():
        with _deferring_interrupts():
            gc.collect()
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        # A backward pass that failed has not joined its side streams, such as DDP's.
        backend.synchronize()
        backend.empty_cache()


@contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """Python drops a ``KeyboardInterrupt`` that is raised inside a finalizer."""
    handler, received = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for arguments in received[:1]:
            handler(*arguments)


def describe(error: BaseException) -> str:
    """An error's type and first line, to stand inside a sentence."""
    return headline(error).rstrip(":. ")
