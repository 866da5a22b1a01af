"""Says what a run that stands still waits for, and why."""

import itertools
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from lightning_memguard._compat import frames
from lightning_memguard._compat.frames import Stack
from lightning_memguard.diagnosis.advice import host as advice
from lightning_memguard.host.loaders import describe_shared
from lightning_memguard.probes.process import shared_memory
from lightning_memguard.probes.worker_stacks import WorkerStack

Wait = Literal["data", "step", "hook", "ranks", "backward"]
_WAITS: dict[Wait | None, str] = {
    "data": "waits on data",
    "step": "waits on its own step",
    "hook": "waits on its own code, outside the step",
    "ranks": "waits on other ranks",
    "backward": "waits on other ranks, unless its backward pass itself hangs",
}
_OPENCV = re.compile(r"\bcv2\b|opencv|albumentations")
_OPENMP = re.compile(r"lib[gi]?omp|\b(sklearn|xgboost|lightgbm|numba|faiss)\b")
_LISTED = 8


class RankStatus(NamedTuple):
    """Where a rank is. Ranks exchange it as JSON.

    Attributes:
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


def what_waits(stack: Stack, *, in_batch: bool, distributed: bool) -> Wait:
    # Only the innermost frame counts, since DDP's are also above the module that it wraps.
    if distributed and frames.COLLECTIVE.is_in(stack[-1:]):
        return "ranks"
    if frames.LOADING.is_in(stack):
        return "data"
    if distributed and frames.BACKWARD.is_in(stack[-1:]):
        return "backward"
    return "step" if in_batch else "hook"


def describe_stall(
    own: RankStatus, stack: Stack, workers: Sequence[WorkerStack], ranks: Mapping[int, RankStatus]
) -> str:
    """The verdict, known causes, and then the stacks. ``ranks`` includes this one, under DDP."""
    wait, causes = own.wait, list(_loader_causes(stack, workers))
    if wait in ("ranks", "backward"):
        cause = _uneven_counts(ranks)
        if not cause and any(rank.wait in ("data", "step", "hook") for rank in ranks.values()):
            cause = "The cause is on a rank that waits on data or on itself: see its own report."
        wait = "ranks" if cause else wait
        causes.append(cause or advice.UNMATCHED_COLLECTIVE)
    users_call = max([1, *frames.TRAINER_CALL.positions(stack)]) - 1
    lines = [
        f"{own.place}. The run {_WAITS[wait]}.",
        *causes,
        *_grouped("Rank", {rank: _describe_rank(status) for rank, status in ranks.items()}),
        f"Main thread {_format(stack[users_call:])}",
        *_grouped("Worker pid", {worker.pid: _describe_worker(worker) for worker in workers}),
    ]
    return "\n".join(lines).replace("\n", "\n  ")


def _own_frames(worker: WorkerStack) -> Stack:
    """A forked worker also carries the frames of its parent."""
    return worker.frames[max(frames.WORKER_LOOP.positions(worker.frames), default=0) :]


def _is_idle(worker: WorkerStack) -> bool:
    own = _own_frames(worker)
    return frames.WORKER_LOOP.is_in(own) and frames.QUEUE_GET.is_in(own[1:2])


def _loader_causes(stack: Stack, workers: Sequence[WorkerStack]) -> Iterator[str]:
    forked = [each for each in workers if each.forked and each.frames and not _is_idle(each)]
    evidence = " ".join(f"{w.library} {w.frames[-1].filename} {w.frames[-1].line}" for w in forked)
    if _OPENMP.search(evidence):
        yield f"Likely cause: OpenMP after fork, without its threads. {advice.OPENMP_AFTER_FORK}"
    elif (is_likely := _OPENCV.search(evidence)) or (forked and "cv2" in sys.modules):
        cause = f"{'Likely' if is_likely else 'Possible'} cause: OpenCV after fork"
        yield f"{cause}, without its threads. {advice.OPENCV_AFTER_FORK}"
    if workers and frames.RECEIVING.is_in(stack):
        use = describe_shared(shared := shared_memory())
        if shared and shared.used_bytes >= 0.9 * shared.total_bytes:
            yield f"Likely cause: shared memory is full.{use} {advice.MORE_SHARED_MEMORY}"
        elif all(map(_is_idle, workers)):
            yield (
                "Likely cause: every worker is idle, so one failed to send its batch and printed a "
                f"traceback: no shared memory or descriptor was left, or it does not pickle.{use}"
            )


def _uneven_counts(ranks: Mapping[int, RankStatus]) -> str | None:
    shortest: dict[int, tuple[int, int]] = {}  # By epoch: the fewest batches, and their rank.
    counts = []
    for rank, status in ranks.items():
        for epoch, count in status.ended:
            shortest[epoch] = min(shortest.get(epoch, (count, rank)), (count, rank))
            counts.append((epoch, count, rank, ""))
        if status.running:
            counts.append((status.running[0], status.running[1], rank, "at least "))
    for epoch, count, rank, bound in counts:
        fewest, other = shortest.get(epoch, (count, rank))
        if count > fewest:
            return (
                f"Likely cause: uneven batch counts. In epoch {epoch}, rank {other} had {fewest} "
                f"batches and rank {rank} {bound}{count}. {advice.EVEN_BATCH_COUNTS}"
            )
    return None


def _describe_rank(status: RankStatus) -> str:
    if status.wait is None:
        return "still moves, or has left the run."
    waits = "is in its backward pass" if status.wait == "backward" else _WAITS[status.wait]
    return f"{status.place}, {waits}."


def _describe_worker(worker: WorkerStack) -> str:
    if not worker.frames:
        return f"{worker.status}, gave no stack. Try `py-spy dump --pid PID`."
    return "idle." if _is_idle(worker) else f"{worker.status} {_format(_own_frames(worker))}"


def _grouped(title: str, states: Mapping[int, str]) -> Iterator[str]:
    """Each state once. The odd one out comes first, as it is usually to blame."""
    groups: dict[str, list[str]] = {}
    for number, state in states.items():
        groups.setdefault(state, []).append(str(number))
    for state, numbers in sorted(groups.items(), key=lambda group: len(group[1]))[:_LISTED]:
        more = f" and {len(numbers) - _LISTED} more" if len(numbers) > _LISTED else ""
        yield f"{title} {', '.join(numbers[:_LISTED])}{more}: {state}"


def _format(stack: Stack) -> str:
    """As a traceback, with Lightning's dozens of frames folded so that the user's stand out."""
    text = "(most recent call last):\n"
    for is_lightning, group in itertools.groupby(stack, lambda f: frames.LIGHTNING.is_in([f])):
        shown = list(group)
        if is_lightning and len(shown) > 2:
            text, shown = f"{text}  [{len(shown) - 1} frames of Lightning]\n", shown[-1:]
        text += "".join(traceback.format_list(shown))
    return text.rstrip()
