"""Decides how long a run may stand still, and says what it waits for."""

import itertools
import re
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lightning_memguard._compat import frames
from lightning_memguard._compat.frames import Stack
from lightning_memguard.diagnosis.advice import host as advice
from lightning_memguard.host.messages import describe_shared
from lightning_memguard.probes.process import SharedMemory
from lightning_memguard.probes.worker_stacks import WorkerStack

Wait = Literal["data", "step", "hook", "ranks", "backward"]

USUAL_PATIENCE_S = 300.0
# Under the 30 minutes after which Lightning's process group gives up without saying why.
_UNSTEADY_FACTOR = 4
_SLOW_WORK_FACTOR = 12

_WAITS: dict[Wait, str] = {
    "data": "waits on data",
    "step": "waits on its own step",
    "hook": "waits on its own code, outside the step",
    "ranks": "waits on other ranks",
    "backward": "waits on other ranks, unless its backward pass itself hangs",
}
_OPENCV = re.compile(r"\bcv2\b|opencv|albumentations")
_OPENMP = re.compile(r"lib[gi]?omp|\b(sklearn|xgboost|lightgbm|numba|faiss)\b")
_LISTED = 8


@dataclass(frozen=True)
class RankStatus:
    """Where a rank is. Ranks exchange it as JSON.

    Attributes:
        place: In words, such as ``in training batch 3 of epoch 0``.
        wait: What it waits for, or ``None`` while it moves.
        patience_s: How long it means to stand still before it reports.
        ended: Pairs of an epoch that it ended and its number of training batches.
        running: The current epoch, and the fewest training batches that it can turn out to have.
    """

    place: str = ""
    wait: Wait | None = None
    patience_s: float = 0.0
    ended: Sequence[Sequence[int]] = ()
    running: Sequence[int] | None = None


@dataclass(frozen=True)
class Stall:
    """What was seen of a run that stands still. ``ranks`` includes this rank, if there are any."""

    idle_s: float
    own: RankStatus
    stack: Stack
    workers: Sequence[WorkerStack] = ()
    ranks: Mapping[int, RankStatus] = field(default_factory=dict)
    shared: SharedMemory | None = None
    has_opencv: bool = False


def what_waits(stack: Stack, *, in_batch: bool, distributed: bool) -> Wait:
    """What the training thread waits for."""
    if distributed and frames.is_in_collective(stack):
        return "ranks"
    if frames.is_loading(stack):
        return "data"
    if distributed and frames.is_in_backward(stack):
        return "backward"
    return "step" if in_batch else "hook"


def default_patience_s(stack: Stack, *, steady: bool, longest_pause_s: float) -> float:
    """How long to wait without a timeout. ``steady``: at a batch that is not a loop's first."""
    factor = 1 if steady else _UNSTEADY_FACTOR
    if frames.is_slow_by_nature(stack):
        factor = _SLOW_WORK_FACTOR
    return max(factor * USUAL_PATIENCE_S, 3 * longest_pause_s)


def describe_stall(stall: Stall) -> str:
    """The message of a ``stall`` event: the verdict, known causes, and then the stacks."""
    wait = stall.own.wait
    assert wait is not None
    if wait == "backward" and (_has_culprit(stall.ranks) or _uneven_counts(stall.ranks)):
        wait = "ranks"
    lines = [
        f"no progress for {round(stall.idle_s, 1):g} s, {stall.own.place}. The run {_WAITS[wait]}.",
        *_loader_causes(stall),
        *_rank_causes(stall),
        *_describe_ranks(stall.ranks),
        "Main thread (most recent call last):",
        *_format(frames.from_trainer_call(stall.stack)),
        *_describe_workers(stall.workers),
    ]
    return "\n  ".join(lines)


def _loader_causes(stall: Stall) -> list[str]:
    causes = []
    busy = [worker for worker in stall.workers if not frames.is_idle_worker(worker.frames)]
    forked = [worker for worker in busy if worker.forked and worker.frames]
    evidence = " ".join(
        f"{worker.library} {worker.frames[-1].filename} {worker.frames[-1].line}"
        for worker in forked
    )
    if _OPENMP.search(evidence):
        causes.append(
            "Likely cause: OpenMP after fork. A forked worker waits for threads that only its "
            f"parent has. {advice.OPENMP_AFTER_FORK}"
        )
    elif _OPENCV.search(evidence) or (forked and stall.has_opencv):
        causes.append(
            f"{'Likely' if _OPENCV.search(evidence) else 'Possible'} cause: OpenCV after fork, "
            f"whose thread pool does not survive it. {advice.OPENCV_AFTER_FORK}"
        )
    if stall.workers and frames.is_receiving(stall.stack):
        shared = stall.shared
        if shared and shared.used_bytes >= 0.9 * shared.total_bytes:
            causes.append(
                f"Likely cause: shared memory is full; {describe_shared(shared)}. "
                f"{advice.MORE_SHARED_MEMORY}"
            )
        elif not busy:
            now = f" ({describe_shared(shared)})" if shared else ""
            causes.append(
                "Likely cause: every worker is idle, so one failed to send its batch and printed a "
                f"traceback. That happens when a batch does not fit in shared memory{now}, when "
                "file descriptors run out, and when a batch does not pickle."
            )
    return causes


def _rank_causes(stall: Stall) -> list[str]:
    if stall.own.wait not in ("ranks", "backward"):
        return []
    if uneven := _uneven_counts(stall.ranks):
        return [f"Likely cause: uneven batch counts. {uneven} {advice.EVEN_BATCH_COUNTS}"]
    if _has_culprit(stall.ranks):
        return ["The cause is on a rank that waits on data or on itself: see its own report."]
    return [advice.UNMATCHED_COLLECTIVE]


def _has_culprit(ranks: Mapping[int, RankStatus]) -> bool:
    return any(rank.wait in ("data", "step", "hook") for rank in ranks.values())


def _uneven_counts(ranks: Mapping[int, RankStatus]) -> str | None:
    shortest: dict[int, tuple[int, int]] = {}
    for rank, status in ranks.items():
        for epoch, count in status.ended:
            shortest[epoch] = min(shortest.get(epoch, (count, rank)), (count, rank))
    for rank, status in ranks.items():
        counts = [(epoch, count, "") for epoch, count in status.ended]
        if status.running:
            counts.append((status.running[0], status.running[1], "at least "))
        for epoch, count, bound in counts:
            fewest, other = shortest.get(epoch, (count, rank))
            if count > fewest:
                return (
                    f"In epoch {epoch}, rank {other} had {fewest} batches and rank {rank} "
                    f"{bound}{count}."
                )
    return None


def _describe_ranks(ranks: Mapping[int, RankStatus]) -> list[str]:
    groups: dict[str, list[int]] = {}
    for rank, status in ranks.items():
        moving = "still moves, or has left the run"
        waits = "is in its backward pass" if status.wait == "backward" else None
        state = f"{status.place}, {waits or _WAITS[status.wait]}" if status.wait else moving
        groups.setdefault(state, []).append(rank)
    # The odd one out comes first, as it is usually to blame.
    ordered = sorted(groups.items(), key=lambda group: len(group[1]))[:_LISTED]
    return [f"Rank {_listed(members)}: {state}." for state, members in ordered]


def _describe_workers(workers: Sequence[WorkerStack]) -> list[str]:
    groups: dict[tuple[str, ...], list[int]] = {}
    for worker in workers:
        if not worker.frames:
            lines = [f"{worker.status}, gave no stack. Try `py-spy dump --pid PID`."]
        elif frames.is_idle_worker(worker.frames):
            lines = ["idle."]
        else:
            stack = _format(frames.from_worker_loop(worker.frames))
            lines = [f"{worker.status} (most recent call last):", *stack]
        groups.setdefault(tuple(lines), []).append(worker.pid)
    return [
        line
        for (state, *stack), pids in groups.items()
        for line in (f"Worker pid {_listed(pids)}: {state}", *stack)
    ]


def _format(stack: Stack) -> list[str]:
    """As a traceback, with Lightning's dozens of frames folded so that the user's stand out."""
    lines = []
    for is_lightning, group in itertools.groupby(stack, frames.is_lightning):
        shown = list(group)
        if is_lightning and len(shown) > 2:
            lines.append(f"  [{len(shown) - 1} frames of Lightning]")
            shown = shown[-1:]
        lines += "".join(traceback.format_list(shown)).splitlines()
    return lines


def _listed(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - _LISTED} more" if len(numbers) > _LISTED else ""
    return ", ".join(map(str, numbers[:_LISTED])) + more
