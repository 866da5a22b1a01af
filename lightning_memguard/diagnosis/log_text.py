"""Turns a log, as people save or paste it, into text that patterns can be run on.

Nearly every phrase of interest is ASCII, so a log is never decoded: bytes that cannot be part of a
phrase are dropped, which covers UTF-8, UTF-16 and the legacy code pages alike. What remains is
*squeezed*: lower case, with no line prefixes, blanks or line breaks.
"""

import re
import string
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import BinaryIO, NamedTuple

from lightning_memguard.units import KIB

LINE_LIMIT_BYTES = 512 * KIB
_CONTEXT_BYTES = 32 * KIB

_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
# '%' is what UTF-16 leaves of a box's border; '*' and '`' are Markdown.
_NOISE = bytes(set(range(256)) - set(range(32, 127)) - set(b"\t\n\r\x1b")) + b"%*`"
_BLANKS = b" \t\n\r\x1b|\\"
_DIGITS_ALIKE = bytes.maketrans(string.digits.encode(), b"0" * 10)
_LETTERS_ONLY = {code: " " for code in range(128) if not chr(code).islower()}
# A failed import on Windows gives no error number, only these words in the system's language.
_PAGING_FILE = re.compile(
    "页面文件太小|分頁檔太小|ページング ファイルが小さすぎ|페이징 파일이 너무 작"
    "|Файл подкачки слишком мал".encode()
)
# All that a shell says of a kill, often at the end of a progress bar.
_KILLED = ("已杀死", "強制終了", "Убито", "Getötet")

_COLOUR = re.compile(rb"\x1b\[[\d;?]{0,32}[a-z]")
# An escape character as JSON, repr(), `cat -v` and syslog spell it, or lost in a paste.
_SPELLED_COLOUR = re.compile(rb"(?:\\u001b|\\x1b|\\033|\^\[|#033|esc)?\[[\d;]{1,32}m")
_COLOUR_CUE = re.compile(rb"\[[\d;]{1,32}m")
_SPELLED_BREAK = re.compile(rb"\\[nr]")
_SPELLED_CHARACTER = re.compile(rb"\\(?:u[\da-f]{4}|t)")
_STRING_END = re.compile(rb'",?(?=\r?\n)')
# A notebook stores an error's text by itself, and again in the traceback.
_NOTEBOOK_COPY = re.compile(rb'\n *"evalue":.*(?=\n.*\n *"traceback": \[\r?\n)')
_PREFIX = re.compile(
    rb"""[\r\n](?:[ \t|]{0,64}(?![ \t|])(?:
        \[(?:rank|default)\ ?(?P<rank>\d{1,5})\]:?      # torch.distributed, torchrun --tee
      | (?P<task>\d{1,5}):(?=\ |[\r\n])                 # srun --label
      | \[\d,(?P<mpi>\d{1,5})\]<std(?:err|out)>:        # mpirun --tag-output
      | \([\w.\ ]{0,40}pid=(?P<pid>\d{1,8})[^)\r\n]{0,40}\)  # Ray
      | (?:[a-z]{4,8}\ (?=\d\d-))?                      # a time, with or without date and level
        \[?(?:(?:\d{4}[-/])?\d\d[-/]\d\d[t\ ])?\d\d:\d\d:\d\d
        (?:[.,]\d{1,9})?(?:z|[+-]\d\d:?\d\d)?\]?
        (?:[\ |-]{1,3}\[?(?:error|warning|info|critical)\]?(?:\ -)?(?=\ ))?
        (?:\ \[\w{1,64}\.py:\d{1,6}\])?
      | [a-z]{3}\ [\ \d]\d\ \d\d:\d\d:\d\d\ [\w.-]{1,64}\ [\w.-]{1,64}(?:\[\d{1,8}\])?:  # syslog
      | \d{1,7}\.\ds[\t\ ]\d{1,7}[\t\ ]                 # Kaggle
      | std(?:err|out)(?::|\ [fp]\ )                    # accelerate, containerd
      | [\w.-]{1,40}[-_]\d{1,3}\ {1,32}\|               # docker compose
      | e\ {3}                                          # pytest
      | [">]
    )){1,6}""",
    re.VERBOSE,
)


def _clean(raw: bytes) -> bytes:
    """Drop colour codes and foreign bytes. A break that starts no line of the file becomes CR."""
    if b"DLL load failed" in raw:
        raw = _PAGING_FILE.sub(b"paging file is too small", raw)
    for words in _KILLED:
        raw = raw.replace(words.encode(), b"\rkilled")
    text = _COLOUR.sub(b"", raw.translate(_LOWER, _NOISE))
    if _COLOUR_CUE.search(text):
        text = _SPELLED_COLOUR.sub(b"", text)
    if b'"evalue"' in text:
        text = _NOTEBOOK_COPY.sub(b"\n", text)
    text = _STRING_END.sub(b"", text)
    return _SPELLED_CHARACTER.sub(b"", _SPELLED_BREAK.sub(b"\r", text))


def _squeeze(text: bytes) -> str:
    return text.translate(None, _BLANKS).decode("ascii")


def words_of(squeezed: str) -> str:
    """Each run of letters once, which in a log is little text."""
    return " ".join(set(squeezed.translate(_LETTERS_ONLY).split()))


class LogLine(NamedTuple):
    offset: int  # In its block.
    number: int  # In the file, from 1.
    rank: int | None


class ProcessOutput:
    """The squeezed lines of one process, without what the others wrote in between."""

    def __init__(self, lines: dict[LogLine, str]) -> None:
        self.text, self._lines = "".join(lines.values()), list(lines)
        self._starts = list(accumulate(map(len, lines.values()), initial=0))

    def line_at(self, position: int) -> LogLine:
        return self._lines[bisect_right(self._starts, position) - 1]

    def starts_between(self, start: int, end: int) -> list[int]:
        return self._starts[bisect_left(self._starts, start) : bisect_left(self._starts, end)]

    def breaks_at(self, position: int) -> bool:
        return bool(self.starts_between(position, position + 1))


class LogBlock(NamedTuple):
    """A part of a log, with enough of its neighbours to finish a message that crosses its edge."""

    text: bytes  # It is cleaned, and starts with a line break.
    own: range  # The offsets that are not its neighbours'.
    first_number: int

    def words(self) -> str:
        """The words of `squeezed`, but quicker: lines that differ only in digits are read once."""
        lines = self.text.translate(_DIGITS_ALIKE).splitlines()
        distinct = list(set(lines))
        bare = _PREFIX.sub(b"", b"".join(b"\n%b\r\0" % line for line in distinct))
        by_line = dict(zip(distinct, _squeeze(bare).split("\0")[:-1], strict=True))
        return words_of("".join(map(by_line.__getitem__, lines)))

    def squeezed(self) -> str:
        """All of it at once: quick, but without positions."""
        return _squeeze(_PREFIX.sub(b"", self.text))

    def outputs(self) -> list[ProcessOutput]:
        """Its lines by the process that wrote them. One without a prefix continues the last."""
        by_writer: dict[bytes | None, dict[LogLine, str]] = {}
        number, writer = self.first_number, None
        for line in re.finditer(rb"[\r\n][^\r\n]*", self.text):
            number += line[0].startswith(b"\n")
            prefix = _PREFIX.match(self.text, line.start())
            rank = prefix and (prefix["rank"] or prefix["mpi"] or prefix["task"])
            writer = rank or (prefix and prefix["pid"]) or writer
            if piece := _squeeze(self.text[prefix.end() if prefix else line.start() : line.end()]):
                place = LogLine(line.start(), number, int(rank) if rank else None)
                by_writer.setdefault(writer, {})[place] = piece
        return [ProcessOutput(lines) for lines in by_writer.values()]


def _parts(stream: BinaryIO) -> Iterator[tuple[bytes, bool]]:
    """Cleaned parts of at most the line limit. Each starts with a line break, real or added.

    In a log that has line feeds, CR only redraws a progress bar. Until one is seen, CR is taken
    for the end of a line and turned into LF. Each part comes with whether one has been seen.
    """
    rest, has_feeds = b"\r", False
    while True:
        chunk = stream.read(LINE_LIMIT_BYTES - len(rest))
        if not has_feeds and b"\n" in chunk:
            rest, has_feeds = rest.replace(b"\n", b"\r"), True
        raw = rest + (chunk if has_feeds else chunk.replace(b"\r", b"\n"))
        if len(raw) < LINE_LIMIT_BYTES:
            break
        # Only a break in the second half will do: an earlier one could leave too little context.
        tail = len(raw) // 2
        line_break = max(raw.rfind(b"\n", tail), raw.rfind(b"\r", tail), 0)
        cut = line_break or max(raw.rfind(b" ", tail), 0) or len(raw)
        rest = raw[cut:] if line_break else b"\r" + raw[cut:]
        yield _clean(raw[:cut]), has_feeds
    yield _clean(raw), has_feeds


def blocks(stream: BinaryIO) -> Iterator[LogBlock]:
    """Read a log of any size, from a buffered stream, in bounded memory."""
    parts = _parts(stream)
    before, number = b"", 1
    current, has_feeds = next(parts)
    while current:
        following, feeds_follow = next(parts, (b"", has_feeds))
        own = range(len(before), len(before) + len(current))
        text = before + current + following[:_CONTEXT_BYTES]
        yield LogBlock(text, own, number - before.count(b"\n"))
        # At the first line feed, all the CRs so far turn out to lie in the first line.
        number = number + current.count(b"\n") if feeds_follow == has_feeds else 1
        has_feeds = feeds_follow
        before, current = b"\r" + current[-_CONTEXT_BYTES:], following
