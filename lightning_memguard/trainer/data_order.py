"""Records what decides an epoch's batches, so that a resumed run gets the same ones."""

import zlib
from collections import Counter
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
from lightning_memguard.snapshot.generators import checksum, generators_in, global_generators

States = dict[str, Any]

# These take ten times as long to read as torch's, so they are read for each batch only once used.
SLOW_GENERATORS = ("python", "numpy")
# A loader's state is read after 1, 2, 4 and more batches, and at most this many lie in between.
_LONGEST_GAP = 256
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

    @property
    def start(self) -> int:
        """Zero, unless Lightning has resumed an ordinary checkpoint in mid-epoch."""
        return min(self.loader_states)


class DataOrder:
    """One set of training loaders and all generators of the run. Make it before they start.

    Attributes:
        each_batch: The generators whose state must be noted before each batch.
        next_sample: The position at which ``sample`` is due.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.source = trainer, TrainLoaders(trainer)
        self.generators = global_generators(trainer.strategy.root_device)
        for name, module in trainer.lightning_module.named_modules(prefix="module"):
            self.generators.update(generators_in(module, name, depth=1))
        counts = Counter[str]()  # By class, since the resumed run may have other callbacks too.
        for owner in (*vars(trainer)["callbacks"], vars(trainer).get("datamodule")):
            counts[kind := type(owner).__qualname__] += 1
            self.generators.update(generators_in(owner, f"{kind}{counts[kind]}", depth=1))
        self.each_batch = {n: g for n, g in self.generators.items() if n not in SLOW_GENERATORS}
        for index, loader in enumerate(self.source.loaders):
            self.generators.update(generators_in(loader, f"loader{index}", _SEARCH_DEPTH))
        self.begin_epoch(fresh=True)

    def begin_epoch(self, *, fresh: bool) -> None:
        """Call it just before the loaders start."""
        epoch, states = self._trainer.current_epoch, self.read_generators()
        self.order, self.next_sample = EpochOrder(epoch, fresh, states, {0: self._states()}), 0

    def read_generators(self) -> States:
        """Each one's state, by its name."""
        return {name: generator.get() for name, generator in self.generators.items()}

    def set_generators(self, states: States) -> None:
        """Set those that have a state there."""
        for name in self.generators.keys() & states.keys():
            self.generators[name].set(states[name])

    def sample(self, position: int, oldest: int) -> None:
        """Read what is too slow to read for each batch. No resume goes back before ``oldest``."""
        order, start = self.order, self.order.start
        self.next_sample = position + min(max(1, position - start), _LONGEST_GAP)
        slow = {name: self.generators[name].get() for name in SLOW_GENERATORS}
        used = (name for name, state in slow.items() if state != order.generators[name])
        self.each_batch.update({name: self.generators[name] for name in used})
        if position == start:
            order.draws[start] = {name: each.get() for name, each in self.each_batch.items()} | slow
        elif len(order.loader_states[start]) == len(self.source.loaders):
            if states := self._states():
                order.loader_states[self.source.fetched()] = states
            for each in sorted(each for each in order.loader_states if start < each < oldest)[:-1]:
                del order.loader_states[each]

    def replay(self, position: int, *, check: bool) -> str | None:
        """Start the loaders as ``order`` says, and drop the batches before a position.

        Returns:
            Why the batches may be other ones than they were, if they may.
        """
        order, first, problem = self.order, self.order.start, None
        # Samplers draw their order at the first batch, so one batch must be left to drop.
        start = max([first, *(each for each in order.loader_states if each < position)])
        states = order.loader_states[start]
        if states and start == first:
            self._restart(states, start)
            if self.source.next_batch() is None:  # The state was that of the last epoch's end.
                states = []
        self._restart(states, start)

        self.set_generators(order.draws.get(first, {}))
        before, check = self.read_generators(), check and start == first
        for index in range(start, position):
            if index > start and (draws := order.draws.get(index)):
                if check and (name := self._shared_with_steps(before, draws)):
                    problem = f"its dataset and the steps both draw from the generator of {name}"
                self.set_generators(draws)
            if (batch := self.source.next_batch()) is None:
                return "it has fewer batches than it had"
            if check and index == first and order.first_batch not in (None, batch_checksum(batch)):
                problem = "the epoch's first batch is another one"
        return problem

    def is_shuffled(self) -> bool:
        """Whether the order may depend on more than the epoch's number."""
        samplers = [getattr(loader, "sampler", None) for loader in self.source.loaders]
        return not all(isinstance(one, SequentialSampler | DistributedSampler) for one in samplers)

    def _states(self) -> list[States]:
        with suppress(Exception):  # A loader may have none before its first batch.
            return self.source.states()
        return []

    def _restart(self, states: list[States], position: int) -> None:
        self.set_generators(self.order.generators)
        self.source.restart(self.order.epoch, states, position, self.order.fresh)

    def _shared_with_steps(self, before: States, recorded: States) -> str | None:
        """A generator that a stream has drawn from, and that is not where it was at this batch."""
        if any(
            isinstance(getattr(loader, "dataset", None), IterableDataset)
            and not getattr(loader, "num_workers", 0)
            for loader in self.source.loaders
        ):
            for name in sorted(recorded.keys() & before.keys()):
                now = checksum(self.generators[name].get())
                if now not in (checksum(before[name]), checksum(recorded[name])):
                    return name
        return None


def batch_checksum(batch: object) -> int:
    """Of the shapes and a sample of the values. It copies nothing, however large the batch is."""
    parts: list[object] = []
    with suppress(Exception):  # Sparse, nested and strided data have no flat view.
        for _, leaf in islice(leaves(batch), _CHECKED_LEAVES):
            if isinstance(leaf, str | int | float):
                parts.append(leaf)
            elif isinstance(leaf, Tensor) or (
                isinstance(leaf, np.ndarray) and leaf.dtype != object
            ):
                flat = leaf.view(-1) if isinstance(leaf, Tensor) else leaf.flat
                # An odd stride meets each column of a batch whose sizes are powers of two.
                parts += [tuple(leaf.shape), flat[:: len(flat) // _CHECKED_VALUES | 1].tolist()]
    return zlib.crc32(repr(parts).encode(errors="replace"))
