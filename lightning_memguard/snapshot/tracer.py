"""Follows which instructions of the user's code run, and the I/O that they start."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_memguard._compat.dispatch import never_compiled
from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.snapshot.user_code import STDLIB, OutputKind, UserCode, is_library_file

TraceFunction = Callable[[FrameType, str, Any], Any]

_TORCH = os.path.dirname(torch.__file__) + os.sep
# Code from these talks to other threads, processes or machines.
_TRANSPORTS = tuple(STDLIB + name for name in ("socket.py", "queue.py", "subprocess.py", "asyncio"))
_LOGGING = STDLIB + "logging"
_COMPILER = _TORCH + os.path.join("_dynamo", "convert_frame.py")
_SET_ATTRIBUTE = nn.Module.__setattr__.__code__
# A lazy import or a library's warning happens once, however often the step runs.
_ONCE_ONLY = frozenset({"_find_and_load", "_showwarnmsg", "callHandlers"})


class Output(NamedTuple):
    """A print, or a write to a file, a logger or a socket.

    Attributes:
        place: The file and line, if they are known.
        step_line: The line that the outermost function of the user's was on.
    """

    kind: OutputKind
    place: str | None
    step_line: int | None


def place_of(frame: FrameType) -> str:
    """Such as ``model.py:42``."""
    code = frame.f_code
    return f"{os.path.basename(code.co_filename)}:{frame.f_lineno or code.co_firstlineno}"


class Tracer:
    """Traces this thread within ``running``. A debugger or a coverage tool goes on working.

    Args:
        code: The numbering.
        on_function: Gets the frame of each of the user's functions, before it first runs.
        on_assignment: Gets the module and the name of each assignment to a module's attribute.

    Attributes:
        path: The instructions that have run.
        on_output: Gets each output, if possible before it happens. It may raise.
        on_new_name: Is called before the first run of each instruction that uses a name, with
            whether a new instruction has assigned an attribute or an item since the last call.
        stop: What ends the pass. It is kept, since a bare ``except:`` may swallow it.
        is_complete: False if a debugger or the compiler has taken over, so that some were missed.
    """

    def __init__(
        self,
        code: UserCode,
        on_function: Callable[[FrameType], None],
        on_assignment: Callable[[nn.Module, str], None],
    ) -> None:
        self._code, self._on_function, self._on_assignment = code, on_function, on_assignment
        self.path: set[int] = set()
        self.outputs: list[Output] = []
        self._known: set[int] | None = None
        self._on_unknown: Callable[[str], None] = _ignore
        self.on_output: Callable[[Output], None] = _ignore
        self.on_new_name: Callable[[bool], None] | None = None
        self.is_complete = True
        self._tracers: dict[int, TraceFunction] = {}
        self._roles: dict[str, Callable[[FrameType], TraceFunction | None] | None] = {}
        self._previous: Any = None
        self._outermost: FrameType | None = None
        self._is_suspended = self._has_output = self._has_stored = False
        self._written = self._outer_error = 0
        self.stop: BaseException | None = None

    @property
    def step_line(self) -> int | None:
        """The line that the outermost function of the user's is on, while it runs."""
        return None if self._outermost is None else self._outermost.f_lineno

    @contextmanager
    def stopping_outside(self, known: set[int], stop: Callable[[str], None]) -> Iterator[None]:
        """At any other instruction, call ``stop`` with its place. It should raise.

        Clean-up gets to finish first: that after a lack of memory, a finalizer, or the end of a
        ``with`` block, which uses no name.
        """
        self._known, self._on_unknown = known, stop
        try:
            yield
        finally:
            self._known = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """It can be entered again, and then adds to what it has found."""
        self._previous, self._written, self._has_output = sys.gettrace(), _bytes_written(), False
        # Python 3.12 sends no event for instructions unless some frame has asked beforehand.
        sys._getframe().f_trace_opcodes = True
        sys._getframe().f_trace_opcodes = False
        self._outer_error = id(sys.exc_info()[1])
        mine = self._on_call if self._previous is None else self._on_call_for_both
        sys.settrace(mine)
        try:
            yield
            self.raise_stop()
            self.is_complete &= sys.gettrace() == mine
        finally:
            if sys.gettrace() in (mine, None):  # An exception in a trace function unsets it.
                sys.settrace(self._previous)
            self._outermost, self.stop, self._is_suspended = None, None, False
            is_unexplained = _bytes_written() != self._written and not self._has_output
            if is_unexplained and self.is_complete:
                self.outputs.append(Output("file", None, None))

    def raise_stop(self) -> None:
        """If one was put off or swallowed."""
        if self.stop is not None:
            raise self.stop

    @never_compiled
    def _on_call(self, frame: FrameType, event: str, arg: Any) -> TraceFunction | None:
        filename = frame.f_code.co_filename
        try:
            role = self._roles[filename]
        except KeyError:
            role = self._roles[filename] = self._role_of(filename)
        return None if role is None or self._is_suspended else role(frame)

    @never_compiled
    def _on_call_for_both(self, frame: FrameType, event: str, arg: Any) -> TraceFunction | None:
        assert self._previous is not None
        theirs: TraceFunction | None = self._previous(frame, event, arg)
        sys.settrace(self._on_call_for_both)  # coverage.py has put itself back.
        mine = self._on_call(frame, event, arg)
        if mine is None or theirs is None:
            return mine or theirs
        frame.f_trace_lines = True

        def both(frame: FrameType, event: str, arg: Any) -> TraceFunction:
            if event != "opcode":
                theirs(frame, event, arg)
            mine(frame, event, arg)
            return both

        return both

    def _role_of(self, filename: str) -> Callable[[FrameType], TraceFunction | None] | None:
        if self._code.is_users(filename):
            return self._enter_users
        if filename == _SET_ATTRIBUTE.co_filename:
            return self._enter_module
        if filename.startswith(_TRANSPORTS):
            return self._enter_transport
        if filename == _COMPILER:
            return self._enter_compiler
        is_python = (
            filename.startswith((_LOGGING, "<frozen importlib")) or "warnings.py" in filename
        )
        return self._enter_once_only if is_python else None

    def _enter_users(self, frame: FrameType) -> TraceFunction | None:
        code = frame.f_code
        if _is_generated(frame) or _is_in_dispatch(frame):
            return None
        if (tracer := self._tracers.get(id(code))) is None:
            tracer = self._tracers[id(code)] = self._make_tracer(self._code.first_number(code))
            self._on_function(frame)
        self._outermost = self._outermost or frame
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = tracer, False, True
        return tracer

    def _make_tracer(self, first: int) -> TraceFunction:
        @never_compiled
        def trace(frame: FrameType, event: str, arg: Any) -> TraceFunction:
            if event != "opcode":
                if event == "return" and frame is self._outermost:
                    self._outermost = None
            elif (number := first + frame.f_lasti) not in self.path:
                is_named = number in self._code.named
                if self._known is not None and number not in self._known:
                    may_raise = is_named and not self._is_unwinding()
                    self._report(self._on_unknown, place_of(frame), may_raise)
                if kind := self._code.outputs.get(number):
                    self.note_output(kind, frame)
                if self.on_new_name is not None and is_named:
                    self.on_new_name(self._has_stored)
                    self._has_stored = False
                self._has_stored |= number in self._code.stores
                self.path.add(number)
            return trace

        return trace

    def _is_unwinding(self) -> bool:
        """Whether the step handles a lack of memory, a stop or Ctrl-C."""
        error = sys.exc_info()[1]
        if error is None or id(error) == self._outer_error:
            return False
        return not isinstance(error, Exception) or classify(error) is not None

    def _enter_module(self, frame: FrameType) -> None:
        if frame.f_code is _SET_ATTRIBUTE:
            self._on_assignment(frame.f_locals["self"], frame.f_locals["name"])

    def _enter_transport(self, frame: FrameType) -> None:
        if self._outermost is not None:
            self.note_output("file", self._outermost)

    def _enter_compiler(self, frame: FrameType) -> None:
        """Tracing would slow it down, and it writes files."""
        self.is_complete = False
        sys.settrace(self._previous)

    def _enter_once_only(self, frame: FrameType) -> TraceFunction | None:
        caller = frame.f_back
        is_logging = frame.f_code.co_filename.startswith(_LOGGING)
        if is_logging and caller is not None and id(caller.f_code) in self._tracers:
            self.note_output("print", caller)
        if frame.f_code.co_name not in _ONCE_ONLY:
            return None
        self._is_suspended, frame.f_trace_lines, before = True, False, _bytes_written()

        def resume(frame: FrameType, event: str, arg: Any) -> TraceFunction:
            if event == "return":
                self._is_suspended = False
                self._written += _bytes_written() - before
            return resume

        return resume

    def note_output(self, kind: OutputKind, frame: FrameType) -> None:
        """One that this frame is about to start."""
        output, self._has_output = Output(kind, place_of(frame), self.step_line), True
        self._report(self.on_output, output, True)
        if output not in self.outputs:
            self.outputs.append(output)

    def _report(self, listener: Callable[[Any], None], news: object, may_raise: bool) -> None:
        """The listener may raise to stop the step. A finalizer has one chance, so it may finish."""
        try:
            listener(news)
        except BaseException as stop:
            self.stop = self.stop or stop
            callers = (frame.f_code for frame, _ in walk_stack(sys._getframe()))
            if may_raise and not any(map(_is_finalizer, callers)):
                raise


def _ignore(_: object) -> None:
    pass


def _is_finalizer(code: CodeType) -> bool:
    return code.co_name == "__del__" or code.co_filename == STDLIB + "weakref.py"


def _is_generated(frame: FrameType) -> bool:
    """The methods of dataclasses and named tuples have no file, like ``python -c``'s code."""
    is_method = frame.f_code.co_name[:2] == "__" or "_tuple_new" in frame.f_globals
    return is_method and frame.f_code.co_filename == "<string>"


def _is_in_dispatch(frame: FrameType) -> bool:
    """A dispatch mode of the user's, such as a counter of FLOPs, is no part of the step."""
    caller: FrameType | None = frame
    while caller is not None and not is_library_file(caller.f_code.co_filename):
        if caller.f_code.co_name.startswith("__torch_"):
            return True
        caller = caller.f_back
    return False


def _bytes_written() -> int:
    """By this thread, C++ included. Only Linux counts them."""
    with suppress(OSError), open("/proc/thread-self/io", "rb") as file:
        return int(file.read().split()[3])
    return 0
