"""Explains a memory error: its cause, the arithmetic, and what to change."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lightning_memguard.diagnosis.advice.errors import RunSettings, for_error
from lightning_memguard.diagnosis.advice.sites import failing_function, sites_of
from lightning_memguard.diagnosis.catalog import MEMGUARD, NOT_EXPANDABLE, POINTERS, SCHEDULERS
from lightning_memguard.diagnosis.causes import OOMCause, find_cause
from lightning_memguard.diagnosis.classify import read_error, text_of
from lightning_memguard.diagnosis.formats import Format
from lightning_memguard.diagnosis.messages import ErrorMessage, reportable, scan_text
from lightning_memguard.diagnosis.tracebacks import frames_of

# The first three report memory errors, and the rest can only quote one. Any other type, such as a
# launcher's, may carry a child process's traceback, and is read like a log.
_JUDGED_BY_TYPE = (
    *(RuntimeError, OSError, MemoryError),
    *(ValueError, AssertionError, LookupError, TypeError),
)


@dataclass(frozen=True)
class Diagnosis:
    """Why memory ran out. ``str()`` gives the text for a terminal.

    Sizes are in bytes, and None where the message does not give them.

    Attributes:
        cause: ``too_large``, ``absurd_request``, ``fragmentation``, ``other_process``,
            ``other_library``, ``process_cap``, ``host_memory``, ``shared_memory`` or ``unknown``.
        summary: The reasoning, with the figures.
        advice: Remedies, best first.
        ambiguous: Whether the message can also mean something other than memory.
        device: ``cuda``, ``hip``, ``mps``, ``xpu``, ``cpu``, ``shm`` or ``unknown``.
        requested: The allocation that failed.
        total: The device's capacity.
        allocated: What live tensors held.
        reserved: What torch held: live tensors and its cache.
        free: What the device had left.
    """

    cause: OOMCause
    summary: str
    advice: tuple[str, ...]
    ambiguous: bool
    device: str
    requested: int | None = None
    total: int | None = None
    allocated: int | None = None
    reserved: int | None = None
    free: int | None = None

    def __str__(self) -> str:
        remedies = (f"  {remedy}" for remedy in self.advice)
        heading = f"Cause: {self.cause} ({self.device})"
        return "\n".join([heading, self.summary, "What to try, best first:", *remedies])


@dataclass
class ErrorGroup:
    """The errors in a log that share a format and a cause, and the ranks that wrote them."""

    first: ErrorMessage
    count: int = 0
    ranks: set[int] = field(default_factory=set)

    def add(self, message: ErrorMessage) -> None:
        self.count += 1
        if message.line.rank is not None:
            self.ranks.add(message.line.rank)
        # A logger may print an error by itself before Python prints it with its traceback.
        if not self.first.frames and message.sizes == self.first.sizes:
            self.first = replace(self.first, frames=message.frames)


class Explanation(NamedTuple):
    """A log's errors, and by line number its remarks on what only looks like a memory error."""

    errors: list[tuple[ErrorGroup, Diagnosis]]
    pointers: list[tuple[int, str]]


def explain(error_or_text: BaseException | str) -> Diagnosis | None:
    """Diagnose an exception, a message, or the first memory error in a log.

    Returns:
        None if it is no memory error.

    Raises:
        TypeError: If given neither an exception nor a string.

    Example:
        >>> explain("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.").cause
        'host_memory'
    """
    if isinstance(error_or_text, _JUDGED_BY_TYPE):
        return _explain_exception(error_or_text)
    if not isinstance(error_or_text, BaseException | str):
        raise TypeError(f"explain takes an exception or a str; got {type(error_or_text).__name__}")
    errors = explain_log(scan_text(str(error_or_text))).errors
    return errors[0][1] if errors else None


def explain_log(messages: Iterable[ErrorMessage]) -> Explanation:
    """Group a log's messages, the first one first. There are few groups, however long the log."""
    groups: dict[tuple[Format, bool, OOMCause], ErrorGroup] = {}
    clues: dict[Format, int] = {}
    for message in messages:
        if message.format.kind == "clue":
            clues.setdefault(message.format, message.line.number)
        else:
            key = (message.format, message.is_echo, find_cause(message)[0])
            groups.setdefault(key, ErrorGroup(message)).add(message)
    by_first = {group.first: group for group in groups.values()}
    return Explanation(
        [(by_first[first], _diagnose(first, clues)) for first in reportable(by_first)],
        [(line, POINTERS[clue]) for clue, line in clues.items() if clue in POINTERS],
    )


def _explain_exception(error: BaseException) -> Diagnosis | None:
    if (found := read_error(error)) is None:
        return None
    message, inner = found
    # The text has frames of its own if the error comes from a worker.
    if not message.frames and message.format.has_own_traceback:
        message = replace(message, frames=frames_of(*dict.fromkeys((error, inner))))
    return _diagnose(message, {each.format for each in scan_text(text_of(error))})


def _diagnose(message: ErrorMessage, clues: Container[Format]) -> Diagnosis:
    cause, summary = find_cause(message)
    known, sizes, sites = message.format, message.sizes, list(sites_of(message.frames))
    if sites:
        summary += f" It was raised {sites[0].where}."
    elif message.frames:
        summary += f" It was raised in {failing_function(message.frames)}."
    request = next((line for clue, line in SCHEDULERS.items() if clue in clues), None)
    settings = RunSettings(
        can_expand_segments=NOT_EXPANDABLE not in clues,
        is_guarded=MEMGUARD in clues,
        memory_request=request,
    )
    return Diagnosis(
        cause=cause,
        summary=summary,
        advice=for_error(message, cause, sites, settings),
        ambiguous=known.doubt is not None,
        device=known.device,
        requested=sizes.requested,
        total=sizes.total,
        allocated=sizes.allocated,
        reserved=sizes.reserved,
        free=sizes.free,
    )
