"""Explains a memory error: its cause, the arithmetic, and what to change."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from lightning_memguard.diagnosis.advice import RunFacts, advise
from lightning_memguard.diagnosis.causes import Cause, find_cause
from lightning_memguard.diagnosis.classify import read_error
from lightning_memguard.diagnosis.formats import Format
from lightning_memguard.diagnosis.messages import Message, scan_text, worth_telling

__all__ = ["Diagnosis", "Finding", "RunFacts", "explain", "explain_log", "explain_run"]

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

    cause: Cause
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
class Finding:
    """The errors in a log that share a kind and a cause.

    Attributes:
        diagnosis: That of the first.
        line: Where the first starts, from 1.
        count: How often the log holds it.
        ranks: The ranks that line prefixes name.
    """

    diagnosis: Diagnosis
    line: int
    count: int = 0
    ranks: set[int] = field(default_factory=set)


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
        return explain_run(error_or_text, RunFacts())
    if not isinstance(error_or_text, BaseException | str):
        raise TypeError(f"explain takes an exception or a str; got {type(error_or_text).__name__}")
    findings = explain_log(scan_text(str(error_or_text)))
    return findings[0].diagnosis if findings else None


def explain_run(error: BaseException, facts: RunFacts) -> Diagnosis | None:
    """Diagnose an exception with what is known about the run that raised it."""
    found = read_error(error)
    return None if found is None else _diagnose(found[0], facts)


def explain_log(messages: Iterable[Message]) -> list[Finding]:
    """Group a log's messages, the first one first. There are few groups, however long the log."""
    groups: dict[tuple[Format, bool, Cause], tuple[Message, Finding]] = {}
    for message in messages:
        key = (message.format, message.is_echo, find_cause(message)[0])
        if key not in groups:
            groups[key] = message, Finding(_diagnose(message, RunFacts()), message.line.number)
        finding = groups[key][1]
        finding.count += 1
        if message.line.rank is not None:
            finding.ranks.add(message.line.rank)
    by_first = dict(groups.values())
    return [by_first[message] for message in worth_telling(by_first)]


def _diagnose(message: Message, facts: RunFacts) -> Diagnosis:
    cause, summary = find_cause(message)
    known, sizes = message.format, message.sizes
    if known.doubt:
        summary += f" The message is ambiguous: it can also mean {known.doubt}."
    return Diagnosis(
        cause=cause,
        summary=summary,
        advice=advise(cause, message, facts),
        ambiguous=known.doubt is not None,
        device=known.device,
        requested=sizes.requested,
        total=sizes.total,
        allocated=sizes.allocated,
        reserved=sizes.reserved,
        free=sizes.free,
    )
