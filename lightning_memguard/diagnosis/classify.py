"""Decides whether an exception means that memory ran out, and whether a retry is safe."""

import errno
import re
from dataclasses import replace

from lightning_memguard.diagnosis.formats import Format
from lightning_memguard.diagnosis.messages import ErrorMessage, reportable, scan_text
from lightning_memguard.diagnosis.tracebacks import frames_of

_MAX_WRAPPERS = 8
_FROM_LOADER = re.compile(r"Caught \w+ in (DataLoader worker process|pin memory thread)")


def classify(error: BaseException, *wrappers: BaseException) -> ErrorMessage | None:
    """The out-of-memory error that `error` is or wraps, or None for any other error."""
    by_type = _format_by_type(error)
    # Native code reports through these types. Any other can only be quoting.
    if len(wrappers) > _MAX_WRAPPERS or not (by_type or isinstance(error, RuntimeError | OSError)):
        return None
    text = text_of(error)
    messages = list(scan_text(text))
    if any(m.format.kind == "look_alike" and not m.format.on_host for m in messages):
        return None

    # `__context__` is not followed: it only shows what was being handled at the time.
    if isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        return classify(inner, *wrappers, error)
    if by_type is None and (wrapped := error.__cause__) is not None:
        if found := classify(wrapped, *wrappers, error):
            return found
        # "Exited unexpectedly" is raised from the error that names the signal.
        messages += (m for m in scan_text(text_of(wrapped)) if m.format.kind == "look_alike")

    if (message := next(iter(reportable(messages)), None)) is None and by_type is not None:
        message = ErrorMessage(by_type)
    if message is None:
        return None
    known = message.format
    if by_type is not None:
        # The type settles that it is memory. The text adds the device and the sizes.
        known = by_type if known.kind == "unplaced" else known
        is_safe = by_type.retry_safe and (known.retry_safe or known.kind in ("allocator", "host"))
        known = replace(known, doubt=None, retry_safe=is_safe)
    # A retry would not repeat the loader's work, and would repeat a collective on one rank alone.
    if _FROM_LOADER.match(text) or (by_type is None and "NCCL" in text):
        known = replace(known, retry_safe=False)
    # The text has frames of its own if the error comes from a worker.
    frames = message.frames or frames_of(*wrappers, error)
    return message._replace(format=known, frames=frames if known.has_own_traceback else ())


def _format_by_type(error: BaseException) -> Format | None:
    if isinstance(error, MemoryError):
        return Format("host", "cpu", retry_safe=True)
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return Format("host", "cpu")
    # By name, so that this module needs no torch. Ray has an unrelated class of that name.
    names = [cls.__name__ for cls in type(error).__mro__]
    if isinstance(error, RuntimeError) and "OutOfMemoryError" in names:
        return Format("allocator", "cuda", retry_safe=True)
    return None


def text_of(error: BaseException) -> str:
    """``str(error)``, or nothing if that fails: raising would hide the user's own error."""
    try:
        return str(error)
    except Exception:
        return ""
