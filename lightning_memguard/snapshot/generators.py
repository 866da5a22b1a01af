"""Finds random generators, and reads their state as values that a checkpoint can hold."""

import random
import zlib
from collections.abc import Callable, Iterator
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
    if value is random or (issubclass(kind, random.Random) and kind is not random.SystemRandom):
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


def generators_in(value: object, name: str, depth: int) -> Iterator[tuple[str, Generator]]:
    """The generators within ``depth`` attributes or list items of a value, named by their path."""
    kind = type(value)
    if issubclass(kind, ModuleType | type | Tensor) or kind.__name__ == "Trainer":
        return
    if generator := as_generator(value):
        yield name, generator
    elif depth:
        is_short_list = kind in (list, tuple) and len(value) <= _MAX_ITEMS  # type: ignore[arg-type]
        members: Any = vars(value).items() if kind.__dictoffset__ else ()
        for key, member in list(enumerate(value) if is_short_list else members):  # type: ignore[arg-type]
            yield from generators_in(member, f"{name}.{key}", depth - 1)


def checksum(state: object) -> int:
    """Equal for equal states of a generator."""
    is_tensor = isinstance(state, Tensor)
    return zlib.crc32(state.numpy().tobytes() if is_tensor else repr(state).encode())  # type: ignore[attr-defined]


def _with_lists(state: object) -> Any:
    return map_leaves(lambda leaf: leaf.tolist() if isinstance(leaf, np.ndarray) else leaf, state)
