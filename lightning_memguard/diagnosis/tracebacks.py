"""Reads a traceback's frames, the outermost first, from an exception or from a squeezed log."""

import re
import traceback
from typing import NamedTuple

from lightning_memguard.diagnosis.log_text import ProcessOutput

_TRACEBACK_CHARACTERS = 65536
# Rich and IPython show several lines of source between the last frame and the error.
_LAST_FRAME_CHARACTERS = 2000
# The most for a path, a function's name, or the text between an error's type and its known words.
_PART_CHARACTERS = 100
# From the end of a file's name to a function's, as Python, Rich, IPython and pytest write it.
# A notebook's cell ends in a bracket, and standard input in ">".
_FRAME = re.compile(
    r"""(?P<ending> \.py | > | \] ) "? (?: ,? line \d+, | :\d+[,:]? )? in
    (?: \w{1,64} \. (?= \w{1,64} \( self ) )? (?= [a-z_<] )""",
    re.VERBOSE,
)
_ERROR_LINE = re.compile(r"[a-z][\w.]{0,100}(?:error|exception|interrupt):")


class Frame(NamedTuple):
    function: str
    # The path's end, a line feed, and text that starts with the function's name, even if wrapped.
    call: str


def frames_of(*errors: BaseException) -> tuple[Frame, ...]:
    codes = (f.f_code for error in errors for f, _ in traceback.walk_tb(error.__traceback__))
    return tuple(Frame(c.co_name, f"{c.co_filename}\n{c.co_name}".lower()) for c in codes)


def frames_before(output: ProcessOutput, start: int, message: int) -> tuple[Frame, ...]:
    """The frames of the traceback that ends in a message, and begins at ``start`` or later."""
    start = max(start, message - _TRACEBACK_CHARACTERS)
    start = max(start, output.text.rfind("traceback(mostrecentcalllast)", start, message))
    matches = list(_FRAME.finditer(output.text, start, message))
    if not matches or not _leads_to(output, matches[-1].end(), message):
        return ()
    return tuple(_frame(output, match, message) for match in matches)


def _frame(output: ProcessOutput, match: re.Match[str], message: int) -> Frame:
    text, file_end, start = output.text, match.end("ending"), match.end()
    end = min(start + _PART_CHARACTERS, message)
    line_end = next(iter(output.starts_between(start + 1, end)), end)
    function = re.findall(r"<\w+>|\w*", text[start:line_end])[0]
    file = text[max(0, file_end - _PART_CHARACTERS) : file_end]
    return Frame(function, f"{file}\n{text[start:end]}")


def _leads_to(output: ProcessOutput, last_frame: int, message: int) -> bool:
    """Whether a traceback is that of a message, and did not end in another error before it."""
    if message - last_frame > _LAST_FRAME_CHARACTERS:
        return False
    lines = output.starts_between(last_frame, message)
    errors = [error for line in lines if (error := _ERROR_LINE.match(output.text, line, message))]
    if len(errors) != 1:
        return not errors
    (error,) = errors
    can_be_memory = error[0].endswith(("memoryerror:", "runtimeerror:", "oserror:"))
    is_wrapped = can_be_memory and message - error.end() < _PART_CHARACTERS
    return is_wrapped or output.line_at(error.start()) == output.line_at(message)
