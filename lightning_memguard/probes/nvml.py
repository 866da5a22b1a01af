"""Reads whole NVIDIA boards through NVML. A missing driver is normal, and gives no boards."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Board:
    """A GPU or MIG instance, as ``nvidia-smi`` shows it.

    Attributes:
        index: NVML's index, which ignores ``CUDA_VISIBLE_DEVICES``. A MIG instance may have none.
        uuid: With its ``GPU-`` or ``MIG-`` prefix.
        total_bytes: ``None`` on a board that shares the host's memory, such as a Jetson.
        used_bytes: By all processes. ``None`` where ``total_bytes`` is.
        processes: The pid and bytes of each compute process. In a container the pids may be the
            host's, and on Windows the bytes are ``None``.
    """

    index: int | None
    name: str
    uuid: str
    total_bytes: int | None
    used_bytes: int | None
    processes: tuple[tuple[int, int | None], ...]

    def others_bytes(self, pid: int, reserved_bytes: int) -> int | None:
        """What is used by all but the process ``pid``, whose allocator holds ``reserved_bytes``.

        Where a container hides which process that is, the smallest one that is large enough
        stands in. The result is then too high by at most what the process holds outside torch.
        """
        sizes = {listed: size for listed, size in self.processes if size is not None}
        large_enough = [size for size in sizes.values() if size >= reserved_bytes]
        own = sizes.get(pid, min(large_enough, default=None))
        if own is None or self.used_bytes is None:
            return None
        return max(self.used_bytes - own, 0)


def board_memory(uuid: str) -> Board | None:
    """The board with this UUID, which may lack its prefix as torch's does."""
    nvml = _library()
    if nvml is None:
        return None
    for prefix in ("",) if uuid.startswith(("GPU-", "MIG-")) else ("GPU-", "MIG-"):
        handle = _ask(nvml.nvmlDeviceGetHandleByUUID, prefix + uuid)
        if handle is not None:
            return _board(nvml, handle)
    return None


def boards() -> list[Board]:
    """Every board that the driver shows, in NVML's order."""
    nvml = _library()
    if nvml is None:
        return []
    indices = range(_ask(nvml.nvmlDeviceGetCount) or 0)
    handles = (_ask(nvml.nvmlDeviceGetHandleByIndex, index) for index in indices)
    return [_board(nvml, handle) for handle in handles if handle is not None]


@functools.cache
def _library() -> Any:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _ask(query: Callable[..., Any], *args: Any) -> Any:
    """The answer, or ``None`` if this board, driver or container does not give one."""
    try:
        return query(*args)
    except _library().NVMLError:
        return None


def _board(nvml: Any, handle: Any) -> Board:
    # Version 1, all that old drivers have, counts the driver's own reserve as used.
    memory = _ask(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
    if memory is None:
        memory = _ask(nvml.nvmlDeviceGetMemoryInfo, handle)
    has_memory = memory is not None and memory.total > 0
    processes = _ask(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
    return Board(
        index=_ask(nvml.nvmlDeviceGetIndex, handle),
        name=_ask(nvml.nvmlDeviceGetName, handle) or "",
        uuid=_ask(nvml.nvmlDeviceGetUUID, handle) or "",
        total_bytes=memory.total if has_memory else None,
        used_bytes=memory.used if has_memory else None,
        processes=tuple((process.pid, process.usedGpuMemory) for process in processes),
    )
