"""Knows where a fit is, so that a checkpoint from its middle resumes as if it had never stopped."""

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_memguard._compat.checkpoints import FitLoop, Progress, progress_in
from lightning_memguard._compat.failure_phase import places_of
from lightning_memguard._compat.patch import Patch
from lightning_memguard._compat.tensors import version
from lightning_memguard.events import EventKind
from lightning_memguard.snapshot.generators import checksum
from lightning_memguard.trainer.data_order import (
    SLOW_GENERATORS,
    DataOrder,
    EpochOrder,
    States,
    batch_checksum,
)
from lightning_memguard.trainer.hook_effects import (
    EpochEnd,
    Settings,
    WeightsBeforeValidation,
    apply_settings,
    changed_settings,
    finish_epoch,
    read_settings,
)

KEY, VERSION = "lightning_memguard", 2
Emit = Callable[[EventKind, str], None]
_Versions = tuple[list[weakref.ref[Tensor]], list[int]]


@dataclass
class ResumePoint:
    """What a checkpoint holds under ``KEY``. ``docs/resuming.md`` describes the stored keys."""

    progress: dict[str, Any]
    position: int
    order: dict[str, Any] | None = None
    generators: States = field(default_factory=dict)
    gradients: list[Tensor | None] = field(default_factory=list)
    repeated_batches: int = 0
    monitored: dict[str, Tensor] = field(default_factory=dict)
    rank: int | None = None
    origins: dict[str, int] = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)
    has_other_weights: bool = False
    unstepped_schedulers: list[int] | None = None
    version: int = VERSION


def read_resume_point(checkpoint: dict[str, Any]) -> ResumePoint | None:
    """Read what this release or an earlier one wrote. ``None`` if Lightning resumes by itself."""
    if (stored := checkpoint.get(KEY)) is None:
        return None
    if stored["version"] == 1:
        done = stored["batches_done"]
        return None if done is None else ResumePoint(progress_in(checkpoint, done)._asdict(), done)
    if stored["version"] != VERSION:
        raise ValueError(
            f"the checkpoint's key {KEY!r} has version {stored['version']!r}, and this release "
            f"reads versions up to {VERSION}: upgrade lightning-memguard"
        )
    return ResumePoint(**stored)


class _Mark(NamedTuple):
    """The moment before a batch, a validation or an epoch."""

    batches: int
    position: int
    generators: States
    gradients: _Versions | None = None


class PositionTracker:
    """Follows one fit, and resumes it if its checkpoint has a ``ResumePoint``.

    Attributes:
        weights: Set while a validation runs.
    """

    _data: DataOrder

    def __init__(self, trainer: Trainer, emit: Emit) -> None:
        self._trainer, self._emit, self._loop = trainer, emit, FitLoop(trainer)
        self.has_started = self._accumulates = self._has_run_backward = False
        self._to_resume: ResumePoint | None = None
        self._origins: dict[str, int] = {}
        # What the hooks at an epoch's start have set. Those of earlier epochs never run again.
        self._settings: Settings = {}
        self.weights: WeightsBeforeValidation | None = None
        self._epoch_end: EpochEnd | None = None
        self._marks: deque[_Mark] = deque()
        self._before_hooks: _Mark | None = None
        # A short loader that is cycled beside a long one draws a new order in mid-epoch.
        self._cycled_iterators: list[object] = []
        self._restarts: dict[int, _Mark] = {}
        self._undo, self._first_batch_patch = ExitStack(), ExitStack()
        for point in self._loop.points.keys() - {"load", "read_batch"}:
            self.patch(point, getattr(self, f"_around_{point}"))

    def patch(self, point: str, function: Callable[..., Any]) -> None:
        """Stand in for one of ``FitLoop.points``, until the fit ends."""
        self._undo.callback(Patch(*self._loop.points[point], function).remove)

    def close(self) -> None:
        """Leave the Trainer as it was."""
        self._first_batch_patch.close()
        self._undo.close()

    def checkpoint(self) -> dict[str, Any]:
        """Lightning's checkpoint, with the latest point from which the run can go on exactly."""
        # A batch has been asked for, and its step has not returned.
        in_batch = bool(self._marks) and self._marks[-1].batches == self._loop.counts()[0]
        return {**self._loop.dump(in_batch=in_batch), KEY: vars(self._resume_point(in_batch))}

    def _resume_point(self, in_batch: bool) -> ResumePoint:
        trainer, order = self._trainer, self._data.order
        self._note_restarts()
        mark = self._marks[-1] if in_batch else self._before_hooks
        mark = mark or _Mark(*self._loop.counts(), {})
        progress, rewound = self._loop.progress(in_batch=in_batch), 0
        # Other ranks' gradients are unknown, and a failed step may have added to this one's.
        keeps_gradients = trainer.world_size == 1 and (not in_batch or self._is_untouched(mark))
        if trainer.lightning_module.automatic_optimization:
            window = trainer.accumulate_grad_batches
            pending = 0 if progress.is_last_batch else progress.batches % window
            keeps_gradients &= pending > 0
            starts = [each for each in self._marks if each.batches == progress.batches - pending]
            if pending and not keeps_gradients and starts:
                mark, rewound = starts[-1], pending
                progress = self._loop.progress(in_batch=True, rewound=rewound)
        # At an epoch's start, the count may still be the last one's.
        position = mark.position if progress.batches or order.epoch < trainer.current_epoch else 0

        # Lightning fetches from a stream one batch ahead.
        previous = [each for each in self._marks if each.position < position][-1:]
        draws = {each.position: each.generators for each in (*self._restarts.values(), *previous)}
        is_complete = progress.is_last_batch or self._epoch_end is not None
        with_epoch, values = is_complete and trainer.world_size == 1, {}
        with suppress(Exception):  # A metric's compute() may be what has run out of memory.
            values = self._loop.monitored_values(with_epoch=with_epoch)
        return ResumePoint(
            progress=progress._asdict(),
            position=position,
            order=vars(replace(order, draws=draws | order.draws)),
            generators=self._data.read_generators() | mark.generators,
            gradients=[each.grad for each in self._parameters()] if keeps_gradients else [],
            repeated_batches=rewound + self._has_run_backward,
            monitored={name: each for name, each in values.items() if type(each) is Tensor},
            rank=trainer.global_rank,
            origins=self._origins,
            settings=self._settings if self._before_hooks else self._current_settings(),
            has_other_weights=self.weights is not None and self.weights.have_changed(),
            unstepped_schedulers=self._epoch_end.unstepped() if self._epoch_end else None,
        )

    def _around_restore(self, restore_loops: Callable[[], None]) -> None:
        restore_loops()
        self._to_resume = read_resume_point(self._loop.loaded_checkpoint())
        if (point := self._to_resume) is not None:
            self._loop.take_over_restart(Progress(**point.progress))
            # Here they can overflow. Lightning clears all gradients before it starts.
            pairs = zip(self._parameters(), point.gradients, strict=False)
            point.gradients = [None if each is None else each.to(like) for like, each in pairs]

    def _around_new_loaders(self, load_states: Callable[[], None]) -> None:
        load_states()
        self._data = DataOrder(self._trainer)
        if not self._origins:
            states = self._data.order.generators
            self._origins = {name: checksum(state) for name, state in states.items()}

    def _around_epoch(self, start_epoch: Callable[[], None]) -> None:
        if self._to_resume is not None and not self._to_resume.progress["in_epoch"]:
            self._restore_settings(self._to_resume)
            self._resume(self._to_resume)
        self._marks.clear()
        self._restarts.clear()
        self._trainer.fit_loop.setup_data()  # It would come next, and may reload the loaders.
        self._before_hooks = _Mark(*self._loop.counts(), self._data.read_generators())
        self.has_started = self._to_resume is None
        before = read_settings(self._trainer)
        self._settings |= {key: before[key] for key in self._settings.keys() & before.keys()}
        start_epoch()
        self._settings |= changed_settings(before, read_settings(self._trainer))
        if self._to_resume is not None:
            self._restore_settings(self._to_resume)

    def _around_batches(self, start_loaders: Callable[[Any], None], fetcher: Any) -> None:
        trainer, data = self._trainer, self._data
        is_manual = not trainer.lightning_module.automatic_optimization
        window = trainer.accumulate_grad_batches
        self._accumulates = trainer.world_size == 1 and (window > 1 or is_manual)
        self._marks, self._before_hooks = deque(maxlen=window + 1), None
        if self._loop.restarts_loaders():
            data.begin_epoch(fresh=False)
        elif (batches := self._loop.counts()[0]) and self._to_resume is None:
            # An ordinary checkpoint: Lightning counts these batches, but has not taken them.
            data.order.loader_states = {batches: data.order.loader_states[data.order.start]}
        start_loaders(fetcher)
        if self._to_resume is not None:
            self._resume(self._to_resume)
        self._cycled_iterators = data.source.cycled_iterators()

    def _around_batch(self, run_batch: Callable[[Any], None], fetcher: Any) -> None:
        data, (batches, position) = self._data, self._loop.counts()
        if self._cycled_iterators:
            self._note_restarts()
        if position >= data.next_sample:
            data.sample(position, oldest=self._marks[0].position if self._marks else position)
            if position == data.order.start and self._loop.passes_batches():
                self._first_batch_patch.close()
                patch = Patch(*self._loop.points["read_batch"], self._read_first_batch)
                self._first_batch_patch.callback(patch.remove)
        states = {}
        for name, generator in data.each_batch.items():  # A comprehension would cost a call.
            states[name] = generator.get()
        gradients = self._gradient_versions() if self._accumulates else None
        self._marks.append(_Mark(batches, position, states, gradients))
        try:
            run_batch(fetcher)
        except Exception as error:
            self._has_run_backward = bool(places_of(error) & {"after_backward", "before_update"})
            raise

    def _around_validation(self, validate: Callable[[], Any]) -> Any:
        if self.has_started and not self._trainer.sanity_checking:
            self._before_hooks = _Mark(*self._loop.counts(), self._data.read_generators())
            self._settings = self._current_settings()  # Before the modules' modes are switched.
            self.weights = WeightsBeforeValidation(self._trainer)
        result = validate()
        self._before_hooks = self.weights = None
        return result

    def _around_epoch_end(self, end_epoch: Callable[[], None]) -> None:
        self._epoch_end = EpochEnd(self._trainer)
        end_epoch()
        self._epoch_end = None

    def _around_teardown(self, teardown: Callable[[], None]) -> None:
        self.close()
        teardown()

    def _read_first_batch(self, read: Callable[[Any], Any], batch: Any) -> Any:
        self._first_batch_patch.close()
        if self._trainer.training:
            self._data.order.first_batch = batch_checksum(batch)
        return read(batch)

    def _note_restarts(self) -> None:
        if self._marks:
            before, now = self._cycled_iterators, self._data.source.cycled_iterators()
            restarted = (index for index, old in enumerate(before) if now[index] is not old)
            self._restarts |= dict.fromkeys(restarted, self._marks[-1])
            self._cycled_iterators = now

    def _parameters(self) -> list[Tensor]:
        groups = [group for each in self._trainer.optimizers for group in each.param_groups]
        return [parameter for group in groups for parameter in group["params"]]

    def _gradient_versions(self) -> _Versions:
        gradients = [grad for each in self._parameters() if (grad := each.grad) is not None]
        return list(map(weakref.ref, gradients)), list(map(version, gradients))

    def _is_untouched(self, mark: _Mark) -> bool:
        if mark.gradients is None:
            return False
        (before, old_versions), (now, versions) = mark.gradients, self._gradient_versions()
        is_same = [id(each()) for each in before] == [id(each()) for each in now]
        return is_same and versions == old_versions

    def _current_settings(self) -> Settings:
        now = read_settings(self._trainer) if self._settings else {}
        return {key: now.get(key, value) for key, value in self._settings.items()}

    def _restore_settings(self, point: ResumePoint) -> None:
        self._settings |= point.settings
        apply_settings(self._trainer, point.settings)

    def _resume(self, point: ResumePoint) -> None:
        progress = Progress(**point.progress)
        doubts = self._restore_data(point, progress)
        for parameter, gradient in zip(self._parameters(), point.gradients, strict=False):
            parameter.grad = gradient
        modules = self._trainer.lightning_module.modules()
        has_statistics = any(getattr(module, "track_running_stats", False) for module in modules)
        if point.repeated_batches and has_statistics:
            doubts.append("the last step's batches run again, and count twice in norm statistics")
        if point.has_other_weights:
            doubts.append("the validation that was running had changed the weights")
        if point.unstepped_schedulers is not None:
            doubts += finish_epoch(self._trainer, point.unstepped_schedulers, point.monitored)
        if doubts:
            self._emit("notice", f"this resume is not exact: {'; '.join(doubts)}.")
        self._loop.set_monitored_values(point.monitored)
        self._loop.set_progress(progress)
        self._to_resume, self.has_started = None, True
        point.gradients = []
        if progress.after_batch:
            self._loop.finish_batch()

    def _restore_data(self, point: ResumePoint, progress: Progress) -> list[str]:
        """Put the loaders and the generators where they were. Returns what could not be."""
        data, doubts, problem = self._data, [], None
        is_own = point.rank in (None, self._trainer.global_rank)
        # Another rank's generator stands in only if it began the run in the same state.
        differing = {name for name, own in self._origins.items() if point.origins.get(name) != own}
        foreign = set() if is_own else differing
        if foreign - {*SLOW_GENERATORS}:
            doubts.append(f"the checkpoint has the random generators of rank {point.rank} only")

        def usable(states: States) -> States:
            return {name: state for name, state in states.items() if name not in foreign}

        if point.order is not None:
            order = EpochOrder(**point.order)
            order.generators = data.read_generators() | usable(order.generators)
            order.draws = {index: usable(states) for index, states in order.draws.items()}
            data.order = order
        elif point.position and data.is_shuffled():
            problem = "the release that saved the checkpoint did not store it"
        is_open = data.order.epoch == self._trainer.current_epoch and not progress.is_last_batch
        if is_open or any(data.order.loader_states.values()):
            problem = data.replay(point.position, check=is_own) or problem
        if problem:
            doubts.append(
                f"the loader's order cannot be restored ({problem}), so this epoch may miss some "
                "rows and repeat others, or augment them differently"
            )
        states = usable(point.generators)
        if is_open:  # Replaying has put the loaders' own generators where they were.
            states = {name: each for name, each in states.items() if not name.startswith("loader")}
        data.set_generators(states)
        return doubts
