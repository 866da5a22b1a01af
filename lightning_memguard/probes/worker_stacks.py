"""Asks DataLoader workers for their Python stacks, even if they hang in native code."""

import contextlib
import faulthandler
import functools
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from traceback import FrameSummary

import psutil

from lightning_memguard._compat.workers import ChildHook, at_process_exit
from lightning_memguard.probes.workers import worker_pids

_ANSWER_S = 5.0
_FORKED = b"forked\n"
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)\n', re.MULTILINE)
# faulthandler writes inside out, and stops after 100 frames.
_COMPLETE = re.compile(r" in (_bootstrap|_main)\n|^  \.\.\.$", re.MULTILINE)


@dataclass(frozen=True)
class WorkerStack:
    """Where one worker is.

    Attributes:
        status: As ``ps`` shows it, such as ``sleeping`` or ``disk-sleep``.
        frames: Outermost first. Empty if it did not answer or could not be asked.
        forked: Whether it is known to be a fork of the training process.
        library: The shared library from which it made a system call that blocks, if known.
    """

    pid: int
    status: str
    frames: tuple[FrameSummary, ...] = ()
    forked: bool = False
    library: str | None = None


class WorkerStacks:
    """Until closed, every new child process prepares to write its stack into a file of its own.

    The request is SIGURG. A process with no handler ignores it, so it can never kill, and
    schedulers do not use it. Even so, only workers that have registered are signalled.
    """

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="memguard-stacks-"))
        self._remove_folder = at_process_exit(
            functools.partial(shutil.rmtree, self._folder, ignore_errors=True)
        )
        self._hook = ChildHook(_register, str(self._folder))

    def close(self) -> None:
        """Leave later children alone, and remove the files."""
        self._hook.remove()
        self._remove_folder()

    def prune(self) -> None:
        """Remove the files of workers that have ended."""
        for file in self._folder.glob("*.stack"):
            if not psutil.pid_exists(int(file.stem)):
                file.unlink(missing_ok=True)

    def collect(self) -> list[WorkerStack]:
        """Every live worker's stack. Waits a few seconds for those that do not answer."""
        offsets = {pid: self._ask(pid) for pid in worker_pids()}
        deadline = time.monotonic() + _ANSWER_S
        stacks = []
        for pid, offset in offsets.items():
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
                stacks.append(self._answer(pid, offset, deadline))
        return stacks

    def _ask(self, pid: int) -> int | None:
        """Where in its file the worker's answer will start."""
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                offset = (self._folder / f"{pid}.stack").stat().st_size
                os.kill(pid, signal.SIGURG)
                return offset
        return None

    def _answer(self, pid: int, offset: int | None, deadline: float) -> WorkerStack:
        if offset is None:
            return WorkerStack(pid, psutil.Process(pid).status())
        while True:
            time.sleep(0.02)
            content = (self._folder / f"{pid}.stack").read_bytes()
            text = content[offset:].decode(errors="replace")
            if _COMPLETE.search(text) or time.monotonic() > deadline:
                break
        frames = [FrameSummary(file, int(line), name) for file, line, name in _FRAME.findall(text)]
        status, forked = psutil.Process(pid).status(), content.startswith(_FORKED)
        return WorkerStack(pid, status, tuple(reversed(frames)), forked, _blocking_library(pid))


def _register(folder: str, forked: bool) -> None:
    """Runs first in each child. Its file gets its name only once the handler is in place."""
    if sys.platform != "win32" and signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
        with contextlib.suppress(OSError, RuntimeError):
            path = os.path.join(folder, str(os.getpid()))
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.write(descriptor, _FORKED if forked else b"")
            # Reading the frames of other threads while they run could crash the worker.
            faulthandler.register(signal.SIGURG, file=descriptor, all_threads=False)
            os.replace(path, f"{path}.stack")


def _blocking_library(pid: int) -> str | None:
    """Linux shows a process's parent the address from which it entered the kernel."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        address = int(Path(f"/proc/{pid}/syscall").read_text().split()[-1], 16)
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            start, end = line.split()[0].split("-")
            if int(start, 16) <= address < int(end, 16):
                return Path(line.split(maxsplit=5)[5]).name
    return None
