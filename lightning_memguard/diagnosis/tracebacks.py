"""Reads the frames of a traceback, from an exception or from a log.

Both give squeezed text (see `log_text`), so that one table of frames serves for both.
"""

import re
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from lightning_memguard.diagnosis.log_text import ProcessOutput

_TRACEBACK_LIMIT_CHARACTERS = 65536
_FRAME_PART_CHARACTERS = 100
# Rich and IPython show several lines of source between the last frame and the error.
_LAST_FRAME_CHARACTERS = 2000
# Between an error's type and the words that we know, as "[enforce fail at alloc_cpu.cpp:117]".
_PREAMBLE_CHARACTERS = 100
_MEMORY_ERROR_TYPES = ("memoryerror:", "runtimeerror:", "oserror:")

# From the end of a file's name to a function's, as Python, Rich, IPython and pytest write it.
# A notebook's cell ends in a bracket, and standard input in ">".
_FRAME = re.compile(
    r"""(?P<ending> \.py | > | \] ) "? (?: ,? line \d+, | :\d+[,:]? )? in
    (?: \w{1,64} \. (?= \w{1,64} \( self ) )? (?= [a-z_<] )""",
    re.VERBOSE,
)
_FUNCTION = re.compile(r"<\w+>|\w*")
_ERROR_LINE = re.compile(r"[a-z][\w.]{0,100}(?:error|exception|interrupt):")


class Frame(NamedTuple):
    """One call: text that ends in the file's path, and the function's name.

    ``wrapped_function`` is text that starts with that name, even if a terminal has wrapped it.
    """

    file: str
    function: str
    wrapped_function: str


def frames_of(*errors: BaseException) -> tuple[Frame, ...]:
    """The frames of live exceptions, the outermost first."""
    walks = (traceback.walk_tb(error.__traceback__) for error in errors)
    codes = (frame.f_code for walk in walks for frame, _ in walk)
    return tuple(
        Frame(code.co_filename.lower().replace("\\", "/"), code.co_name, code.co_name.lower())
        for code in codes
    )


def frames_before(output: ProcessOutput, start: int, message: int) -> tuple[Frame, ...]:
    """The frames of the traceback that ends in a message, and begins at ``start`` or later."""
    text = output.text
    start = max(start, message - _TRACEBACK_LIMIT_CHARACTERS)
    start = max(start, text.rfind("traceback(mostrecentcalllast)", start, message))
    matches = list(_FRAME.finditer(text, start, message))
    if not matches or not _leads_to(output, matches[-1].end(), message):
        return ()
    return tuple(_frames(output, matches, message))


def _frames(output: ProcessOutput, matches: list[re.Match[str]], message: int) -> Iterator[Frame]:
    for match in matches:
        file_end, start = match.end("ending"), match.end()
        end = min(start + _FRAME_PART_CHARACTERS, message)
        line_end = next(iter(output.starts_between(start + 1, end)), end)
        name = _FUNCTION.match(output.text, start, line_end)
        file = output.text[max(0, file_end - _FRAME_PART_CHARACTERS) : file_end]
        yield Frame(file, name[0] if name else "", output.text[start:end])


def _leads_to(output: ProcessOutput, last_frame: int, message: int) -> bool:
    """Whether a traceback is that of a message, and did not end in another error before it."""
    if message - last_frame > _LAST_FRAME_CHARACTERS:
        return False
    lines = output.starts_between(last_frame, message)
    errors = [error for line in lines if (error := _ERROR_LINE.match(output.text, line, message))]
    if len(errors) != 1:
        return not errors
    (error,) = errors
    is_wrapped = (
        error[0].endswith(_MEMORY_ERROR_TYPES) and message - error.end() < _PREAMBLE_CHARACTERS
    )
    return is_wrapped or output.line_at(error.start()) == output.line_at(message)
