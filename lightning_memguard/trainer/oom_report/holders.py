"""Names the user's objects that hold much memory right now, leak or no leak."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType

import torch
from lightning.pytorch import Trainer

from lightning_memguard._compat.running_loop import running_loaders
from lightning_memguard.leaks import objects
from lightning_memguard.leaks.holders import HeapSnapshot, grown, take_snapshot
from lightning_memguard.leaks.sizing import Held, Path
from lightning_memguard.units import KIB

_LEAST_BYTES = 256 * KIB
_KNOWN = "<known>"
_CHECKPOINT_KEYS = ("state_dict", "optimizer_states", "optimizer", "model")
_CHECKPOINT_WORDS = ("checkpoint", "ckpt", "state_dict")


@dataclass(frozen=True)
class Holder:
    """An object that holds memory.

    Attributes:
        name: As the user would write it, such as ``LitModel.outputs`` or ``main().checkpoint``.
        size_bytes: What it holds on the device that ran out.
        held: Its counts, and what kind of object it is.
        has_attributes: Whether it is an object, such as an earlier Trainer, and no container.
        is_checkpoint: Whether it looks like a loaded checkpoint.
        is_dataset: Whether it is part of a loader's dataset.
    """

    name: str
    size_bytes: int
    held: Held
    has_attributes: bool
    is_checkpoint: bool
    is_dataset: bool


def find_holders(
    trainer: Trainer,
    device: torch.device,
    known: Iterable[torch.Tensor],
    callers: Sequence[FrameType],
) -> list[Holder]:
    """The largest first.

    Args:
        trainer: The Trainer.
        device: The device whose memory counts.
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
    owners = [
        # What several objects share counts for the first.
        _named(_KNOWN, {str(index): tensor for index, tensor in enumerate(known)}),
        *(owner for owner in hooked if owner is not None),
        *datasets,
        *(_named(f"{frame.f_code.co_name}()", dict(frame.f_locals)) for frame in callers),
    ]
    predictions = trainer.predict_loop.predictions if trainer.predicting else None
    snapshot = take_snapshot(owners, last=trainer, predictions=predictions)

    amount = "host" if device.type == "cpu" else "device"
    nothing = HeapSnapshot(dict.fromkeys(snapshot.held, Held({})))
    paths = (
        _outermost(each.path, snapshot)
        for each in grown(nothing, snapshot, amount, _LEAST_BYTES)
        # The Trainer's insides reach nearly everything, and are not the user's to change.
        if each.path[0] not in (_KNOWN, type(trainer).__name__)
    )
    dataset_names = {type(each).__name__ for each in datasets}
    holders = [
        Holder(
            "".join(path),
            round(snapshot.held[path].amounts[amount]),
            snapshot.held[path],
            any(part[:-1] == path and part[-1].startswith(".") for part in snapshot.held),
            _is_checkpoint(path, snapshot),
            path[0] in dataset_names,
        )
        for path in dict.fromkeys(paths)
    ]
    return sorted(holders, key=lambda holder: -holder.size_bytes)


def _named(name: str, attributes: dict[str, object]) -> object:
    """The search names each attribute after its owner's class."""
    owner = type(name, (), {"__module__": "builtins"})()
    vars(owner).update(attributes)
    return owner


def _outermost(path: Path, snapshot: HeapSnapshot) -> Path:
    """A dict is one holder and so is a metric, and an object's private parts are its own."""
    path = (*path[:2], *takewhile(lambda part: not part.startswith(("[", "._")), path[2:]))
    prefixes = (path[:length] for length in range(1, len(path)))
    held = snapshot.held
    return next((each for each in prefixes if each in held and held[each].kind == "metric"), path)


def _is_checkpoint(path: Path, snapshot: HeapSnapshot) -> bool:
    return snapshot.held[path].kind == "dict" and (
        any((*path, f"[{key!r}]") in snapshot.held for key in _CHECKPOINT_KEYS)
        or any(word in path[-1].lower() for word in _CHECKPOINT_WORDS)
    )
