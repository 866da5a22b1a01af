"""Reads from the live frames of a traceback which hook Lightning was calling."""

from collections.abc import Sequence
from types import FrameType
from typing import Any

# Lightning's functions that call hooks, each with the variable for the hook's owner.
_CALLERS = {
    "_call_lightning_module_hook": "pl_module",
    "_call_callback_hooks": "callback",
    "_call_lightning_datamodule_hook": "",
    "_call_strategy_hook": "",
}
_LOOP_STEPS = ("advance", "_evaluation_step", "_predict_step")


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
