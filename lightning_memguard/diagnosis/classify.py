"""Decides whether an exception means that memory ran out, and whether a retry is safe."""

import errno
import re
from dataclasses import dataclass, replace

from lightning_memguard.diagnosis.formats import Format
from lightning_memguard.diagnosis.log_text import LogLine
from lightning_memguard.diagnosis.messages import ErrorMessage, reportable, scan_text
from lightning_memguard.diagnosis.sizes import Sizes

_MAX_WRAPPERS = 8
_FROM_LOADER = re.compile(r"Caught \w+ in (DataLoader worker process|pin memory thread)")
_DEVICE_BY_TYPE = Format("allocator", "cuda", retry_safe=True)
_HOST_BY_TYPE = Format("host", "cpu", retry_safe=True)
_HOST_BY_ERRNO = Format("host", "cpu")


@dataclass(frozen=True)
class Oom:
    """An out-of-memory error without its wrappers, and whether the step can run again."""

    device: str
    retry_safe: bool
    error: BaseException


def classify(error: BaseException) -> Oom | None:
    """The out-of-memory error that `error` is or wraps, or None for any other error."""
    found = read_error(error)
    if found is None:
        return None
    message, inner = found
    return Oom(message.format.device, message.format.retry_safe, inner)


def read_error(error: BaseException, depth: int = 0) -> tuple[ErrorMessage, BaseException] | None:
    """What `error` says about memory, and the innermost exception that says it."""
    by_type = _format_by_type(error)
    # Native code reports through these types. Any other can only be quoting.
    if depth > _MAX_WRAPPERS or not (by_type or isinstance(error, RuntimeError | OSError)):
        return None
    text = text_of(error)
    messages = list(scan_text(text))
    if any(m.format.kind == "look_alike" and not m.format.on_host for m in messages):
        return None

    # `__context__` is not followed: it only shows what was being handled at the time.
    if isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        return read_error(inner, depth + 1)
    if by_type is None and (wrapped := error.__cause__) is not None:
        if found := read_error(wrapped, depth + 1):
            return found
        # "Exited unexpectedly" is raised from the error that names the signal.
        messages += (m for m in scan_text(text_of(wrapped)) if m.format.kind == "look_alike")

    message = next(iter(reportable(messages)), None)
    if by_type is not None:
        message = _with_type(message, by_type)
    if message is None:
        return None
    # A retry would not repeat the loader's work, and would repeat a collective on one rank alone.
    if _FROM_LOADER.match(text) or (by_type is None and "NCCL" in text):
        message = replace(message, format=replace(message.format, retry_safe=False))
    return message, error


def _format_by_type(error: BaseException) -> Format | None:
    if isinstance(error, MemoryError):
        return _HOST_BY_TYPE
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return _HOST_BY_ERRNO
    # By name, so that this module needs no torch. Ray has an unrelated class of that name.
    names = [cls.__name__ for cls in type(error).__mro__]
    if isinstance(error, RuntimeError) and "OutOfMemoryError" in names:
        return _DEVICE_BY_TYPE
    return None


def _with_type(message: ErrorMessage | None, by_type: Format) -> ErrorMessage:
    """The type settles that it is memory. The text adds the device and the sizes."""
    if message is None:
        return ErrorMessage(by_type, Sizes(), LogLine(1, 0, None))
    if message.format.kind == "unplaced":
        return replace(message, format=by_type)
    known = message.format
    retry_safe = by_type.retry_safe and (known.retry_safe or known.kind in ("allocator", "host"))
    return replace(message, format=replace(known, doubt=None, retry_safe=retry_safe))


def text_of(error: BaseException) -> str:
    """``str(error)``, or nothing if that fails."""
    try:
        return str(error)
    except Exception:
        # Raising here would hide the user's own error.
        return ""
