"""Names the user's objects that hold much memory right now, leak or no leak."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from types import FrameType
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_memguard._compat.failure_phase import reading_frames
from lightning_memguard._compat.running_loop import running_loaders
from lightning_memguard.leaks import objects
from lightning_memguard.leaks.holders import HeapSnapshot, grown, path_name, take_snapshot
from lightning_memguard.leaks.sizing import Held, ObjectPath
from lightning_memguard.units import KIB

_LEAST_BYTES = 256 * KIB
_HOME = os.path.dirname(os.path.dirname(objects.__file__)) + os.sep
_CHECKPOINT_KEYS = {"['state_dict']", "['optimizer_states']", "['optimizer']", "['model']"}


class LargeObject(NamedTuple):
    name: str  # As in "LitModel.outputs" or "main().checkpoint".
    size_bytes: int
    held: Held
    role: str  # "dataset", "checkpoint", "traceback", "container", or "object" with attributes.


def is_users(frame: FrameType) -> bool:
    """Judged by the code's file, which a traceback that was rebuilt from text has too."""
    file = frame.f_code.co_filename
    return not (objects.is_installed("", {"__file__": file}) or file.startswith((_HOME, "<frozen")))


def find_large_objects(
    trainer: Trainer, device: torch.device, known: Iterable[object], callers: Sequence[FrameType]
) -> list[LargeObject]:
    """The largest first, less the ``known`` tensors. ``callers`` are the frames above ``fit``."""
    read = objects.AttributeReader()
    found = {id(d): d for d in (read(each).get("dataset") for each in running_loaders(trainer))}
    # A plain list or tensor has no attribute that could be named.
    datasets = [d if read(d) else _named("DataLoader", {"dataset": d}) for d in found.values()]
    # A script's globals are searched anyway.
    functions = [f for f in reversed(callers) if is_users(f) and f.f_locals is not f.f_globals]
    # A console or a notebook keeps the frames of the last error that it has shown.
    with reading_frames(getattr(sys, "last_traceback", None)) as (_, frames):
        kept = [v for f in frames if f.f_locals is not f.f_globals for v in f.f_locals.values()]
    owners = [
        # What several objects share counts for the first.
        _named("<known>", {str(index): tensor for index, tensor in enumerate(known)}),
        *(trainer.lightning_module, trainer.datamodule, *trainer.callbacks, *datasets),  # type: ignore[attr-defined]
        *(_named(f"{frame.f_code.co_name}()", frame.f_locals) for frame in functions),
        _named("sys", {"last_traceback": kept}),
    ]
    predictions = trainer.predict_loop.predictions if trainer.predicting else None
    snapshot = take_snapshot(owners, last=trainer, predictions=predictions)

    amount, held = "host" if device.type == "cpu" else "device", snapshot.held
    roles = {"sys": "traceback"} | {type(each).__name__: "dataset" for each in datasets}
    large = {}
    for each in grown(HeapSnapshot(dict.fromkeys(held, Held({}))), snapshot, amount, _LEAST_BYTES):
        path = _outermost(each.path, held)
        # The Trainer's insides reach nearly everything, and are not the user's to change.
        if path[0] not in ("<known>", type(trainer).__name__) or path[1:2] == (".profiler",):
            size, role = round(held[path].amounts[amount]), roles.get(path[0]) or _role(path, held)
            large[path] = LargeObject(path_name(path), size, held[path], role)
    return sorted(large.values(), key=lambda each: -each.size_bytes)


def _named(name: str, attributes: Mapping[str, object]) -> object:
    """The search names each attribute after its owner's class."""
    owner = type(name, (), {"__module__": "builtins"})()
    vars(owner).update(attributes)
    return owner


def _outermost(path: ObjectPath, held: Mapping[ObjectPath, Held]) -> ObjectPath:
    """A dict is one holder and so is a metric, and an object's private parts are its own."""
    path = (*path[:2], *takewhile(lambda part: not part.startswith(("[", "._")), path[2:]))
    prefixes = (path[:length] for length in range(1, len(path)))
    return next((each for each in prefixes if each in held and held[each].kind == "metric"), path)


def _role(path: ObjectPath, held: Mapping[ObjectPath, Held]) -> str:
    parts = {each[-1] for each in held if each[:-1] == path}
    is_named_so = any(word in path[-1].lower() for word in ("checkpoint", "ckpt", "state_dict"))
    if held[path].kind == "dict" and (is_named_so or parts & _CHECKPOINT_KEYS):
        return "checkpoint"
    return "object" if any(part.startswith(".") for part in parts) else "container"
