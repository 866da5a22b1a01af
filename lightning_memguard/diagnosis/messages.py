"""Finds the memory errors in a log or in an exception's text."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import BinaryIO

from lightning_memguard.diagnosis.formats import CUES, FORMATS, Format
from lightning_memguard.diagnosis.log_text import Block, Line, Voice, blocks
from lightning_memguard.diagnosis.sizes import Sizes, read_sizes

MESSAGE_LIMIT_CHARACTERS = 8192

# Tracebacks show source code, such as `if "CUDA out of memory" in str(error):`.
_CODE_AFTER = re.compile(r"""[.:]?["'](?:not)?in""")


@dataclass(frozen=True)
class Message:
    """One occurrence of a known format."""

    format: Format
    sizes: Sizes
    line: Line

    @property
    def is_echo(self) -> bool:
        """Whether any better message about the same memory makes this one redundant."""
        bare = self.format.kind == "allocator" and self.sizes.requested is None
        return self.format.echo or bare


@cache
def _patterns() -> list[tuple[Format, re.Pattern[str]]]:
    return [(known, known.compiled()) for known in FORMATS]


def _has_cue(text: str) -> bool:
    return any(cue in text for cue in CUES)


def _counts(known: Format, match: re.Match[str], voice: Voice) -> bool:
    start, end = match.span()
    if known.starts_line and not voice.breaks_at(start):
        return False
    if known.ends_line and not (voice.breaks_at(end) or voice.text[end] in ':"'):
        return False
    return _CODE_AFTER.match(voice.text, end) is None


def _openings(voice: Voice) -> list[tuple[int, Format]]:
    """Where messages start. Of two that overlap the earlier wins, then the first in the table."""
    matches = [
        (match, known)
        for known, pattern in _patterns()
        for match in pattern.finditer(voice.text)
        if _counts(known, match, voice)
    ]
    openings, end = [], 0
    for match, known in sorted(matches, key=lambda pair: pair[0].start()):
        if match.start() >= end:
            openings.append((match.start(), known))
            if not known.echo:
                end = match.end()
    return openings


def _messages_of(voice: Voice, block: Block) -> Iterator[Message]:
    # A message ends where the next begins. An echo can be a part of it, and ends only its like.
    next_full = len(voice.text)
    next_alike: dict[Format, int] = {}
    for start, known in reversed(_openings(voice)):
        end = min(next_full, next_alike.get(known, next_full), start + MESSAGE_LIMIT_CHARACTERS)
        next_alike[known] = start
        if not known.echo:
            next_full = start
        line = voice.line_at(start)
        if line.offset in block.own:
            yield Message(known, _sizes(known, voice.text[start:end]), line)


def _sizes(known: Format, text: str) -> Sizes:
    if known.kind == "allocator":
        return read_sizes(text)
    # Anything further away than this belongs to some other line of the log.
    return Sizes(requested=read_sizes(text[:100]).requested)


def scan(stream: BinaryIO) -> Iterator[Message]:
    """Every known message in a log, look-alikes included, in the log's order."""
    for block in blocks(stream):
        if _has_cue(block.squeezed()):
            voices = (voice for voice in block.voices() if _has_cue(voice.text))
            found = [m for voice in voices for m in reversed(list(_messages_of(voice, block)))]
            yield from sorted(found, key=lambda message: message.line.offset)


def scan_text(text: str) -> Iterator[Message]:
    """`scan` for a string."""
    return scan(io.BytesIO(text.encode("ascii", "ignore")))


def worth_telling(messages: Iterable[Message]) -> list[Message]:
    """Drop the look-alikes, the doubtful messages that they explain, and the echoes."""
    found = list(messages)
    explained = {m.format.on_host for m in found if m.format.kind == "look_alike"}
    kept = [
        m
        for m in found
        if m.format.kind != "look_alike" and not (m.format.doubt and m.format.on_host in explained)
    ]

    def quality(message: Message) -> tuple[bool, ...]:
        sized = message.sizes.requested is not None
        return (not message.is_echo, sized, message.format.doubt is None)

    best = {
        on_host: max((m for m in kept if m.format.on_host == on_host), key=quality, default=None)
        for on_host in (False, True)
    }
    return [m for m in kept if not m.is_echo or m is best[m.format.on_host]]
