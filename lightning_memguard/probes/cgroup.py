"""Reads the memory limit that Docker, Kubernetes, Slurm or systemd put on this job."""

import functools
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# Version 1 writes "no limit" as the largest multiple of the page size below 2**63.
_UNLIMITED_BYTES = 2**62


@dataclass(frozen=True)
class JobMemory:
    """The cgroup with the smallest limit, among this process's own and its ancestors.

    Attributes:
        limit_bytes: The use at which the kernel kills a process, or throttles them all.
        used_bytes: That cgroup's use, without the caches that the kernel drops to stay under it.
        oom_kills: How many processes the kernel has killed for memory, if it tells.
        throttles: Whether the limit is ``memory.high``, which slows the job and kills nothing.
    """

    limit_bytes: int
    used_bytes: int
    oom_kills: int | None
    throttles: bool = False


@dataclass(frozen=True)
class _Names:
    """The files of one version of cgroups, and the fields of its ``memory.stat``."""

    limits: tuple[str, ...]
    usage: str
    events: str
    droppable: tuple[str, ...]
    active_file: str
    unwritten: tuple[str, ...]


_HIGH = "memory.high"
_V1 = _Names(
    limits=("memory.limit_in_bytes",),
    usage="memory.usage_in_bytes",
    events="memory.oom_control",
    droppable=("total_inactive_file",),
    active_file="total_active_file",
    unwritten=("total_dirty", "total_writeback"),
)
_V2 = _Names(
    limits=("memory.max", _HIGH),
    usage="memory.current",
    events="memory.events",
    droppable=("inactive_file", "slab_reclaimable"),
    active_file="active_file",
    unwritten=("file_dirty", "file_writeback"),
)


def job_memory(root: Path = Path("/")) -> JobMemory | None:
    """This job's limit and use, or ``None`` if no cgroup limits it. ``root`` holds ``proc``."""
    if sys.platform != "linux":  # Windows would take //proc/self for a share on a network host.
        return None
    names, levels = _locate(root)
    limits = {
        (level, name): _number(_read(level, name)) for level in levels for name in names.limits
    }
    if names is _V1 and levels:
        # A container cannot see its ancestors, but version 1 tells the tightest of their limits.
        inherited = _field(_read(levels[0], "memory.stat"), "hierarchical_memory_limit")
        if inherited is not None and inherited not in limits.values():
            limits[levels[0], names.limits[0]] = inherited
    set_limits = {key: limit for key, limit in limits.items() if limit and limit < _UNLIMITED_BYTES}
    if not set_limits:
        return None
    # Of equal limits the outermost is reached first, and `min` keeps the first that it meets.
    level, name = min(set_limits, key=set_limits.__getitem__)
    usage = _number(_read(level, names.usage))
    if usage is None:
        return None
    used = max(usage - _reclaimable_bytes(_read(level, "memory.stat"), names), 0)
    # Version 1 counts a kill only in the victim's own cgroup; version 2 in its ancestors too.
    kills = _field(_read(levels[-1] if names is _V1 else level, names.events), "oom_kill")
    return JobMemory(set_limits[level, name], used, kills, throttles=name == _HIGH)


def _reclaimable_bytes(stat: str, names: _Names) -> int:
    """The caches that the kernel drops before it kills.

    A dataset that is read for a second epoch fills the limit with *active* file cache, which goes
    like the inactive kind unless it waits to be written. Shared memory is in neither.
    """

    def total(*fields: str) -> int:
        return sum(_field(stat, field) or 0 for field in fields)

    return total(*names.droppable) + max(total(names.active_file) - total(*names.unwritten), 0)


@functools.cache
def _locate(root: Path) -> tuple[_Names, tuple[str, ...]]:
    """The folders of the visible ancestors, outermost first, and last this process's own."""
    paths = {}
    for line in _read(root, "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    # A hybrid host lists both versions, and keeps memory in version 1.
    names, own = (_V1, paths["memory"]) if "memory" in paths else (_V2, paths.get(""))
    mounts = _mounts(root, names)
    if own is None or not mounts:
        return names, ()
    showing = [mount for mount in mounts if own.is_relative_to(mount[0])]
    if not showing or ".." in own.parts:
        # The path is the host's, and the mount shows the container's own cgroup.
        return names, (str(mounts[0][1]),)
    shown, folder = min(showing, key=lambda mount: len(mount[0].parts))
    parts = own.relative_to(shown).parts
    return names, tuple(str(folder.joinpath(*parts[:depth])) for depth in range(len(parts) + 1))


def _mounts(root: Path, names: _Names) -> list[tuple[PurePosixPath, Path]]:
    """For each mount of the memory hierarchy, the cgroup that it shows and its folder."""
    mounts = []
    for line in _read(root, "proc/self/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, options = source.split(" ")[0], source.split(" ")[-1].split(",")
        if (kind == "cgroup" and "memory" in options) if names is _V1 else kind == "cgroup2":
            shown, folder = map(_unescape, mount.split(" ")[3:5])
            mounts.append((PurePosixPath(shown), root / folder.lstrip("/")))
    return mounts


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read(folder: str | Path, name: str) -> str:
    try:
        with open(f"{folder}/{name}", "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return ""


def _number(text: str) -> int | None:
    return int(text) if text.strip().isdigit() else None


def _field(text: str, name: str) -> int | None:
    match = re.search(rf"^{name} (\d+)$", text, re.MULTILINE)
    return int(match[1]) if match else None
