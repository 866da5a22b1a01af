"""Reads from a traceback which part of Lightning's loop was running, and on what."""

import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from inspect import CO_OPTIMIZED
from types import FrameType, TracebackType
from typing import Any

_OURS = re.compile(
    r"/(lightning/(pytorch|fabric)|pytorch_lightning|torch/(nn/parallel|amp|optim|utils/data))/"
)
_PLACES = {
    "_pre_forward": "before_ddp_forward",
    "_post_forward": "after_ddp_forward",
    "post_backward": "after_backward",
    "_after_closure": "before_update",
    "unscale_": "before_update",
    "optimizer_step": "optimizer",
    "convert_input": "transfer",
    "_on_before_batch_transfer": "transfer",
    "batch_to_device": "transfer",
    "_next_data": "loader",
}
_CLOSURES = ("closure", "_wrap_closure")
# Lightning's functions that call hooks, each with the variable for the hook's owner.
_CALLERS = {
    "_call_lightning_module_hook": "pl_module",
    "_call_callback_hooks": "callback",
    "_call_lightning_datamodule_hook": "",
    "_call_strategy_hook": "",
}
_LOOP_STEPS = ("advance", "_evaluation_step", "_predict_step")


def places_of(error: BaseException) -> set[str]:
    """The parts of the loop that an error has passed through.

    ``update`` is among them only if it was raised in an optimizer's own code, outside its closure.
    """
    places = set()
    for frame, _ in traceback.walk_tb(error.__traceback__):
        name, file = frame.f_code.co_name, frame.f_code.co_filename.replace("\\", "/")
        if not _OURS.search(file):
            continue
        if name in _PLACES:
            places.add(_PLACES[name])
        # torch wraps the `step` of every optimizer, to run its hooks.
        if name == "wrapper" and file.endswith("optim/optimizer.py"):
            places.add("update")
        elif name in _CLOSURES:
            places.discard("update")
    return places


def running_hook(frames: Sequence[FrameType]) -> str | None:
    """The innermost hook, as in ``LitModel.on_validation_epoch_end``.

    ``None`` inside a strategy's method, such as ``backward``, which is no hook of the user's.
    """
    for frame in reversed(frames):
        if (owner_name := _CALLERS.get(frame.f_code.co_name)) is not None:
            variables = frame.f_locals
            owner = variables.get(owner_name, getattr(variables.get("fn"), "__self__", None))
            if frame.f_code.co_name == "_call_strategy_hook" or owner is None:
                return None
            return f"{type(owner).__name__}.{variables['hook_name']}"
    return None


def running_batch(frames: Sequence[FrameType]) -> Any:
    """The batch that Lightning's loop was working on, if any."""
    loops = (f for f in reversed(frames) if f.f_code.co_name in _LOOP_STEPS)
    return next((frame.f_locals["batch"] for frame in loops if "batch" in frame.f_locals), None)


@contextmanager
def reading_frames(tb: TracebackType | None) -> Iterator[tuple[list[FrameType], list[FrameType]]]:
    """The frames above a traceback and its own, each from the outermost, to read ``f_locals``.

    Before Python 3.13 that leaves a copy of the variables on the frame, which ``del`` and
    ``frame.clear()`` do not reach. It is emptied afterwards.
    """
    above = tb.tb_frame.f_back if tb else None
    callers = [frame for frame, _ in traceback.walk_stack(above)][::-1] if above else []
    frames = [frame for frame, _ in traceback.walk_tb(tb)]
    try:
        yield callers, frames
    finally:
        for frame in callers + frames:
            code, copy = frame.f_code, frame.f_locals
            # Beyond the frame, `copy` and this call, only the result of `locals()` refers to it.
            if type(copy) is dict and code.co_flags & CO_OPTIMIZED and sys.getrefcount(copy) <= 3:
                for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                    copy.pop(name, None)
