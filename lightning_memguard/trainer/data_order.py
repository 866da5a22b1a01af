"""Records what decides an epoch's batches, so that a resumed run gets the same ones."""

import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler, IterableDataset, SequentialSampler

from lightning_memguard._compat.checkpoints import TrainLoaders
from lightning_memguard.containers import leaves
from lightning_memguard.snapshot.generators import (
    Generator,
    checksum,
    generators_in,
    global_generators,
)

States = dict[str, Any]

# As far as `loader.dataset.dataset.transform.transforms[0].generator`.
_SEARCH_DEPTH = 6
_CHECKED_LEAVES, _CHECKED_VALUES = 64, 256


@dataclass
class EpochOrder:
    """Plain values. A position is a count of batches that the epoch has taken from its loaders.

    Attributes:
        fresh: Whether the loaders had not run before, so that persistent workers were started.
        generators: The global ones, the model's and the loaders', just before the loaders started.
        loader_states: By position, the states of loaders that have one. The first is the start's.
        draws: By position, the generators, less the loaders' own, before that batch was taken.
        first_batch: A checksum of it.
    """

    epoch: int
    fresh: bool
    generators: States
    loader_states: dict[int, list[States]]
    draws: dict[int, States] = field(default_factory=dict)
    first_batch: int | None = None


class DataOrder:
    """One set of training loaders and the generators that they can draw from."""

    def __init__(self, trainer: Trainer) -> None:
        self.source = TrainLoaders(trainer)
        self._trainer = trainer
        self.generators: dict[str, Generator] = global_generators(trainer.strategy.root_device)
        for index, loader in enumerate(self.source.loaders):
            self.generators.update(generators_in(loader, f"loader{index}", _SEARCH_DEPTH))
        for name, module in trainer.lightning_module.named_modules(prefix="module"):
            self.generators.update(generators_in(module, name, depth=1))

    def capture(self, position: int, *, fresh: bool) -> EpochOrder:
        """Call it just before the loaders start."""
        generators = read_states(self.generators)
        states = {position: self.loader_states()}
        return EpochOrder(self._trainer.current_epoch, fresh, generators, states)

    def loader_states(self) -> list[States]:
        """Empty if no loader has a state, or if one has none yet."""
        with suppress(Exception):
            return self.source.states()
        return []

    def replay(self, order: EpochOrder, position: int, *, check: bool) -> str | None:
        """Start the loaders as they started then, and drop the batches before a position.

        Returns:
            Why the batches may be other ones, if they may.
        """
        first = min(order.loader_states)
        # Samplers draw their order at the first batch, so one batch must be left to drop.
        start = max([first, *(each for each in order.loader_states if each < position)])
        states = order.loader_states[start]
        if states and start == first:
            self._restart(order, states, start)
            if self.source.next_batch() is None:  # The state was that of the last epoch's end.
                states = []
        self._restart(order, states, start)

        problem = None
        set_states(self.generators, order.draws.get(first, {}))
        before = read_states(self.generators)
        for index in range(start, position):
            if draws := order.draws.get(index):
                if check and start == first and (name := self._shared_with_steps(before, draws)):
                    problem = f"its dataset and the steps both draw from the generator of {name}"
                if index > start or start == first:
                    set_states(self.generators, draws)
            if (batch := self.source.next_batch()) is None:
                return "it has fewer batches than it had"
            if check and index == first and order.first_batch not in (None, batch_checksum(batch)):
                problem = "the epoch's first batch is another one"
        return problem

    def is_shuffled(self) -> bool:
        """Whether the order may depend on more than the epoch's number."""
        samplers = (getattr(loader, "sampler", None) for loader in self.source.loaders)
        return not all(
            isinstance(each, SequentialSampler | DistributedSampler) for each in samplers
        )

    def _restart(self, order: EpochOrder, states: list[States], position: int) -> None:
        set_states(self.generators, order.generators)
        self.source.restart(order.epoch, states, position, order.fresh)

    def _shared_with_steps(self, before: States, recorded: States) -> str | None:
        """A generator that a stream has drawn from, and that is not where it was at this batch."""
        if any(
            isinstance(getattr(loader, "dataset", None), IterableDataset) and not loader.num_workers
            for loader in self.source.loaders
        ):
            for name in sorted(recorded.keys() & before.keys()):
                now = checksum(self.generators[name].get())
                if now not in (checksum(before[name]), checksum(recorded[name])):
                    return name
        return None


def read_states(generators: dict[str, Generator]) -> States:
    """Each generator's state, by its name."""
    return {name: generator.get() for name, generator in generators.items()}


def set_states(generators: dict[str, Generator], states: States) -> None:
    """Set the generators that have a state there."""
    for name in generators.keys() & states.keys():
        generators[name].set(states[name])


def batch_checksum(batch: object) -> int:
    """Of the shapes and a sample of the values. It reads little, however large the batch is."""
    parts: list[object] = []
    for _, leaf in islice(leaves(batch), _CHECKED_LEAVES):
        if isinstance(leaf, str | int | float):
            parts.append(leaf)
        elif isinstance(leaf, Tensor | np.ndarray):
            with suppress(RuntimeError, TypeError):  # A sparse or nested tensor has no such view.
                flat = leaf.view(-1) if isinstance(leaf, Tensor) else leaf.ravel()
                # An odd stride meets each column of a batch whose sizes are powers of two.
                stride = len(flat) // _CHECKED_VALUES | 1
                is_numeric = isinstance(leaf, Tensor) or leaf.dtype != object
                parts += [tuple(leaf.shape), flat[::stride].tolist() if is_numeric else None]
    return zlib.crc32(repr(parts).encode(errors="replace"))
