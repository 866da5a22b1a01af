"""Finds the memory errors in a log or in an exception's text."""

import io
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import BinaryIO, NamedTuple

from lightning_memguard.diagnosis.catalog import ERRORS
from lightning_memguard.diagnosis.formats import CLUES, LOOK_ALIKES, Format
from lightning_memguard.diagnosis.log_text import LogLine, ProcessOutput, blocks, words_of
from lightning_memguard.diagnosis.sizes import Sizes, read_size, read_sizes
from lightning_memguard.diagnosis.tracebacks import Frame, frames_before

_MESSAGE_CHARACTERS = 8192
# Tracebacks show source code, such as `if "CUDA out of memory" in str(error):`.
_CODE_AFTER = re.compile(r"""[.:]?["'](?:not)?in""")
# Clues are first, so that an error which starts at the same place does not hide one.
_FORMATS = {Format(name, echo=True): each for name, each in CLUES.items()} | ERRORS | LOOK_ALIKES


class ErrorMessage(NamedTuple):
    """One occurrence of a known format, with the frames of its traceback."""

    format: Format
    sizes: Sizes = Sizes()
    line: LogLine = LogLine(0, 1, None)
    frames: tuple[Frame, ...] = ()

    @property
    def is_echo(self) -> bool:
        """Whether any better message about the same memory makes this one redundant."""
        bare = self.format.kind == "allocator" and self.sizes.requested is None
        return self.format.echo or bare


def scan(stream: BinaryIO) -> Iterator[ErrorMessage]:
    """Every known message in a log, clues and look-alikes included, in the log's order."""
    for block in blocks(stream):
        # Splitting a block into lines is slow, so two quicker looks come first.
        candidates = _candidates(block.words())
        text = block.squeezed() if candidates else ""
        if any(re.search(_source(pattern), text) for pattern, _ in candidates):
            found = [m for output in block.outputs() for m in _messages_of(output, block.own)]
            yield from sorted(found, key=lambda message: message.line.offset)


def scan_text(text: str) -> Iterator[ErrorMessage]:
    return scan(io.BytesIO(text.encode("utf-8", "ignore")))


def reportable(messages: Iterable[ErrorMessage]) -> list[ErrorMessage]:
    """Drop clues, look-alikes, the doubtful messages that they explain, and the echoes."""
    found = [m for m in messages if m.format.kind not in CLUES]
    explained = {m.format.on_host for m in found if m.format.kind == "look_alike"}
    errors = [m for m in found if m.format.kind != "look_alike"]
    kept = [m for m in errors if not (m.format.doubt and m.format.on_host in explained)]
    kept = [m for m in kept if m.format.kind != "unplaced"] or kept
    ranked = sorted(
        kept, key=lambda m: (m.is_echo, m.sizes.requested is None, bool(m.format.doubt))
    )
    best = {m.format.on_host: m for m in reversed(ranked)}
    return [m for m in kept if not m.is_echo or m is best[m.format.on_host]]


def _source(pattern: str) -> str:
    """Squeezed text has no lines, so `_openings` checks ``^`` and ``$`` itself."""
    return pattern.replace(" ", "").removeprefix("^").removesuffix("$")


@cache
def _cues(pattern: str) -> list[str]:
    """The words in every match: those outside the escapes, classes, groups and repeats."""
    source = re.sub(r"\[.*?\]", " ", re.sub(r"\\.", " ", _source(pattern)))
    while "(" in source:
        source = re.sub(r"\([^()]*\)", " ", source)
    return re.findall("[a-z]+", re.sub("[a-z][?*+{]", " ", source))


def _candidates(words: str) -> list[tuple[str, Format]]:
    is_present = cache(words.__contains__)
    patterns = ((pattern, known) for known, each in _FORMATS.items() for pattern in each)
    return [(pattern, known) for pattern, known in patterns if all(map(is_present, _cues(pattern)))]


def _openings(output: ProcessOutput) -> Iterator[tuple[int, Format]]:
    """Where messages start. Of two that overlap the earlier wins; an echo, only over its like."""
    matches = [
        (match, known)
        for pattern, known in _candidates(words_of(output.text))
        for match in re.finditer(_source(pattern), output.text)
        if (pattern[0] != "^" or output.breaks_at(match.start()))
        and (pattern[-1] != "$" or output.breaks_at(match.end()))
        and not _CODE_AFTER.match(output.text, match.end())
    ]
    taken_until: dict[Format | None, int] = {None: 0}
    for match, known in sorted(matches, key=lambda each: each[0].start()):
        if match.start() >= max(taken_until[None], taken_until.get(known, 0)):
            taken_until[known if known.echo else None] = match.end()
            yield match.start(), known


def _previous(openings: Iterable[tuple[int, Format]], edge: int) -> Iterator[int]:
    """For each opening, the one before it in this order. An echo counts only for its like."""
    echoes: dict[Format, int] = {}
    for start, known in openings:
        yield echoes.get(known, edge)
        echoes[known] = start
        if not known.echo:
            edge, echoes = start, {}


def _messages_of(output: ProcessOutput, offsets: range) -> Iterator[ErrorMessage]:
    """A message and its traceback end at its neighbours, so no text is read often."""
    openings = list(_openings(output))
    ends = list(_previous(reversed(openings), len(output.text)))[::-1]
    for (start, known), earliest, end in zip(openings, _previous(openings, 0), ends, strict=True):
        if (line := output.line_at(start)).offset not in offsets:
            continue
        text = output.text[start : min(end, start + _MESSAGE_CHARACTERS)]
        if known.kind == "allocator":
            sizes = read_sizes(text)
        else:
            # A size further away is another line's. CuPy groups digits, and old torch says "0GB".
            sizes = Sizes(read_size(text[:100].replace(",", ""), "requested") or None)
        frames = frames_before(output, earliest, start) if known.has_own_traceback else ()
        yield ErrorMessage(known, sizes, line, frames)
