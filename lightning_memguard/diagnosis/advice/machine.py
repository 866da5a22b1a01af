"""Judges a machine before a run: which GPU is which, and what to change."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from lightning_memguard.probes.cgroup import JobMemory
from lightning_memguard.probes.nvml import Board
from lightning_memguard.probes.process import MachineMemory, SharedMemory
from lightning_memguard.probes.startup import Startup
from lightning_memguard.units import GIB, format_bytes

VISIBLE = "CUDA_VISIBLE_DEVICES"
ALLOCATOR_VARIABLES = (
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "PYTORCH_MPS_HIGH_WATERMARK_RATIO",
)

_BUSY_SHARE = 0.2
_LOW_HOST_BYTES = 2 * GIB
_LOW_SHARED_BYTES = GIB
_FEW_DESCRIPTORS = 4096


@dataclass(frozen=True)
class Machine:
    """What the probes found."""

    environment: Mapping[str, str]
    startup: Startup
    boards: Sequence[Board]
    memory: MachineMemory
    job: JobMemory | None
    ulimits: Mapping[str, int]
    shared: SharedMemory | None
    descriptor_limit: int | None

    @property
    def free_host_bytes(self) -> int:
        """The host memory that a run could take now."""
        left = [] if self.job is None else [max(self.job.limit_bytes - self.job.used_bytes, 0)]
        return min([self.memory.available_bytes, *left])


def visible_boards(machine: Machine) -> list[Board | None]:
    """The board behind ``cuda:0``, ``cuda:1``... None for a MIG instance or a board not in NVML."""
    devices = machine.startup.devices
    if devices and all(uuid for _, uuid, _ in devices):
        by_uuid = {board.uuid.removeprefix("GPU-"): board for board in machine.boards}
        return [by_uuid.get(str(uuid).removeprefix("GPU-")) for _, uuid, _ in devices]
    return _by_variable(machine)[0]


def _by_variable(machine: Machine) -> tuple[list[Board | None], str | None]:
    """The boards that the variable selects, and the invalid entry at which CUDA stops reading."""
    value = machine.environment.get(VISIBLE)
    if value is None:
        return list(machine.boards), None
    chosen: list[Board | None] = []
    for entry in map(str.strip, value.split(",")):
        if entry.startswith("MIG-"):
            chosen.append(None)
            continue
        named = [
            board
            for board in machine.boards
            if entry == str(board.index) or (entry[:4] == "GPU-" and board.uuid.startswith(entry))
        ]
        if len(named) != 1:
            return chosen, entry
        if named[0] in chosen:
            return [], entry
        chosen.append(named[0])
    return chosen, None


def changes(machine: Machine) -> list[str]:
    """What to change, the most serious first."""
    checks = (_torch, _visibility, _neighbours, _host, _allocator)
    return [change for check in checks for change in check(machine)]


def _torch(machine: Machine) -> Iterator[str]:
    startup = machine.startup
    if startup.failure:
        what = "Importing torch" if startup.import_seconds is None else "Starting CUDA"
        yield f"{what} failed ({startup.failure}). No run will start until it works."
    elif machine.boards and startup.backend == "cpu":
        yield "Install a CUDA build of torch: this one cannot use the GPUs."
    elif startup.devices == () and _by_variable(machine)[0]:
        yield "Torch cannot use the GPUs. Update the driver, or install torch for an older CUDA."


def _visibility(machine: Machine) -> Iterator[str]:
    if not machine.boards:
        return
    chosen, invalid = _by_variable(machine)
    if not chosen:
        yield f"unset {VISIBLE}  # its value hides every GPU"
    elif invalid:
        yield f"Correct {VISIBLE}: {invalid!r} names no GPU, so CUDA ignores it and all after it."
    mixed = len({board.name for board in machine.boards}) > 1
    if mixed and machine.environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        yield (
            "export CUDA_DEVICE_ORDER=PCI_BUS_ID  # the GPUs differ, and CUDA numbers the fastest "
            "first, unlike nvidia-smi"
        )


def _is_busy(board: Board) -> bool:
    return bool(board.total_bytes and (board.used_bytes or 0) >= _BUSY_SHARE * board.total_bytes)


def _neighbours(machine: Machine) -> Iterator[str]:
    visible = visible_boards(machine)
    # A board that is hidden may belong to another job of the scheduler.
    idle = [index for index, board in enumerate(visible) if board and not _is_busy(board)]
    for index, board in enumerate(visible):
        if board is None or not _is_busy(board):
            continue
        held = f"{format_bytes(board.used_bytes or 0)} of {format_bytes(board.total_bytes or 0)}"
        pids = ",".join(str(pid) for pid, _ in board.processes)
        state = f"cuda:{index} already has {held} in use"
        if idle:
            yield f"Trainer(devices={idle})  # {state}"
        elif pids:
            yield f"ps -fp {pids}  # {state}; end what is yours and left over"
        else:
            yield f"Find out why {state}: a display, or a process outside this container."


def _host(machine: Machine) -> Iterator[str]:
    job, shared = machine.job, machine.shared
    if job and job.oom_kills:
        yield (
            f"Raise this job's limit of {format_bytes(job.limit_bytes)}, or lower num_workers: the "
            f"kernel has already killed {job.oom_kills} of its processes for memory."
        )
    if machine.free_host_bytes < _LOW_HOST_BYTES:
        by_job = machine.free_host_bytes < machine.memory.available_bytes
        remedy = "Raise this job's memory limit" if by_job else "Close other programs"
        yield f"{remedy}: only {format_bytes(machine.free_host_bytes)} of host memory is left."
    if "-v" in machine.ulimits and machine.boards:
        yield "ulimit -v unlimited  # CUDA maps far more address space than it uses"
    if shared and shared.total_bytes < _LOW_SHARED_BYTES:
        yield (
            f"docker run --shm-size=8g ...  # /dev/shm has {format_bytes(shared.total_bytes)}, and "
            "every batch from a DataLoader worker passes through it"
        )
    elif shared and shared.used_bytes > 0.8 * shared.total_bytes:
        yield "ls -lS /dev/shm  # it is nearly full; remove what dead runs have left"
    limit = machine.descriptor_limit
    if limit is not None and limit < _FEW_DESCRIPTORS:
        yield f"ulimit -n 65536  # it is {limit}, and each tensor from a worker takes a descriptor"


def _allocator(machine: Machine) -> Iterator[str]:
    environment, startup = machine.environment, machine.startup
    cuda, generic = (environment.get(name) for name in ALLOCATOR_VARIABLES[:2])
    release = tuple(map(int, re.findall(r"\d+", startup.torch_version or "")[:2]))
    if cuda and generic and cuda != generic:
        yield "unset PYTORCH_ALLOC_CONF  # it is ignored, since PYTORCH_CUDA_ALLOC_CONF is set too"
    elif generic and not cuda and release and release < (2, 10):
        yield (
            'export PYTORCH_CUDA_ALLOC_CONF="$PYTORCH_ALLOC_CONF"  # torch before 2.10 ignores the '
            "shorter name"
        )
    settings = dict(re.findall(r"(\w+):([\w.]+)", (cuda or generic or "").replace(" ", "")))
    if settings.get("expandable_segments", "True") not in ("True", "False"):
        yield "Write expandable_segments:True or expandable_segments:False; torch takes no other."
    split = settings.get("max_split_size_mb", "20")
    if not split.isdecimal() or int(split) < 20:
        yield "Set max_split_size_mb to a whole number of at least 20; torch takes no less."
    if environment.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0"):
        yield "unset PYTORCH_NO_CUDA_MEMORY_CACHING  # it is for debugging, and slows every step"
    if startup.backend == "cuda" and startup.devices and not (cuda or generic):
        yield (
            "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True  # if batches vary in size, "
            "against fragmentation; not on Windows"
        )
