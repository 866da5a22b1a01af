"""Decides which plain objects on a module hold state that a step may change."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def is_meter(kind: type) -> bool:
    """Whether a class gathers values, like the usual ``AverageMeter``."""
    looks_like_one = hasattr(kind, "reset") or kind.__name__.endswith("Meter")
    return looks_like_one and hasattr(kind, "update") and "tqdm" not in kind.__module__


def holds_state(kind: type) -> bool:
    """Whether to record a class's instances: generators, meters, and those with a ``state_dict``.

    Other objects are left alone. They may be loggers, clients or threads, whose state must not
    be wound back.
    """
    if issubclass(kind, nn.Module) or hasattr(kind, "on_train_start"):
        return False
    if issubclass(kind, _GENERATORS):
        return not issubclass(kind, random.SystemRandom)
    return is_meter(kind) or (hasattr(kind, "state_dict") and not hasattr(kind, "train_dataloader"))


class GeneratorState(NamedTuple):
    """A random generator's state, a comparable form of it, and the function that sets it."""

    value: Any
    key: object
    set: Callable[[Any], object]


def generator_state(generator: object) -> GeneratorState | None:
    """The state of a generator of the user's own. ``None`` for any other object."""
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
        return GeneratorState(state, state.numpy().tobytes(), generator.set_state)
    if isinstance(generator, random.Random):
        return GeneratorState(generator.getstate(), generator.getstate(), generator.setstate)
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return GeneratorState(bits.state, repr(bits.state), partial(setattr, bits, "state"))
    if isinstance(generator, np.random.RandomState):
        legacy: Any = generator.get_state()
        return GeneratorState(legacy, (legacy[1].tobytes(), legacy[2:]), generator.set_state)
    return None
