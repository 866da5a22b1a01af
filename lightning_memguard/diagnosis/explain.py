"""Explains a memory error: its cause, the arithmetic, and what to change."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from lightning_memguard.diagnosis.advice.errors import POINTERS, RunSettings, for_error
from lightning_memguard.diagnosis.advice.sites import failing_function, sites_of
from lightning_memguard.diagnosis.causes import find_cause
from lightning_memguard.diagnosis.classify import classify, text_of
from lightning_memguard.diagnosis.formats import CLUES
from lightning_memguard.diagnosis.messages import ErrorMessage, reportable, scan_text

_REPORTING_TYPES = RuntimeError | OSError | MemoryError
# Any other type, such as a launcher's, may carry a child's traceback, and is read like a log.
_QUOTING_TYPES = ValueError | AssertionError | LookupError | TypeError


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

    cause: str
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
            self.first = self.first._replace(frames=message.frames)


Explanation = tuple[list[tuple[ErrorGroup, Diagnosis]], dict[int, str]]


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
    if isinstance(error_or_text, _REPORTING_TYPES | _QUOTING_TYPES):
        clues = {each.format.kind for each in scan_text(text_of(error_or_text))}
        message = classify(error_or_text)
        return None if message is None else _diagnose(message, clues)
    if not isinstance(error_or_text, BaseException | str):
        raise TypeError(f"explain takes an exception or a str; got {type(error_or_text).__name__}")
    errors, _ = explain_log(scan_text(str(error_or_text)))
    return errors[0][1] if errors else None


def explain_log(messages: Iterable[ErrorMessage]) -> Explanation:
    """A log's errors in a few groups, and by line number its remarks on what is no memory error."""
    groups: dict[object, ErrorGroup] = {}
    clues: dict[str, int] = {}
    for message in messages:
        if (kind := message.format.kind) in CLUES:
            clues.setdefault(kind, message.line.number)
        else:
            key = message.format, message.is_echo, kind != "look_alike" and find_cause(message)[0]
            groups.setdefault(key, ErrorGroup(message)).add(message)
    by_first = {group.first: group for group in groups.values()}
    errors = [(by_first[first], _diagnose(first, clues)) for first in reportable(by_first)]
    return errors, {line: POINTERS[clue] for clue, line in clues.items() if clue in POINTERS}


def _diagnose(message: ErrorMessage, clues: Collection[str]) -> Diagnosis:
    cause, summary = find_cause(message)
    known, sites = message.format, sites_of(message.frames)
    if message.frames:
        where = sites[0].where if sites else f"in {failing_function(message.frames)}"
        summary += f" It was raised {where}."
    advice = for_error(message, cause, sites, RunSettings(clues))
    return Diagnosis(cause, summary, advice, bool(known.doubt), known.device, *message.sizes[:5])
