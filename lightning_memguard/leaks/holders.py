"""Names what holds growing memory, by comparing two snapshots of the same objects."""

import gc
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_memguard._compat.graphs import plain_tensors
from lightning_memguard._compat.running_loop import compiled_graphs
from lightning_memguard.leaks import objects
from lightning_memguard.leaks.sizing import Held, ObjectPath, ObjectSizer, members
from lightning_memguard.user_text import private

SNAPSHOT_SECONDS = 1.0
_PREDICTIONS: ObjectPath = ("Trainer.predict_loop.predictions",)
_LONG = 16  # A library's container is followed from this length on.


@dataclass
class HeapSnapshot:
    """What objects held at one moment. It has names and numbers, and refers to no object.

    Attributes:
        held: By path: the owner, the attribute, and on to the attribute's parts.
        lengths: Of the containers among libraries' globals, which are measured only once they grow.
    """

    held: dict[ObjectPath, Held] = field(default_factory=dict)
    lengths: dict[ObjectPath, int] = field(default_factory=dict)
    complete: bool = True
    compiled_graphs: int = 0


@dataclass(frozen=True)
class Holder:
    """An object that held ``gain`` more of some amount in the second snapshot."""

    path: ObjectPath
    held: Held
    gain: float


def path_name(path: ObjectPath) -> str:
    """As the user would write it, such as ``LitModel.outputs``. Keys are marked as private."""
    return "".join(f"[{private(part[1:-1])}]" if part[:1] == "[" else part for part in path)


def take_snapshot(
    owners: Sequence[object],
    *,
    last: object = None,
    predictions: object = None,
    earlier: HeapSnapshot | None = None,
) -> HeapSnapshot:
    """Measure the owners' attributes, then the globals, for about ``SNAPSHOT_SECONDS`` at most.

    ``last`` is an owner that reaches nearly everything, and so gets only what is left.
    ``earlier`` is the snapshot that this one will be compared with.
    """
    deadline, modules = time.thread_time() + SNAPSHOT_SECONDS, objects.loaded_modules()
    # Through the manager any logger reaches all others, and would be blamed for their records.
    sizer = ObjectSizer([*owners, last, *modules.values(), logging.Logger.manager])
    result = HeapSnapshot(sizer.held, compiled_graphs=compiled_graphs())
    with plain_tensors(), ExitStack() as undo:
        undo.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()  # A collection would run finalizers, and takes longer than the snapshot.
        sizer.measure(_PREDICTIONS, predictions)
        for path, value in _roots(owners, last, modules, result.lengths, earlier):
            if time.thread_time() > deadline:
                result.complete = False
                break
            try:
                sizer.measure(path, value)
            except (RuntimeError, TypeError, ValueError):
                result.complete = False  # Another thread changed it, or it cannot be read.
    if _PREDICTIONS in result.held:
        result.held[_PREDICTIONS] = replace(result.held[_PREDICTIONS], kind="predictions")
    if count_figures := modules.get("matplotlib.pyplot", {}).get("get_fignums"):
        result.held["matplotlib.pyplot",] = Held({"figures": len(count_figures())}, "figures")
    return result


def grown(before: HeapSnapshot, after: HeapSnapshot, amount: str, least: float) -> list[Holder]:
    """The innermost objects whose ``amount`` grew by ``least`` or more, the largest gain first."""
    parts: defaultdict[ObjectPath, list[ObjectPath]] = defaultdict(list)
    for path in after.held:
        parts[path[:-1] if path[:-1] in after.held else ()].append(path)

    def find(path: ObjectPath, outer_kind: str) -> list[Holder]:
        held = after.held[path]
        gain = held.amounts.get(amount, 0)
        if path in after.lengths:
            gain *= 1 - before.lengths.get(path, 0) / after.lengths[path]
        elif path in before.held:
            gain -= before.held[path].amounts.get(amount, 0)
        if gain < least:
            return []
        held = replace(held, kind="metric") if outer_kind == "metric" else held
        known = [part for part in parts.get(path, ()) if part in before.held]
        inner = [holder for part in known for holder in find(part, held.kind)]
        is_explained = sum(holder.gain for holder in inner) >= 0.7 * gain
        return inner if is_explained else [Holder(path, held, gain)]

    # If the first snapshot ran out of time, a path that it lacks need not be new.
    tops = [path for path in parts[()] if before.complete or path in before.held]
    return sorted((h for path in tops for h in find(path, "")), key=lambda h: -h.gain)


def _roots(
    owners: Sequence[object],
    last: object,
    modules: Mapping[str, dict[str, Any]],
    lengths: dict[ObjectPath, int],
    earlier: HeapSnapshot | None,
) -> Iterator[tuple[ObjectPath, object]]:
    """Everything to measure, in the order that gives shared objects their most useful name."""
    owners = [owner for owner in owners if not objects.is_ours(objects.home(type(owner)))]
    read, counts = objects.AttributeReader(), Counter[str]()
    for owner in owners:
        counts[name := objects.class_name(type(owner))] += 1
        name += f"#{counts[name]}" if counts[name] > 1 else ""
        yield from _named(name, members(owner, read))
    homes = {objects.home(type(owner)) for owner in owners}
    classes = {id(cls): cls for owner in owners for cls in objects.own_classes(type(owner))}
    others = {name: found for name, found in modules.items() if not objects.is_ours(name)}
    for name in [n for n in others if n in homes or not objects.is_installed(n, others[n])]:
        yield from _named(name, variables := dict(others.pop(name)))
        defined = (each for each in variables.values() if issubclass(type(each), type))
        classes |= {id(cls): cls for cls in defined if objects.home(cls) == name}
    for cls in classes.values():
        yield from _named(objects.class_name(cls), objects.class_attributes(cls))
    yield from _named(objects.class_name(type(last)), members(last, read))
    # Measuring all of the libraries' containers would take seconds.
    for module, variables in others.items():
        for name, value in list(variables.items()):
            is_container = issubclass(type(value), objects.CONTAINERS) and name != "__builtins__"
            if is_container and (length := objects.length(value) or 0) >= _LONG:
                lengths[path := (module, f".{name}")] = length
                if earlier is not None and length > earlier.lengths.get(path, 0):
                    yield path, value


def _named(owner: str, attributes: Mapping[str, Any]) -> Iterator[tuple[ObjectPath, object]]:
    for name, value in list(attributes.items()):
        # Special names hold the interpreter's own tables, but `__getitem__` may carry a cache.
        if type(name) is str and (callable(value) or not name[:2] == name[-2:] == "__"):
            yield (owner, f".{name}"), value
