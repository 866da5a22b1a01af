"""Text that comes from the user's data, such as an exception's message or the key of a dict.

The console and ``Event.message`` show it. Run files, the report and the loggers are shared with
other people, and get a placeholder instead.
"""

import re

PLACEHOLDER = "<hidden>"
# Unicode's invisible brackets for text that is inserted into a sentence.
_OPEN, _CLOSE = "\u2068", "\u2069"
# Shortening a message may have cut off either bracket.
_PRIVATE = re.compile(f"\\A[^{_OPEN}]*{_CLOSE}|{_OPEN}[^{_CLOSE}]*{_CLOSE}?")
# Control characters other than tab and newline, changes of text direction, and lone surrogates.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def private(text: str) -> str:
    """Mark text as the user's data. Mark it last: ``repr`` would escape the marks."""
    return "\n".join(f"{_OPEN}{line}{_CLOSE}" for line in plain(text).split("\n"))


def plain(text: str) -> str:
    """The whole text without its marks, for the user who runs the program."""
    return text.replace(_OPEN, "").replace(_CLOSE, "")


def shareable(text: str) -> str:
    """The text with a placeholder for each private part."""
    return _PRIVATE.sub(PLACEHOLDER, text)


def printable(text: str) -> str:
    """The plain text with its control characters escaped, so that a terminal only shows it."""
    return _CONTROL.sub(lambda match: _escape(ord(match[0])), plain(text))


def _escape(code: int) -> str:
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"


def headline(error: BaseException) -> str:
    """An error's type and, marked as private, its first line."""
    name, first_line = type(error).__name__, str(error).strip().partition("\n")[0][:300]
    return f"{name}: {private(first_line)}" if first_line else name


def attach(error: BaseException, text: str) -> bool:
    """Add to an error's message, and keep its type. False if it has no place for the text."""
    text = f"[memguard] {printable(text)}"
    first = error.args[0] if error.args else ""
    # In the message rather than a note: Python 3.10 has none, and logs often drop them.
    if isinstance(first, str) and str(error) == first:
        error.args = (f"{first}\n\n{text}".lstrip(),)
    elif hasattr(error, "add_note"):
        error.add_note(text)
    else:
        return False
    return True
