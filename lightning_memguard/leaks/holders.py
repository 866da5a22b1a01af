"""Names what holds growing memory, by comparing two snapshots of the same objects."""

import gc
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_memguard._compat.graphs import plain_tensors
from lightning_memguard._compat.running_loop import compiled_graphs
from lightning_memguard.leaks import objects
from lightning_memguard.leaks.sizing import Held, ObjectPath, ObjectSizer, members
from lightning_memguard.user_text import private

SNAPSHOT_SECONDS = 1.0
FIGURES: ObjectPath = ("matplotlib.pyplot",)
PREDICTIONS: ObjectPath = ("Trainer.predict_loop.predictions",)

_LONG = 16  # A library's container is followed from this length on.


@dataclass
class HeapSnapshot:
    """What objects held at one moment. It has names and numbers, and refers to no object.

    Attributes:
        held: By path: the owner, the attribute, and on to the attribute's parts.
        lengths: Of the containers among libraries' globals, which are measured only once they grow.
        complete: Whether everything was measured.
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
    in_metric: bool = False

    @property
    def name(self) -> str:
        return path_name(self.path)

    @property
    def attributes(self) -> list[str]:
        """The attribute names on its path."""
        return [part[1:] for part in self.path if part.startswith(".")]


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

    Args:
        owners: Objects whose attributes are named after their class.
        last: An owner that reaches nearly everything, and so gets only what is left.
        predictions: What ``Trainer.predict`` has collected.
        earlier: The snapshot that this one will be compared with.
    """
    deadline = time.thread_time() + SNAPSHOT_SECONDS
    modules = objects.loaded_modules()
    result = HeapSnapshot(compiled_graphs=compiled_graphs())
    collecting = gc.isenabled()
    gc.disable()  # A collection would run finalizers, and takes longer than the snapshot.
    try:
        # Through the manager any logger reaches all others, and would be blamed for their records.
        sizer = ObjectSizer([*owners, last, *modules.values(), logging.Logger.manager])
        with plain_tensors():
            sizer.measure(PREDICTIONS, predictions)
            for path, value in _search_roots(sizer, owners, last, modules, result, earlier):
                if time.thread_time() > deadline:
                    result.complete = False
                    break
                try:
                    sizer.measure(path, value)
                except (RuntimeError, TypeError, ValueError):
                    # Another thread changed it, or it is a kind of tensor that cannot be read.
                    result.complete = False
    finally:
        if collecting:
            gc.enable()
    result.held = sizer.held
    if PREDICTIONS in result.held:
        result.held[PREDICTIONS] = Held(result.held[PREDICTIONS].amounts, "predictions")
    if count_figures := modules.get("matplotlib.pyplot", {}).get("get_fignums"):
        result.held[FIGURES] = Held({"figures": len(count_figures())}, "figures")
    return result


def grown(before: HeapSnapshot, after: HeapSnapshot, amount: str, least: float) -> list[Holder]:
    """The innermost objects whose ``amount`` grew by ``least`` or more, the largest gain first."""
    parts: defaultdict[ObjectPath, list[ObjectPath]] = defaultdict(list)
    for path in after.held:
        parts[path[:-1] if path[:-1] in after.held else ()].append(path)

    def find(path: ObjectPath, in_metric: bool) -> list[Holder]:
        held = after.held[path]
        gain = held.amounts.get(amount, 0)
        if path in after.lengths:
            gain *= 1 - before.lengths.get(path, 0) / after.lengths[path]
        elif path in before.held:
            gain -= before.held[path].amounts.get(amount, 0)
        if gain < least:
            return []
        in_metric = in_metric or held.kind == "metric"
        known = [part for part in parts.get(path, ()) if part in before.held]
        inner = [holder for part in known for holder in find(part, in_metric)]
        is_explained = sum(holder.gain for holder in inner) >= 0.7 * gain
        return inner if is_explained else [Holder(path, held, gain, in_metric)]

    # If the first snapshot ran out of time, a path that it lacks need not be new.
    tops = [path for path in parts[()] if before.complete or path in before.held]
    return sorted((h for path in tops for h in find(path, False)), key=lambda h: -h.gain)


def _search_roots(
    sizer: ObjectSizer,
    owners: Sequence[object],
    last: object,
    modules: Mapping[str, dict[str, Any]],
    result: HeapSnapshot,
    earlier: HeapSnapshot | None,
) -> Iterator[tuple[ObjectPath, object]]:
    """Everything to measure, in the order that gives shared objects their most useful name."""
    owners = [owner for owner in owners if not objects.is_ours(objects.home(type(owner)))]
    names: list[str] = []
    for owner in owners:
        name = objects.class_name(type(owner))
        names.append(name)
        twins = names.count(name)
        unique = name if twins == 1 else f"{name}#{twins}"
        yield from _named_attributes(unique, members(owner, sizer.attributes))

    homes = {objects.home(type(owner)) for owner in owners}
    others = {name: found for name, found in modules.items() if not objects.is_ours(name)}
    own = {
        n: found for n, found in others.items() if n in homes or not objects.is_installed(n, found)
    }
    classes = {id(cls): cls for owner in owners for cls in objects.own_classes(type(owner))}
    for name, variables in own.items():
        variables = dict(variables)
        yield from _named_attributes(name, variables)
        for value in variables.values():
            if issubclass(type(value), type) and objects.home(value) == name:
                classes[id(value)] = value
    for cls in classes.values():
        yield from _named_attributes(objects.class_name(cls), objects.class_attributes(cls))

    if last is not None:
        name = objects.class_name(type(last))
        yield from _named_attributes(name, members(last, sizer.attributes))
    for name in others.keys() - own.keys():
        yield from _grown_containers(name, others[name], result, earlier)


def _named_attributes(
    owner: str, attributes: Mapping[str, Any]
) -> Iterator[tuple[ObjectPath, object]]:
    for name, value in attributes.items():
        # Special names hold the interpreter's own tables, but `__getitem__` may carry a cache.
        if type(name) is str and (callable(value) or not name[:2] == name[-2:] == "__"):
            yield (owner, f".{name}"), value


def _grown_containers(
    module: str, variables: dict[str, Any], result: HeapSnapshot, earlier: HeapSnapshot | None
) -> Iterator[tuple[ObjectPath, object]]:
    """A library's containers that got longer. Measuring all of them would take seconds."""
    for name, value in list(variables.items()):
        if issubclass(type(value), objects.CONTAINERS) and name != "__builtins__":
            length = objects.container_type(value).__len__(value)
            if length >= _LONG:
                path = (module, f".{name}")
                result.lengths[path] = length
                if earlier is not None and length > earlier.lengths.get(path, 0):
                    yield path, value
