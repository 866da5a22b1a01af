"""``StallWatchdog``'s thread, which watches one call of the Trainer."""

import contextlib
import json
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
from lightning.pytorch import Trainer

from lightning_memguard._compat import exchange, frames
from lightning_memguard._compat.frames import Stack
from lightning_memguard._compat.steps import Batches, batch_counts
from lightning_memguard.events import EventKind
from lightning_memguard.probes.worker_stacks import WorkerStacks
from lightning_memguard.probes.workers import worker_pids
from lightning_memguard.stalls.analysis import RankStatus, describe_stall, what_waits
from lightning_memguard.user_text import headline

USUAL_PATIENCE_S = 300.0
# The first stays under the 30 minutes after which the process group gives up without saying why.
_UNSTEADY_FACTOR, _SLOW_WORK_FACTOR = 4, 12
_ABORT_EXIT_CODE = 124  # As timeout(1) exits.
_BLOCKED_S = 10.0
_STAGES = {
    "train": "training",
    "sanity_check": "sanity-check",
    "validate": "validation",
    "test": "test",
    "predict": "prediction",
}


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
        self._distributed, self._main = trainer.world_size > 1, threading.get_ident()
        self._callbacks = set(map(id, trainer.callbacks))  # type: ignore[attr-defined]
        self._longest_pause_s = self._not_before_s = 0.0
        # 0 means set-up. Outside a fit no hook would end that before the workers start.
        self.boundaries = 0 if trainer.state.fn == "fit" else 1
        self._at_boundary: dict[str, Batches] = {}
        self._begun_before_epoch = math.inf
        self._ended: list[tuple[int, int]] = []
        self._posted: RankStatus | None = None
        self._stacks: WorkerStacks | None = None
        try:
            self._stacks = WorkerStacks()
        except OSError as error:
            emit("notice", f"StallWatchdog cannot show the workers' stacks: {headline(error)}")
        self._post(RankStatus())
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="memguard-stall", daemon=True)
        self._thread.start()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle as ``None``: a copied callback is not attached to this run."""
        return type(None), ()

    def boundary(self) -> None:
        """A loop starts or ends."""
        self.boundaries += 1
        self._at_boundary = batch_counts(self._trainer)

    def start_epoch(self) -> None:
        self.boundary()
        self._begun_before_epoch = self._at_boundary["train"].begun

    def end_epoch(self) -> None:
        self.boundary()
        if self._distributed and (batches := self._training_batches()):
            # Uneven ranks drift apart for many epochs before one hangs, so the first is kept.
            ended = (self._trainer.current_epoch, batches)
            self._ended = [*self._ended[:1], *self._ended[1:][-2:], ended]
            self._post(RankStatus(ended=self._ended))
        self._begun_before_epoch = math.inf

    def close(self) -> None:
        self._closed.set()
        self._thread.join(3 * _BLOCKED_S)

    def _position(self) -> object:
        """Any change is progress. Under a Tuner, which calls no hook, only the counts move."""
        return self.boundaries, batch_counts(self._trainer)

    def _training_batches(self) -> int:
        """How many of this epoch have begun."""
        batches = batch_counts(self._trainer)["train"]
        return batches.in_epoch if batches.begun > self._begun_before_epoch else 0

    def _run(self) -> None:
        try:
            self._watch()
        except Exception as error:
            self._emit("notice", f"StallWatchdog failed and is off for this run: {headline(error)}")
        finally:
            if self._stacks:
                self._stacks.close()

    def _watch(self) -> None:
        shortest_s = self._timeout_s or USUAL_PATIENCE_S
        tick_s = min(max(shortest_s / 20, 0.005), 2.0)
        position, idle_s, reported, ticked = self._position(), 0.0, False, time.monotonic()
        # `interrupted`, because an error in another callback's `on_exception` skips ours.
        while not self._closed.wait(tick_s) and not self._trainer.interrupted:
            before, ticked = ticked, time.monotonic()
            if (latest := self._position()) != position:
                self._longest_pause_s = max(self._longest_pause_s, idle_s)
                position, idle_s, reported, self._not_before_s = latest, 0.0, False, 0.0
                self._post(RankStatus(ended=self._ended))
                if self._stacks:
                    self._stacks.prune()
            else:
                # A longer gap means that the whole process was suspended, which is no stall.
                idle_s += min(ticked - before, tick_s + 1)
                # From half-way on, so that the ranks know of each other when the first reports.
                if idle_s >= shortest_s / 2 and not reported:
                    reported = self._examine(position, idle_s)

    def _examine(self, position: object, idle_s: float) -> bool:
        """Report a stall if the pause is one. Returns whether it was."""
        stack = traceback.extract_stack(sys._current_frames()[self._main])
        if frames.DEBUGGING.is_in(stack):
            return False
        own = self._status(stack)
        self._post(own)
        if idle_s < max(own.patience_s, self._not_before_s):
            return False
        ranks = self._read_statuses()
        if self._timeout_s is None and own.wait != "data":
            # Another rank may be compiling, or writing the checkpoint.
            self._not_before_s = max((rank.patience_s for rank in ranks.values()), default=0.0)
            if idle_s < self._not_before_s:
                return False
        workers = self._stacks.collect() if self._stacks and own.wait == "data" else []
        text = f"no progress for {idle_s:.1f} s, {describe_stall(own, stack, workers, ranks)}"
        if self._aborts and self._position() == position and not self._closed.is_set():
            self._abort(text)
        self._emit("stall", text)
        return True

    def _status(self, stack: Stack) -> RankStatus:
        trainer, counts = self._trainer, batch_counts(self._trainer)
        stage = getattr(trainer.state.stage, "value", "")
        now = counts.get(stage, Batches())
        since = self._at_boundary.get(stage, now)
        begun, ended = now.begun - since.begun, now.ended - since.ended
        # A Tuner takes the callbacks off the Trainer, and may start before set-up has ended.
        is_tuning = self._callbacks and self._callbacks.isdisjoint(map(id, trainer.callbacks))  # type: ignore[attr-defined]
        in_batch = now.begun > now.ended if is_tuning else begun > ended
        wait = what_waits(stack, in_batch=in_batch, distributed=self._distributed)
        factor = 1 if ended > 0 and (in_batch or wait == "data") else _UNSTEADY_FACTOR
        if frames.COMPILING.is_in(stack) or (frames.CHECKPOINTING.is_in(stack) and wait != "data"):
            factor = _SLOW_WORK_FACTOR
        default_s = max(factor * USUAL_PATIENCE_S, 3 * self._longest_pause_s)
        patience_s = self._timeout_s or default_s
        if is_tuning:
            return RankStatus("in a Tuner's run", wait, patience_s, self._ended)
        if not self.boundaries:  # Building the model and the optimizer is no lack of progress yet.
            return RankStatus("during set-up", wait, max(patience_s, default_s))
        name, batches = _STAGES.get(stage, ""), self._training_batches()
        if in_batch or begun > 0:
            place = f"{'in' if in_batch else 'after'} {name} batch {now.in_epoch - 1}"
        elif wait == "data":
            place = f"before the {'next' if trainer.training and batches else 'first'} {name} batch"
        else:
            place = "between the loops"
        if trainer.state.fn != "fit":
            return RankStatus(place, wait, patience_s)
        is_last = trainer.is_last_batch or batches >= trainer.num_training_batches
        goes_on = trainer.training and begun == ended > 0 and not (is_last or trainer.should_stop)
        running = trainer.current_epoch, batches + (goes_on and wait == "ranks")
        return RankStatus(f"{place} of epoch {running[0]}", wait, patience_s, self._ended, running)

    def _post(self, status: RankStatus) -> None:
        if self._distributed and status != self._posted:
            self._posted = status
            post = partial(exchange.post, "stall", self._trainer.global_rank, json.dumps(status))
            if threading.get_ident() == self._main:  # Near a ulimit, starting a thread can fail.
                post()
            else:
                _call_with_timeout(post)

    def _read_statuses(self) -> dict[int, RankStatus]:
        size = self._trainer.world_size
        posts = (
            _call_with_timeout(exchange.read_posts, "stall", size) if self._distributed else None
        )
        return {rank: RankStatus(*json.loads(post)) for rank, post in enumerate(posts or [])}

    def _abort(self, message: str) -> None:
        """End the process. An exception would not reach a thread that hangs in native code."""
        try:
            message += f"\n  Ending the process with exit code {_ABORT_EXIT_CODE}."
            _call_with_timeout(self._emit, "stall", message)
            _call_with_timeout(sys.stdout.flush)
            # A launcher kills every rank as soon as one ends. Let the others report first.
            time.sleep(5 if self._distributed else 0)
            if self._stacks:
                self._stacks.close()
            # A worker that hangs would never notice that its parent is gone.
            for pid in worker_pids():
                with contextlib.suppress(psutil.Error):
                    psutil.Process(pid).kill()
        finally:
            os._exit(_ABORT_EXIT_CODE)


def _call_with_timeout(call: Callable[..., Any], *args: object) -> Any:
    """Give up on a call that needs a lock, of the store or a stream, that the hung thread holds."""
    results: list[Any] = []
    helper = threading.Thread(target=lambda: results.append(call(*args)), daemon=True)
    helper.start()
    helper.join(_BLOCKED_S)
    return results[0] if results else None
