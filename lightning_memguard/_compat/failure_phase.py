"""Reads from a traceback which part of Lightning's loop was running."""

import re
import traceback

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
