"""Explains a memory error: its cause, the arithmetic, and what to change."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace

from lightning_memguard.diagnosis.advice.errors import RunFacts, advise
from lightning_memguard.diagnosis.advice.sites import PLACES
from lightning_memguard.diagnosis.causes import Cause, find_cause
from lightning_memguard.diagnosis.classify import read_error, text_of
from lightning_memguard.diagnosis.clues import MEMGUARD, POINTERS, SCHEDULERS
from lightning_memguard.diagnosis.formats import Format
from lightning_memguard.diagnosis.messages import ErrorMessage, reportable, scan_text
from lightning_memguard.diagnosis.tracebacks import site_of

__all__ = ["Diagnosis", "ErrorGroup", "RunFacts", "explain", "explain_log", "explain_run"]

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


@dataclass(frozen=True)
class ErrorGroup:
    """The errors in a log that share a kind and a cause.

    Attributes:
        diagnosis: That of the first.
        line: Where the first starts, from 1.
        count: How often the log holds it.
        ranks: The ranks that line prefixes name.
    """

    diagnosis: Diagnosis
    line: int
    count: int
    ranks: set[int]


@dataclass(frozen=True)
class Pointer:
    """One line about a failure that is no memory error, and the log's line that first shows it."""

    line: int
    text: str


@dataclass(frozen=True)
class Explanation:
    """All that a log shows."""

    groups: list[ErrorGroup]
    pointers: list[Pointer]


@dataclass
class _Group:
    first: ErrorMessage
    count: int = 0
    ranks: set[int] = field(default_factory=set)

    def add(self, message: ErrorMessage) -> None:
        self.count += 1
        if message.line.rank is not None:
            self.ranks.add(message.line.rank)
        # A logger may print an error by itself before Python prints it with its traceback.
        if message.site and not self.first.site and message.sizes == self.first.sizes:
            self.first = replace(self.first, site=message.site)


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
    groups = explain_log(scan_text(str(error_or_text))).groups
    return groups[0].diagnosis if groups else None


def explain_run(error: BaseException, facts: RunFacts) -> Diagnosis | None:
    """Diagnose an exception with what is known about the run that raised it."""
    found = read_error(error)
    if found is None:
        return None
    message, inner = found
    site = message.site
    if site is None and message.format.has_own_traceback:
        site = site_of(error) if inner is error else site_of(error, inner)
    if facts.in_optimizer_step:
        site = "optimizer"
    elif facts.guarded and site == "optimizer":
        site = None  # Recovery knows better whether the update had begun.
    clues = {each.format for each in scan_text(text_of(error))}
    return _diagnose(replace(message, site=site), _with_clues(facts, clues))


def explain_log(messages: Iterable[ErrorMessage]) -> Explanation:
    """Group a log's messages, the first one first. There are few groups, however long the log."""
    tallies: dict[tuple[Format, bool, Cause], _Group] = {}
    clues: dict[Format, int] = {}
    for message in messages:
        if message.format.kind == "clue":
            clues.setdefault(message.format, message.line.number)
        else:
            key = (message.format, message.is_echo, find_cause(message)[0])
            tallies.setdefault(key, _Group(message)).add(message)
    facts = _with_clues(RunFacts(), clues)
    by_first = {group.first: group for group in tallies.values()}
    groups = [
        ErrorGroup(
            _diagnose(first, facts), first.line.number, by_first[first].count, by_first[first].ranks
        )
        for first in reportable(by_first)
    ]
    pointers = [Pointer(line, POINTERS[clue]) for clue, line in clues.items() if clue in POINTERS]
    return Explanation(groups, pointers)


def _with_clues(facts: RunFacts, clues: Container[Format]) -> RunFacts:
    request = next((line for clue, line in SCHEDULERS.items() if clue in clues), None)
    return replace(facts, guarded=facts.guarded or MEMGUARD in clues, memory_request=request)


def _diagnose(message: ErrorMessage, facts: RunFacts) -> Diagnosis:
    cause, summary = find_cause(message)
    known, sizes = message.format, message.sizes
    if message.site:
        summary += f" It was raised {PLACES[message.site]}."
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
