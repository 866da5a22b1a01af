"""Names the user's objects that hold much memory right now, leak or no leak."""

import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType
from typing import Literal

import torch
from lightning.pytorch import Trainer

from lightning_memguard._compat.failure_phase import reading_locals
from lightning_memguard._compat.running_loop import running_loaders
from lightning_memguard.leaks import objects
from lightning_memguard.leaks.holders import HeapSnapshot, grown, path_name, take_snapshot
from lightning_memguard.leaks.sizing import Held, ObjectPath
from lightning_memguard.units import KIB

_LEAST_BYTES = 256 * KIB
_HOME = os.path.dirname(os.path.dirname(objects.__file__)) + os.sep
_KNOWN = "<known>"
_CHECKPOINT_KEYS = ("state_dict", "optimizer_states", "optimizer", "model")
_CHECKPOINT_WORDS = ("checkpoint", "ckpt", "state_dict")


# "object" is one with attributes, such as an earlier Trainer, and no container.
ObjectRole = Literal["dataset", "checkpoint", "traceback", "object", "container"]


@dataclass(frozen=True)
class LargeObject:
    """An object that holds memory, named as in ``LitModel.outputs`` or ``main().checkpoint``."""

    name: str
    size_bytes: int
    held: Held
    role: ObjectRole


def is_users(frame: FrameType) -> bool:
    """Judged by the code's file, which a traceback that was rebuilt from text has too."""
    file = frame.f_code.co_filename
    return not (objects.is_installed("", {"__file__": file}) or file.startswith((_HOME, "<frozen")))


def find_large_objects(
    trainer: Trainer,
    device: torch.device,
    known: Iterable[torch.Tensor],
    callers: Sequence[FrameType],
) -> list[LargeObject]:
    """The largest first.

    Args:
        known: Tensors that are accounted for already, such as the weights.
        callers: The frames that have called ``fit``, whose variables live as long as the run.
    """
    read = objects.AttributeReader()
    found = (read(loader).get("dataset") for loader in running_loaders(trainer))
    # A plain list or tensor has no attribute that could be named.
    datasets = [
        each if read(each) else _named("DataLoader", {"dataset": each})
        for each in {id(each): each for each in found}.values()
    ]
    hooked = [trainer.lightning_module, trainer.datamodule, *trainer.callbacks]  # type: ignore[attr-defined]
    # A script's globals are searched anyway.
    functions = [f for f in reversed(callers) if is_users(f) and f.f_locals is not f.f_globals]
    owners = [
        # What several objects share counts for the first.
        _named(_KNOWN, {str(index): tensor for index, tensor in enumerate(known)}),
        *(owner for owner in hooked if owner is not None),
        *datasets,
        *(_named(f"{frame.f_code.co_name}()", dict(frame.f_locals)) for frame in functions),
        _named("sys", {"last_traceback": _variables_of_last_error()}),
    ]
    predictions = trainer.predict_loop.predictions if trainer.predicting else None
    snapshot = take_snapshot(owners, last=trainer, predictions=predictions)

    amount = "host" if device.type == "cpu" else "device"
    nothing = HeapSnapshot(dict.fromkeys(snapshot.held, Held({})))
    paths = (
        _outermost(each.path, snapshot)
        for each in grown(nothing, snapshot, amount, _LEAST_BYTES)
        # The Trainer's insides reach nearly everything, and are not the user's to change.
        if each.path[0] not in (_KNOWN, type(trainer).__name__) or each.path[1:2] == (".profiler",)
    )
    dataset_names = {type(each).__name__ for each in datasets}
    large = [
        LargeObject(
            path_name(path),
            round(snapshot.held[path].amounts[amount]),
            snapshot.held[path],
            "dataset" if path[0] in dataset_names else _role(path, snapshot),
        )
        for path in dict.fromkeys(paths)
    ]
    return sorted(large, key=lambda each: -each.size_bytes)


def _variables_of_last_error() -> list[object]:
    """A console or a notebook keeps the frames of the last error that it has shown."""
    frames = [frame for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None))]
    with reading_locals(frames):
        return [v for f in frames if f.f_locals is not f.f_globals for v in f.f_locals.values()]


def _named(name: str, attributes: dict[str, object]) -> object:
    """The search names each attribute after its owner's class."""
    owner = type(name, (), {"__module__": "builtins"})()
    vars(owner).update(attributes)
    return owner


def _outermost(path: ObjectPath, snapshot: HeapSnapshot) -> ObjectPath:
    """A dict is one holder and so is a metric, and an object's private parts are its own."""
    path = (*path[:2], *takewhile(lambda part: not part.startswith(("[", "._")), path[2:]))
    prefixes = (path[:length] for length in range(1, len(path)))
    held = snapshot.held
    return next((each for each in prefixes if each in held and held[each].kind == "metric"), path)


def _role(path: ObjectPath, snapshot: HeapSnapshot) -> ObjectRole:
    parts = [each[-1] for each in snapshot.held if each[:-1] == path]
    if path[0] == "sys":
        return "traceback"
    if snapshot.held[path].kind == "dict" and (
        any(f"[{key!r}]" in parts for key in _CHECKPOINT_KEYS)
        or any(word in path[-1].lower() for word in _CHECKPOINT_WORDS)
    ):
        return "checkpoint"
    return "object" if any(part.startswith(".") for part in parts) else "container"
