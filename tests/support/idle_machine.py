"""Hides how full the real machine is, so that no test depends on other processes.

A test that wants pressure replaces `machine_memory`, `job_memory` or `shared_memory` itself.
"""

import functools
import shutil
from pathlib import Path

import psutil

from lightning_memguard.probes import cgroup
from lightning_memguard.units import GIB


@functools.cache
def install():
    """Nine tenths of the memory are available, no cgroup binds, and /dev/shm is empty."""
    real = psutil.virtual_memory()
    idle = real._replace(available=real.total * 9 // 10)
    psutil.virtual_memory = lambda: idle
    locate = cgroup._locate
    cgroup._locate = lambda root: (cgroup._V2, ()) if root == Path("/") else locate(root)
    usage = shutil.disk_usage
    shm = usage("/")._replace(total=8 * GIB, used=0, free=8 * GIB)
    shutil.disk_usage = lambda path: shm if path == "/dev/shm" else usage(path)
    # Recovery would take them for a branch of the step, since they run within it.
    for function in (psutil.virtual_memory, cgroup._locate, shutil.disk_usage):
        function.__code__ = function.__code__.replace(co_filename=psutil.__file__)
