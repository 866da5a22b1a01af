"""``StallWatchdog``'s thread, which watches one call of the Trainer."""

import contextlib
import dataclasses
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import psutil
from lightning.pytorch import Trainer

from lightning_memguard._compat import exchange, frames
from lightning_memguard._compat.frames import Stack
from lightning_memguard._compat.steps import BatchCounter, Batches, batch_totals
from lightning_memguard.events import EventKind
from lightning_memguard.probes.process import shared_memory
from lightning_memguard.probes.worker_stacks import WorkerStacks
from lightning_memguard.probes.workers import worker_pids
from lightning_memguard.stalls import analysis
from lightning_memguard.stalls.analysis import RankStatus, Stall
from lightning_memguard.user_text import headline

T = TypeVar("T")

# As timeout(1) exits.
ABORT_EXIT_CODE = 124
_TOPIC = "stall"
_PRUNE_S = 30.0
_BLOCKED_S = 10.0
_GRACE_FOR_RANKS_S = 5.0
_STAGES = {
    "train": "training",
    "sanity_check": "sanity-check",
    "validate": "validation",
    "test": "test",
    "predict": "prediction",
}


class _Position(NamedTuple):
    """Where the run is. Any change is progress.

    Attributes:
        phase: In set-up, at the start or end of a loop, in a batch, or after one.
        totals: The counts of all loops. A tuner runs its loops without the callbacks, so that
            only these show its progress.
        counter: A new one at each boundary of a loop.
        batches: Those since that boundary.
    """

    phase: Literal["set-up", "boundary", "in", "after"]
    totals: tuple[tuple[int, int], ...]
    counter: BatchCounter | None = None
    batches: Batches = Batches()


class StallWatch:
    """Reports when no batch or loop starts or ends. It reads batches from Lightning's counts."""

    def __init__(
        self,
        trainer: Trainer,
        emit: Callable[[EventKind, str], None],
        *,
        timeout_s: float | None,
        abort: bool,
    ) -> None:
        self._trainer, self._emit = trainer, emit
        self._timeout_s, self._aborts = timeout_s, abort
        self._distributed = trainer.world_size > 1
        self._main = threading.get_ident()
        self._callbacks = self._callback_ids()
        self._ended: list[tuple[int, int]] = []
        self._longest_pause_s = self._not_before_s = 0.0
        self._posted = RankStatus()
        self._since_boundary: BatchCounter | None = None
        self._since_epoch_start: BatchCounter | None = None
        # In the other calls, no later hook comes before the workers start.
        self._is_set_up = trainer.state.fn != "fit"
        self._stacks: WorkerStacks | None = None
        try:
            self._stacks = WorkerStacks()
        except OSError as error:
            emit("notice", f"StallWatchdog cannot show the workers' stacks: {headline(error)}")
        self._post(self._posted)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="memguard-stall", daemon=True)
        self._thread.start()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle as ``None``: a copied callback is not attached to this run."""
        return type(None), ()

    def end_set_up(self) -> None:
        self._is_set_up = True

    def boundary(self) -> None:
        self._since_boundary = BatchCounter(self._trainer)

    def start_epoch(self) -> None:
        self._since_boundary = self._since_epoch_start = BatchCounter(self._trainer)

    def end_epoch(self) -> None:
        self.boundary()
        if self._distributed and (batches := self._training_batches):
            # Uneven ranks drift apart for many epochs before one hangs, so the first is kept.
            ended = (self._trainer.current_epoch, batches)
            self._ended = [*self._ended[:1], *self._ended[1:][-2:], ended]
            self._post(RankStatus(ended=self._ended))
        self._since_epoch_start = None

    def close(self) -> None:
        self._closed.set()
        self._thread.join(3 * _BLOCKED_S)

    def _callback_ids(self) -> set[int]:
        return set(map(id, self._trainer.callbacks))  # type: ignore[attr-defined]

    @property
    def _position(self) -> _Position:
        counter, totals = self._since_boundary, batch_totals(self._trainer)
        if counter is None:
            return _Position("boundary" if self._is_set_up else "set-up", totals)
        batches = counter.running()
        if batches.begun > batches.ended:
            return _Position("in", totals, counter, batches)
        return _Position("after" if batches.begun > 0 else "boundary", totals, counter, batches)

    @property
    def _training_batches(self) -> int:
        """How many of this epoch have begun."""
        counter = self._since_epoch_start
        batches = counter.training() if counter else Batches()
        return batches.number if batches.begun > 0 else 0

    def _run(self) -> None:
        try:
            self._watch()
        except Exception as error:
            self._emit("notice", f"StallWatchdog failed and is off for this run: {headline(error)}")
        finally:
            if self._stacks:
                self._stacks.close()

    def _watch(self) -> None:
        shortest_s = self._timeout_s or analysis.USUAL_PATIENCE_S
        tick_s = min(max(shortest_s / 20, 0.005), 2.0)
        position, idle_s, reported = self._position, 0.0, False
        ticked = pruned = time.monotonic()
        # `interrupted`, because an error in another callback's `on_exception` skips ours.
        while not self._closed.wait(tick_s) and not self._trainer.interrupted:
            now = time.monotonic()
            # A longer gap means that the whole process was suspended, which is no stall.
            elapsed_s, ticked = min(now - ticked, tick_s + 1), now
            if (latest := self._position) != position:
                self._longest_pause_s = max(self._longest_pause_s, idle_s)
                position, idle_s, reported, self._not_before_s = latest, 0.0, False, 0.0
                self._post_status(RankStatus(ended=self._ended))
            else:
                idle_s += elapsed_s
                # From half-way on, so that the ranks know of each other when the first reports.
                if idle_s >= shortest_s / 2 and not reported:
                    reported = self._examine(position, idle_s)
            if self._stacks and now - pruned >= _PRUNE_S:
                pruned = now
                self._stacks.prune()

    def _examine(self, position: _Position, idle_s: float) -> bool:
        """Report a stall if the pause is one. Returns whether it was."""
        stack = _stack_of(self._main)
        if frames.is_in_debugger(stack):
            return False
        own = self._status(position, stack)
        self._post_status(own)
        if idle_s < max(own.patience_s, self._not_before_s):
            return False
        ranks = self._read_statuses()
        if self._timeout_s is None and own.wait != "data":
            # Another rank may be compiling, or writing the checkpoint.
            self._not_before_s = max((rank.patience_s for rank in ranks.values()), default=0.0)
            if idle_s < self._not_before_s:
                return False
        if ranks:
            ranks[self._trainer.global_rank] = own
        workers = self._stacks.collect() if self._stacks and own.wait == "data" else []
        seen = Stall(idle_s, own, stack, workers, ranks, shared_memory(), "cv2" in sys.modules)
        message = analysis.describe_stall(seen)
        if self._aborts and self._position == position and not self._closed.is_set():
            self._abort(message)
        self._emit("stall", message)
        return True

    def _status(self, position: _Position, stack: Stack) -> RankStatus:
        trainer, phase = self._trainer, position.phase
        # A Tuner takes the callbacks off the Trainer, and may start before set-up has ended.
        if is_tuning := bool(self._callbacks) and self._callbacks.isdisjoint(self._callback_ids()):
            phase = "in" if any(begun > ended for begun, ended in position.totals) else "after"
        wait = analysis.what_waits(stack, in_batch=phase == "in", distributed=self._distributed)
        steady = position.batches.ended > 0 and (phase == "in" or wait == "data")
        patience_s = analysis.default_patience_s(
            stack, steady=steady, longest_pause_s=self._longest_pause_s
        )
        if self._timeout_s is not None:
            # Building the model and the optimizer is no lack of progress yet.
            patience_s = max(patience_s, self._timeout_s) if phase == "set-up" else self._timeout_s
        stage = _STAGES.get(getattr(trainer.state.stage, "value", ""), "")
        if is_tuning:
            place = "in a Tuner's run"
        elif phase == "set-up":
            place = "during set-up"
        elif phase == "boundary":
            which = "next" if trainer.training and self._training_batches else "first"
            place = f"before the {which} {stage} batch" if wait == "data" else "between the loops"
        else:
            place = f"{phase} {stage} batch {position.batches.number - 1}"
        running = None
        if trainer.state.fn == "fit" and phase != "set-up" and not is_tuning:
            place += f" of epoch {trainer.current_epoch}"
            batches = self._training_batches
            more = not trainer.is_last_batch and batches < trainer.num_training_batches
            goes_on = phase == "after" and trainer.training and not trainer.should_stop and more
            running = trainer.current_epoch, batches + (goes_on and wait == "ranks")
        return RankStatus(place, wait, patience_s, self._ended, running)

    def _post(self, status: RankStatus) -> None:
        self._posted = status
        if self._distributed:
            exchange.post(_TOPIC, self._trainer.global_rank, json.dumps(dataclasses.asdict(status)))

    def _post_status(self, status: RankStatus) -> None:
        if self._distributed and status != self._posted:
            _call_with_timeout(lambda: self._post(status))

    def _read_statuses(self) -> dict[int, RankStatus]:
        if not self._distributed:
            return {}
        posts = _call_with_timeout(lambda: exchange.read_posts(_TOPIC, self._trainer.world_size))
        return {rank: RankStatus(**json.loads(post)) for rank, post in enumerate(posts or [])}

    def _abort(self, message: str) -> None:
        """End the process. An exception would not reach a thread that hangs in native code."""
        try:
            ending = f"Ending the process with exit code {ABORT_EXIT_CODE}."
            _call_with_timeout(lambda: self._emit("stall", f"{message}\n  {ending}"))
            _call_with_timeout(sys.stdout.flush)
            if self._distributed:
                # A launcher kills every rank as soon as one ends. Let the others report first.
                time.sleep(_GRACE_FOR_RANKS_S)
            if self._stacks:
                self._stacks.close()
            # A worker that hangs would never notice that its parent is gone.
            for pid in worker_pids():
                with contextlib.suppress(psutil.Error):
                    psutil.Process(pid).kill()
        finally:
            os._exit(ABORT_EXIT_CODE)


def _stack_of(thread: int) -> Stack:
    frame = sys._current_frames().get(thread)
    return traceback.extract_stack(frame) if frame else []


def _call_with_timeout(call: Callable[[], T]) -> T | None:
    """Give up on a call that needs a lock, of the store or a stream, that the hung thread holds."""
    results: list[T] = []
    helper = threading.Thread(
        target=lambda: results.append(call()), name="memguard-stall-call", daemon=True
    )
    helper.start()
    helper.join(_BLOCKED_S)
    return results[0] if results else None
