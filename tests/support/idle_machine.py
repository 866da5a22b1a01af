"""Hides how full the real machine is, so that no test depends on other processes.

A test that wants pressure replaces `machine_memory` or `job_memory` itself.
"""

import functools
from pathlib import Path

import psutil

from lightning_memguard.probes import cgroup


@functools.cache
def install():
    """For good: nine tenths of the memory are available, and no cgroup limits this process."""
    real = psutil.virtual_memory()
    idle = real._replace(available=real.total * 9 // 10)
    psutil.virtual_memory = lambda: idle
    locate = cgroup._locate
    cgroup._locate = lambda root: (cgroup._V2, ()) if root == Path("/") else locate(root)
