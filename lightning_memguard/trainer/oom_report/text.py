"""Puts the OOM report into words."""

import linecache
import traceback
from collections.abc import Iterator

from lightning_memguard.diagnosis.advice.sites import KnownSite
from lightning_memguard.trainer.oom_report.context import FailureContext
from lightning_memguard.trainer.oom_report.holders import is_users
from lightning_memguard.trainer.oom_report.measuring import MemoryAtFailure
from lightning_memguard.units import format_bytes
from lightning_memguard.user_text import private

_ROWS_SHOWN = 3
_ADVICE_SHOWN = 4
_NAMED_ACTIVITIES = ("weights", "load", "save", "other")
_STAGE_WORDS = {"validate": "validation", "test": "testing", "predict": "prediction"}


def describe_place(context: FailureContext, site: KnownSite | None, hook: str | None) -> str:
    """As in "in backward (batch 2: ...)". The batch is named only if it has a part in it."""
    stage = _STAGE_WORDS.get(context.stage)
    if context.in_update:
        return "in the optimizer's update"
    if context.phase is None and site is not None and site.activity in _NAMED_ACTIVITIES:
        return f"{site.where}{f' during {stage}' if stage else ''}"
    if context.phase is None and hook is not None:
        return f"in {hook}"
    if context.phase is None and site is not None and site.activity == "hook":
        return site.where
    place = stage or context.phase or ("training" if context.stage else "set-up")
    index = "" if context.batch_index is None else f"batch {context.batch_index}"
    batch = ": ".join(filter(None, [index, context.shapes]))
    return f"in {place} ({batch})" if batch else f"in {place}"


def quote_line(error: BaseException) -> Iterator[str]:
    """The innermost line of the user's own code, or else the innermost of all."""
    lines = list(traceback.walk_tb(error.__traceback__))
    own = [line for line in lines if is_users(line[0])]
    for frame, number in (own or lines)[-1:]:
        file = frame.f_code.co_filename
        source = linecache.getline(file, number).strip()[:120]
        yield f"At {file}:{number}{f': {private(source)}' if source else ''}"


def describe_memory(memory: MemoryAtFailure, context: FailureContext) -> Iterator[str]:
    """What was asked for, and what held the memory."""
    request, breakdown = memory.request, memory.breakdown
    size = format_bytes(request.size_bytes) if request.size_bytes else "memory"
    if request.layer or request.source:
        yield f"It needed {size} for {request}."
    if not breakdown.total_bytes:
        return
    held = f"{format_bytes(breakdown.total_bytes)} on {memory.device}"
    if memory.in_use_bytes > breakdown.total_bytes:
        held += f", of the {format_bytes(memory.in_use_bytes)} that the process has gained"
    if context.offloaded_bytes:
        held += f", with {format_bytes(context.offloaded_bytes)} offloaded"
    if context.phase is not None and context.step_memory is None:
        held += ", without the failed step's own, which are gone"
    yield f"The run's tensors took {held}."
    yield from breakdown.table(_ROWS_SHOWN)


def describe_attempts(context: FailureContext) -> Iterator[str]:
    """What recovery tried, or why it did not."""
    yield from context.attempts
    if context.phase is None and context.not_retried and not context.in_update:
        yield f"Steps are not retried: {context.not_retried}."


def describe_advice(advice: list[str], requested_bytes: int | None) -> Iterator[str]:
    """The advice, or that there is none."""
    if advice:
        yield "What to try, best first:"
        yield from (f"  {each}" for each in advice[:_ADVICE_SHOWN])
    else:
        request = f"a request for {format_bytes(requested_bytes)}" if requested_bytes else "it"
        yield (
            f"Nothing that was measured explains why {request} failed. "
            "Look at the line above, and at what it allocates."
        )
