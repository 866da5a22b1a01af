"""Finds the memory errors in a log or in an exception's text."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import BinaryIO

from lightning_memguard.diagnosis.catalog import FORMATS
from lightning_memguard.diagnosis.formats import Format
from lightning_memguard.diagnosis.log_text import LogBlock, LogLine, ProcessOutput, blocks, words_of
from lightning_memguard.diagnosis.sizes import Sizes, read_request, read_sizes
from lightning_memguard.diagnosis.tracebacks import Frame, frames_before

MESSAGE_LIMIT_CHARACTERS = 8192

# Tracebacks show source code, such as `if "CUDA out of memory" in str(error):`.
_CODE_AFTER = re.compile(r"""[.:]?["'](?:not)?in""")


@dataclass(frozen=True)
class ErrorMessage:
    """One occurrence of a known format, with the frames of the traceback before it."""

    format: Format
    sizes: Sizes
    line: LogLine
    frames: tuple[Frame, ...] = ()

    @property
    def is_echo(self) -> bool:
        """Whether any better message about the same memory makes this one redundant."""
        bare = self.format.kind == "allocator" and self.sizes.requested is None
        return self.format.echo or bare


@dataclass(frozen=True)
class CompiledPattern:
    """A pattern, ready to run. Squeezed text has no lines, so ``^`` and ``$`` become flags.

    Attributes:
        cues: Words that every match holds. Most of a log lacks them, and needs no search.
    """

    format: Format
    source: str
    cues: frozenset[str]
    starts_line: bool
    ends_line: bool

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.source)


def _cues(source: str) -> frozenset[str]:
    """The runs of letters outside a pattern's escapes, classes, groups and repeats."""
    source = re.sub(r"\[.*?\]", " ", re.sub(r"\\.", " ", source))
    while "(" in source:
        source = re.sub(r"\([^()]*\)", " ", source)
    return frozenset(re.findall("[a-z]+", re.sub("[a-z][?*+{]", " ", source)))


@cache
def spellings() -> list[CompiledPattern]:
    """Every pattern of every format, in the table's order."""

    def ready(known: Format, pattern: str) -> CompiledPattern:
        source = pattern.replace(" ", "").removeprefix("^").removesuffix("$")
        return CompiledPattern(known, source, _cues(source), pattern[0] == "^", pattern[-1] == "$")

    return [ready(known, pattern) for known in FORMATS for pattern in known.patterns]


def _candidates(words: str) -> list[CompiledPattern]:
    present = cache(words.__contains__)
    return [spelling for spelling in spellings() if all(map(present, spelling.cues))]


def _matches(spelling: CompiledPattern, output: ProcessOutput) -> Iterator[tuple[int, int, Format]]:
    for match in spelling.regex.finditer(output.text):
        start, end = match.span()
        if (
            (not spelling.starts_line or output.breaks_at(start))
            and (not spelling.ends_line or output.breaks_at(end))
            and not _CODE_AFTER.match(output.text, end)
        ):
            yield start, end, spelling.format


def _openings(output: ProcessOutput) -> list[tuple[int, Format]]:
    """Where messages start. Of two that overlap the earlier wins; an echo, only over its like."""
    matches = [
        m for spelling in _candidates(words_of(output.text)) for m in _matches(spelling, output)
    ]
    openings, taken_until = [], 0
    echo_until: dict[Format, int] = {}
    for start, end, known in sorted(matches, key=lambda match: match[0]):
        if start >= max(taken_until, echo_until.get(known, 0)):
            openings.append((start, known))
            if known.echo:
                echo_until[known] = end
            else:
                taken_until = end
    return openings


def _messages_of(output: ProcessOutput, block: LogBlock) -> list[ErrorMessage]:
    found = []
    openings = _openings(output)
    tracebacks = list(_tracebacks(output, openings))
    # A message ends where the next begins. An echo can be a part of it, and ends only its like.
    next_full = len(output.text)
    next_alike: dict[Format, int] = {}
    for (start, known), frames in zip(reversed(openings), reversed(tracebacks), strict=True):
        end = min(next_full, next_alike.get(known, next_full), start + MESSAGE_LIMIT_CHARACTERS)
        next_alike[known] = start
        if not known.echo:
            next_full = start
        line = output.line_at(start)
        if line.offset in block.own:
            found.append(ErrorMessage(known, _sizes(known, output.text[start:end]), line, frames))
    return found[::-1]


def _tracebacks(
    output: ProcessOutput, openings: list[tuple[int, Format]]
) -> Iterator[tuple[Frame, ...]]:
    """A message's traceback starts after the message before it, so no text is read often."""
    last_full = 0
    last_alike: dict[Format, int] = {}
    for start, known in openings:
        earliest = max(last_full, last_alike.get(known, 0))
        yield frames_before(output, earliest, start) if known.has_own_traceback else ()
        last_alike[known] = start
        if not known.echo:
            last_full = start


def _sizes(known: Format, text: str) -> Sizes:
    if known.kind == "allocator":
        return read_sizes(text)
    # Anything further away than this belongs to some other line of the log.
    return Sizes(requested=read_request(text[:100]))


def scan(stream: BinaryIO) -> Iterator[ErrorMessage]:
    """Every known message in a log, clues and look-alikes included, in the log's order."""
    for block in blocks(stream):
        candidates = _candidates(block.words())
        text = block.squeezed() if candidates else ""
        if any(spelling.regex.search(text) for spelling in candidates):
            found = [m for output in block.outputs() for m in _messages_of(output, block)]
            yield from sorted(found, key=lambda message: message.line.offset)


def scan_text(text: str) -> Iterator[ErrorMessage]:
    """`scan` for a string."""
    return scan(io.BytesIO(text.encode("utf-8", "ignore")))


def reportable(messages: Iterable[ErrorMessage]) -> list[ErrorMessage]:
    """Drop clues, look-alikes, the doubtful messages that they explain, and the echoes."""
    found = [m for m in messages if m.format.kind != "clue"]
    explained = {m.format.on_host for m in found if m.format.kind == "look_alike"}
    kept = [
        m
        for m in found
        if m.format.kind != "look_alike" and not (m.format.doubt and m.format.on_host in explained)
    ]

    kept = [m for m in kept if m.format.kind != "unplaced"] or kept

    def quality(message: ErrorMessage) -> tuple[bool, ...]:
        sized = message.sizes.requested is not None
        return (not message.is_echo, sized, message.format.doubt is None)

    best = {
        on_host: max((m for m in kept if m.format.on_host == on_host), key=quality, default=None)
        for on_host in (False, True)
    }
    return [m for m in kept if not m.is_echo or m is best[m.format.on_host]]
