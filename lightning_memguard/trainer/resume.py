"""Knows where a fit is, so that a checkpoint from its middle resumes as if it had never stopped."""

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_memguard._compat.checkpoints import FitLoop, Progress, progress_in
from lightning_memguard._compat.patch import Patch
from lightning_memguard._compat.tensors import version_of
from lightning_memguard.events import EventKind
from lightning_memguard.snapshot.generators import Generator, checksum
from lightning_memguard.trainer.data_order import (
    DataOrder,
    EpochOrder,
    States,
    batch_checksum,
    read_states,
    set_states,
)

KEY, VERSION = "lightning_memguard", 2
# These take ten times as long to read as torch's, so they are read for each batch only once used.
_SLOW_GENERATORS = ("python", "numpy")
# A loader's state is read after 1, 2, 4 and more batches, and at most this many lie in between.
_LONGEST_GAP = 256


class _Mark(NamedTuple):
    """The moment before a batch, a validation or an epoch."""

    batches: int
    position: int
    generators: States
    gradients: list[tuple[weakref.ref[Tensor], int | None]] | None = None


class PositionTracker:
    """Follows one fit, and resumes it if its checkpoint has what ``position`` gave."""

    def __init__(self, trainer: Trainer, emit: Callable[[EventKind, str], None]) -> None:
        self._trainer, self._emit, self._loop = trainer, emit, FitLoop(trainer)
        self._data: DataOrder | None = None
        self._order: EpochOrder | None = None
        self._origins: dict[str, int] = {}
        self._each_batch: dict[str, Generator] = {}
        self._marks: deque[_Mark] = deque()
        self._before_hooks: _Mark | None = None
        self._iterators: list[object] = []
        self._restarts: dict[int, _Mark] = {}
        self._accumulates, self._next_sample = False, 0
        self._stored: dict[str, Any] | None = None
        self._check: Patch | None = None
        self._undo = ExitStack()
        for point in ("restore", "new_loaders", "epoch", "first_batch", "batch", "validation"):
            patch = Patch(*self._loop.points[point], getattr(self, f"_around_{point}"))
            self._undo.callback(patch.remove)

    def close(self) -> None:
        """Leave the Trainer as it was."""
        self._end_check()
        self._undo.close()

    def is_in_batch(self) -> bool:
        """Whether a batch has been asked for, and its step has not returned."""
        return bool(self._marks) and self._marks[-1].batches == self._loop.counts()[0]

    def position(self) -> dict[str, Any]:
        """What a checkpoint needs, beside Lightning's own state, as plain values."""
        assert self._data is not None and self._order is not None
        trainer, in_batch = self._trainer, self.is_in_batch()
        self._note_restarts()
        mark, rewound = self._marks[-1] if in_batch else self._before_hooks, 0
        mark = mark or _Mark(*self._loop.counts(), {})
        # Other ranks' gradients are unknown, and a failed step may have added to this one's.
        keeps_gradients = trainer.world_size == 1 and (not in_batch or self._is_untouched(mark))
        progress = self._loop.progress(in_batch=in_batch)
        if trainer.lightning_module.automatic_optimization:
            pending = 0 if progress.is_last_batch else progress.batches
            pending %= trainer.accumulate_grad_batches
            keeps_gradients &= pending > 0
            starts = [each for each in self._marks if each.batches == progress.batches - pending]
            if pending and not keeps_gradients and starts:
                mark, rewound = starts[-1], pending
                progress = self._loop.progress(in_batch=True, rewound=rewound)

        if progress.batches == 0 and self._order.epoch == trainer.current_epoch:
            mark = mark._replace(position=0)  # The count may still be the last epoch's.
        earlier = [each for each in self._marks if each.position < mark.position][-1:]
        draws = {each.position: each.generators for each in (*self._restarts.values(), *earlier)}
        with_epoch, values = progress.is_last_batch and trainer.world_size == 1, {}
        with suppress(Exception):  # A metric's compute() may be what has run out of memory.
            values = self._loop.monitored_values(with_epoch=with_epoch)
        return {
            "version": VERSION,
            "progress": progress._asdict(),
            "position": mark.position,
            "order": vars(replace(self._order, draws=draws | self._order.draws)),
            "generators": read_states(self._data.generators) | mark.generators,
            "gradients": [p.grad for p in self._parameters()] if keeps_gradients else [],
            "repeated_batches": rewound,
            "monitored": {name: each for name, each in values.items() if type(each) is Tensor},
            "rank": trainer.global_rank,
            "origins": self._origins,
        }

    def _around_new_loaders(self, load_states: Callable[[], None]) -> None:
        load_states()
        self._data = DataOrder(self._trainer)
        self._begin_order(self._data.capture(0, fresh=True))
        if not self._origins:
            states = read_states(self._data.generators)
            self._origins = {name: checksum(state) for name, state in states.items()}
        for name, generator in self._data.generators.items():
            if not name.startswith(("loader", *_SLOW_GENERATORS)):
                self._each_batch[name] = generator

    def _around_epoch(self, start_epoch: Callable[[], None]) -> None:
        if self._stored is not None and not self._stored["progress"]["in_epoch"]:
            self._resume()
        self._trainer.fit_loop.setup_data()  # It would come next, and may reload the loaders.
        self._mark_hooks()
        start_epoch()

    def _around_first_batch(self, start_loaders: Callable[[Any], None], fetcher: Any) -> None:
        assert self._data is not None and self._order is not None
        trainer, order, source = self._trainer, self._order, self._data.source
        self._accumulates = trainer.world_size == 1 and (
            trainer.accumulate_grad_batches > 1
            or not trainer.lightning_module.automatic_optimization
        )
        self._marks = deque(maxlen=trainer.accumulate_grad_batches + 1)
        self._before_hooks = None
        if self._stored is not None:
            start_loaders(fetcher)
            self._resume()
        else:
            if self._loop.restarts_loaders():
                self._begin_order(self._data.capture(0, fresh=False))
            elif batches := self._loop.counts()[0]:
                # An ordinary checkpoint: Lightning counts these batches, but has not taken them.
                order.loader_states = {batches: order.loader_states[min(order.loader_states)]}
            start_loaders(fetcher)
        self._iterators = source.iterators() if source.is_cycled else []

    def _around_batch(self, run_batch: Callable[[Any], None], fetcher: Any) -> None:
        if self._iterators:
            self._note_restarts()
        batches, position = self._loop.counts()
        if position >= self._next_sample:
            self._sample(position)
        states = {name: generator.get() for name, generator in self._each_batch.items()}
        gradients = self._gradient_versions() if self._accumulates else None
        self._marks.append(_Mark(batches, position, states, gradients))
        self._before_hooks = None
        run_batch(fetcher)

    def _around_validation(self, validate: Callable[[], Any]) -> Any:
        self._mark_hooks()
        result = validate()
        self._before_hooks = None
        return result

    def _mark_hooks(self) -> None:
        if self._data is not None and not self._trainer.sanity_checking:
            self._before_hooks = _Mark(*self._loop.counts(), read_states(self._data.generators))

    def _begin_order(self, order: EpochOrder) -> None:
        self._order, self._restarts, self._next_sample = order, {}, 0
        self._marks.clear()

    def _sample(self, position: int) -> None:
        """Read what is too slow to read for each batch."""
        assert self._data is not None and self._order is not None
        order, generators = self._order, self._data.generators
        first = min(order.loader_states)
        self._next_sample = position + min(max(1, position - first), _LONGEST_GAP)
        slow = {name: generators[name].get() for name in _SLOW_GENERATORS}
        for name in (name for name in slow if slow[name] != order.generators.get(name, slow[name])):
            self._each_batch[name] = generators[name]
        if position == first:
            order.draws[first] = read_states(self._each_batch) | slow
            self._check_next_batch(order)
        elif len(order.loader_states[first]) == len(self._data.source.loaders):
            if states := self._data.loader_states():
                order.loader_states[self._loop.fetched()] = states
            # A rewound window ends up before the latest states.
            oldest = min((mark.position for mark in self._marks), default=position)
            for each in sorted(each for each in order.loader_states if first < each < oldest)[:-1]:
                del order.loader_states[each]

    def _check_next_batch(self, order: EpochOrder) -> None:
        def check(read: Callable[[Any], Any], batch: Any) -> Any:
            self._end_check()
            if self._trainer.training:
                order.first_batch = batch_checksum(batch)
            return read(batch)

        self._end_check()
        if self._loop.passes_batches():
            self._check = Patch(*self._loop.points["read_batch"], check)

    def _end_check(self) -> None:
        check, self._check = self._check, None
        if check is not None:
            check.remove()

    def _note_restarts(self) -> None:
        """A short loader beside a long one draws a new order in mid-epoch."""
        assert self._data is not None
        if self._iterators and self._marks:
            before, self._iterators = self._iterators, self._data.source.iterators()
            for index, (old, new) in enumerate(zip(before, self._iterators, strict=False)):
                if old is not new:
                    self._restarts[index] = self._marks[-1]

    def _parameters(self) -> list[Tensor]:
        groups = (group for each in self._trainer.optimizers for group in each.param_groups)
        return [parameter for group in groups for parameter in group["params"]]

    def _gradient_versions(self) -> list[tuple[weakref.ref[Tensor], int | None]]:
        gradients = [parameter.grad for parameter in self._parameters()]
        return [(weakref.ref(each), version_of(each)) for each in gradients if each is not None]

    def _is_untouched(self, mark: _Mark) -> bool:
        now = [(id(each()), version) for each, version in self._gradient_versions()]
        return mark.gradients is not None and now == [(id(r()), v) for r, v in mark.gradients]

    def _around_restore(self, restore_loops: Callable[[], None]) -> None:
        restore_loops()
        self._stored = _read(self._loop.loaded_checkpoint())
        if self._stored is not None:
            self._loop.take_over_restart(Progress(**self._stored["progress"]))

    def _resume(self) -> None:
        assert self._data is not None and self._stored is not None
        stored, self._stored = self._stored, None
        progress = Progress(**stored["progress"])
        doubts = self._restore_data(stored, progress)
        for parameter, gradient in zip(self._parameters(), stored["gradients"], strict=False):
            parameter.grad = None if gradient is None else gradient.to(parameter)
        modules = self._trainer.lightning_module.modules()
        if (count := stored["repeated_batches"]) and any(map(_keeps_statistics, modules)):
            doubts.append(f"{count} batches run again, and count twice in the norm statistics")
        if doubts:
            self._emit("notice", f"this resume is not exact: {'; '.join(doubts)}.")
        self._loop.set_monitored_values(stored["monitored"])
        self._loop.set_progress(progress)
        if progress.after_batch:
            self._loop.finish_batch()

    def _restore_data(self, stored: dict[str, Any], progress: Progress) -> list[str]:
        """Returns what could not be restored."""
        assert self._data is not None
        data, position, doubts = self._data, stored["position"], []
        is_own = stored["rank"] in (None, self._trainer.global_rank)
        # Another rank's generator stands in only if it began the run in the same state.
        foreign = {n for n, own in self._origins.items() if stored["origins"].get(n) != own}
        foreign = set() if is_own else foreign

        def usable(states: States) -> States:
            return {name: state for name, state in states.items() if name not in foreign}

        if foreign - {*_SLOW_GENERATORS}:
            doubts.append(f"it has the random generators of rank {stored['rank']} only")
        problem = None
        if stored["order"] is None:
            order = data.capture(0, fresh=False)
            problem = "the checkpoint does not hold it" if position and data.is_shuffled() else None
        else:
            order = EpochOrder(**stored["order"])
            order.generators = order.generators | read_states(
                {name: each for name, each in data.generators.items() if name in foreign}
            )
            order.draws = {index: usable(states) for index, states in order.draws.items()}
        has_batches_left = order.epoch == self._trainer.current_epoch and not progress.is_last_batch
        if has_batches_left or any(order.loader_states.values()):
            problem = data.replay(order, position, check=is_own) or problem
        if problem:
            doubts.append(
                f"the loader's order cannot be restored ({problem}), so this epoch may miss some "
                "rows and repeat others, or augment them differently"
            )
        states = usable(stored["generators"])
        if has_batches_left:  # Replaying has put the loaders' own where they were.
            states = {name: each for name, each in states.items() if not name.startswith("loader")}
        set_states(self._data.generators, states)
        self._begin_order(order)
        return doubts


def _keeps_statistics(module: nn.Module) -> bool:
    return bool(getattr(module, "track_running_stats", False))


def _read(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """What ``position`` gave, in this release or an earlier one."""
    stored: dict[str, Any] | None = checkpoint.get(KEY)
    if stored is None or stored["version"] == VERSION:
        return stored
    if stored["version"] != 1:
        raise ValueError(
            f"the checkpoint's key {KEY!r} has version {stored['version']!r}, and this release "
            f"reads versions up to {VERSION}: upgrade lightning-memguard"
        )
    if stored["batches_done"] is None:  # Lightning resumes these by itself.
        return None
    return {
        "progress": progress_in(checkpoint, stored["batches_done"])._asdict(),
        "position": stored["batches_done"],
        "order": None,
        **{"generators": {}, "monitored": {}, "origins": {}, "gradients": []},
        **{"repeated_batches": 0, "rank": None},
    }
