"""Overflow memory on a CPU: files without a name, mapped so that operators use them in place."""

import errno
import mmap
import os
import shutil
import tempfile
from pathlib import Path

import psutil
import torch
from torch import UntypedStorage
from typing_extensions import override

from lightning_memguard.offloading.arena import Arena
from lightning_memguard.probes.process import memory_ulimits
from lightning_memguard.units import GIB, MIB, format_bytes

# Kubernetes evicts pods from a node whose disk has less than a tenth free.
_FREE_SHARE_IN_A_POD = 0.15


class SpillFile(Arena):
    """The kernel pages it out as it likes, and frees it when the process ends or is killed."""

    def __init__(
        self, directory: str | os.PathLike[str] | None = None, host_limit_bytes: int | None = None
    ) -> None:
        super().__init__(torch.device("cpu"), host_limit_bytes)
        self._directory = directory
        # What to leave of the disk, so that a run that leaks can still be saved.
        self.checkpoint_bytes = 0

    @override
    def _map(self, nbytes: int) -> memoryview:
        folder = Path(self._directory or tempfile.gettempdir()).expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._check_space(folder, nbytes)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                _reserve(file.fileno(), nbytes)
                return memoryview(mmap.mmap(file.fileno(), nbytes))
        except OSError as error:
            reason = f"cannot map {format_bytes(nbytes)} in {folder}: {error.strerror or error}"
            if error.errno == errno.ENOMEM and "-v" in memory_ulimits():
                reason += " (ulimit -v counts mapped files, and ulimit -d does not)"
            raise OSError(error.errno, reason) from None

    @override
    def _wrap(self, block: memoryview) -> UntypedStorage:
        return torch.frombuffer(block, dtype=torch.uint8).untyped_storage()

    def _check_space(self, folder: Path, nbytes: int) -> None:
        if _file_system(folder) in ("tmpfs", "ramfs"):
            self._require_host_memory(nbytes, "it is a tmpfs")
        disk = shutil.disk_usage(folder)
        # The job's logs, and other jobs, need some of the disk too.
        kept = min(GIB, disk.total // 50)
        if self._directory is None and "KUBERNETES_SERVICE_HOST" in os.environ:
            kept = int(disk.total * _FREE_SHARE_IN_A_POD)
        if disk.total and disk.free - nbytes < kept + self.checkpoint_bytes:
            raise OSError(errno.ENOSPC, f"the disk has only {format_bytes(disk.free)} left")


def _reserve(descriptor: int, nbytes: int) -> None:
    """Take the disk's blocks now. Writing to a mapped page that gets none is a SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, nbytes)
        return
    while nbytes:
        nbytes -= os.write(descriptor, bytes(min(nbytes, MIB)))


def _file_system(directory: Path) -> str | None:
    path = directory.resolve()
    mounts = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((mounts[str(up)] for up in (path, *path.parents) if str(up) in mounts), None)
