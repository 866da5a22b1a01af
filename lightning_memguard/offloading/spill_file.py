"""A file without a name, whose space is handed out in extents and used again."""

import contextlib
import errno
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import psutil

from lightning_memguard.units import GIB, format_bytes


class SpillFile:
    """The kernel frees it when it is closed, also if the process is killed."""

    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        self.directory = Path(
            tempfile.gettempdir() if directory is None else directory
        ).expanduser()
        with self._explaining_errors():
            self.directory.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self.directory, buffering=0)  # noqa: SIM115
        self.close = weakref.finalize(self, _close, self._file, os.getpid())
        self.is_in_memory = _file_system(self.directory) in ("tmpfs", "ramfs")
        self._lock = threading.Lock()
        self._size = 0
        self._holes: list[tuple[int, int]] = []
        # A finalizer can run in the middle of `reserve`, so it only appends here.
        self._released: list[tuple[int, int]] = []

    def reserve(self, size: int) -> "Extent":
        """Space for this many bytes, until the extent is dropped."""
        self._merge_released()
        for index, (start, end) in enumerate(self._holes):
            if end - start >= size:
                self._holes[index] = (start + size, end)
                break
        else:
            ends_in_hole = self._holes and self._holes[-1][1] == self._size
            start = self._holes[-1][0] if ends_in_hole else self._size
            self._check_disk(start + size - self._size)
            self._size = start + size
            if ends_in_hole:
                self._holes.pop()
        extent = Extent(self, start)
        weakref.finalize(extent, self._released.append, (start, start + size))
        return extent

    def write(self, position: int, buffer: memoryview) -> None:
        with self._lock, self._explaining_errors():
            self._file.seek(position)
            while buffer:
                buffer = buffer[self._file.write(buffer) :]

    def read(self, position: int, buffer: memoryview) -> None:
        with self._lock:
            self._file.seek(position)
            while buffer:
                if not (count := self._file.readinto(buffer)):
                    raise OSError(errno.EIO, f"the offload file in {self.directory} ends early")
                buffer = buffer[count:]

    def flush(self) -> None:
        """Write the cached pages to the disk, so that the kernel can drop them."""
        with self._explaining_errors():
            os.fsync(self._file.fileno())

    def _merge_released(self) -> None:
        if not self._released:
            return
        spans, self._holes = self._holes, []
        while self._released:
            spans.append(self._released.pop())
        for start, end in sorted(spans):
            if self._holes and self._holes[-1][1] == start:
                self._holes[-1] = (self._holes[-1][0], end)
            elif start < end:
                self._holes.append((start, end))

    def _check_disk(self, growth: int) -> None:
        with self._explaining_errors():
            disk = shutil.disk_usage(self.directory)
            # The job's logs, and other jobs, need some of the disk too.
            if disk.total and disk.free - growth < min(GIB, disk.total // 50):
                raise OSError(errno.ENOSPC, f"the disk has only {format_bytes(disk.free)} left")

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = f"cannot write to {self.directory}: {error.strerror or error}"
            raise OSError(error.errno, reason) from error


class Extent:
    """A stretch of the file, which keeps the file open."""

    def __init__(self, file: SpillFile, start: int) -> None:
        self._file, self._start = file, start

    def write(self, offset: int, buffer: memoryview) -> None:
        self._file.write(self._start + offset, buffer)

    def read(self, offset: int, buffer: memoryview) -> None:
        self._file.read(self._start + offset, buffer)


def _close(file: IO[bytes], owner_pid: int) -> None:
    # A process that was forked meanwhile keeps the file open, and with it the space.
    with file, contextlib.suppress(OSError):
        if os.getpid() == owner_pid:
            file.truncate(0)


def _file_system(directory: Path) -> str | None:
    path = directory.resolve()
    mounts = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((mounts[str(up)] for up in (path, *path.parents) if str(up) in mounts), None)
