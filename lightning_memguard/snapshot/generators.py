"""Finds random generators, and reads their state as values that a checkpoint can hold."""

import random
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_memguard.containers import map_leaves

# A longer list is data, and not a chain of transforms or datasets.
_MAX_ITEMS = 32


class Generator(NamedTuple):
    """Reads and sets one generator's state, which ``torch.load(weights_only=True)`` can open."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def as_generator(value: object) -> Generator | None:
    """``None`` unless the value is a generator of torch, NumPy or Python."""
    kind: Any = type(value)  # `isinstance` would run a proxy's own code.
    source: Any = value
    if issubclass(kind, torch.Generator):
        return Generator(source.get_state, source.set_state)
    if value is random or (
        issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom)
    ):
        return Generator(source.getstate, source.setstate)
    if value is np.random or issubclass(kind, np.random.RandomState):
        return Generator(lambda: _with_lists(source.get_state(legacy=False)), source.set_state)
    if issubclass(kind, np.random.Generator):
        bits = source.bit_generator
        return Generator(lambda: _with_lists(bits.state), partial(setattr, bits, "state"))
    return None


def global_generators(device: torch.device) -> dict[str, Generator]:
    """Those of ``torch``, ``python`` and ``numpy``, and an accelerator's under its type."""
    sources = {"torch": torch.default_generator, "python": random, "numpy": np.random}
    found = {name: each for name, source in sources.items() if (each := as_generator(source))}
    if device.type in ("cuda", "mps", "xpu"):
        backend = torch.get_device_module(device)
        found[device.type] = Generator(
            partial(backend.get_rng_state, device), partial(backend.set_rng_state, device=device)
        )
    return found


def generators_in(root: object, name: str, depth: int) -> Iterator[tuple[str, Generator]]:
    """The generators within ``depth`` attributes or list items of an object, by their path."""
    queue, seen = deque([(name, root, depth)]), {id(root)}
    while queue:
        name, value, depth = queue.popleft()
        kind = type(value)
        if issubclass(kind, ModuleType | type | Tensor) or kind.__name__ == "Trainer":
            continue
        if generator := as_generator(value):
            yield name, generator
        elif depth:
            for key, member in _members(value):
                if id(member) not in seen:
                    seen.add(id(member))
                    queue.append((f"{name}.{key}", member, depth - 1))


def _members(value: Any) -> list[tuple[object, object]]:
    if type(value) in (list, tuple):
        return list(enumerate(value)) if len(value) <= _MAX_ITEMS else []
    with suppress(Exception):  # Most values have no attributes, and a proxy may refuse.
        return list(object.__getattribute__(value, "__dict__").items())
    return []


def checksum(state: object) -> int:
    """Equal for equal states of a generator."""
    return zlib.crc32(repr(state.tolist() if isinstance(state, Tensor) else state).encode())


def _with_lists(state: object) -> Any:
    return map_leaves(lambda leaf: leaf.tolist() if isinstance(leaf, np.ndarray) else leaf, state)
