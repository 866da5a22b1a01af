"""``lightning-memguard doctor``: the memory that a run would have here, and what to change."""

import argparse
import os
import sys
from collections.abc import Iterator

from lightning_memguard.diagnosis.advice.machine import (
    ALLOCATOR_VARIABLES,
    VISIBLE,
    Machine,
    changes,
    visible_boards,
)
from lightning_memguard.probes import cgroup, nvml, process, startup
from lightning_memguard.units import format_bytes


def run(args: argparse.Namespace) -> int:
    """Print the checkup. It changes nothing, and always returns 0."""
    if sys.stderr.isatty():
        print("Starting torch to measure it...", file=sys.stderr)
    # The boards and the host are read first, so that the measuring process is not among the users.
    machine = Machine(
        environment=os.environ,
        boards=nvml.boards(),
        memory=process.machine_memory(),
        job=cgroup.job_memory(),
        ulimits=process.memory_ulimits(),
        shared=process.shared_memory(),
        descriptor_limit=process.descriptor_limit(),
        startup=startup.measure_startup(),
    )
    print(describe(machine))
    return 0


def describe(machine: Machine) -> str:
    """The checkup as text for a terminal."""
    sections = {
        "GPUs": _boards(machine),
        "Devices that torch sees": _mapping(machine),
        "Allocator settings": _settings(machine),
        "Host": _host(machine),
        "Start-up, paid by every process": _startup(machine),
        "What to change": changes(machine) or ["Nothing."],
    }
    return "\n\n".join(
        "\n".join([title, *(f"  {_printable(line)}" for line in lines)])
        for title, lines in sections.items()
    )


def _printable(line: str) -> str:
    """Variables and errors may hold escape codes, or characters that the terminal lacks."""
    return "".join(c if " " <= c <= "~" else ascii(c)[1:-1] for c in line)


def _used(used_bytes: int, total_bytes: int) -> str:
    return f"{format_bytes(used_bytes)} of {format_bytes(total_bytes)} in use"


def _boards(machine: Machine) -> Iterator[str]:
    if not machine.boards:
        yield "No NVIDIA GPU or driver found."
    for board in machine.boards:
        if board.total_bytes is None or board.used_bytes is None:
            memory = "reports no memory of its own; see Host"
        else:
            memory = _used(board.used_bytes, board.total_bytes)
        yield f"GPU {board.index}: {board.name}, {memory}"
        for pid, size in sorted(board.processes, key=lambda listed: -(listed[1] or 0)):
            yield f"  pid {pid}: {'size unknown' if size is None else format_bytes(size)}"


def _mapping(machine: Machine) -> Iterator[str]:
    value = machine.environment.get(VISIBLE)
    yield f"{VISIBLE} is not set." if value is None else f"{VISIBLE}={value!r}"
    visible, devices = visible_boards(machine), machine.startup.devices
    if devices is None:
        # Torch did not get far enough to say, so the variable alone has to.
        for index, board in enumerate(visible):
            yield f"cuda:{index} would be {f'GPU {board.index}' if board else 'a MIG instance'}"
        return
    for index, (name, _, total_bytes) in enumerate(devices):
        board = visible[index] if index < len(visible) else None
        which = f"GPU {board.index}: " if board else ""
        yield f"cuda:{index} is {which}{name}, {format_bytes(total_bytes)}"
    if not devices:
        backend = machine.startup.backend
        yield "No CUDA device." + (
            f" Torch can use {backend}." if backend in ("mps", "xpu") else ""
        )


def _settings(machine: Machine) -> list[str]:
    values = {name: machine.environment.get(name) for name in ALLOCATOR_VARIABLES}
    lines = [f"{name}={value!r}" for name, value in values.items() if value is not None]
    return lines or ["None set."]


def _host(machine: Machine) -> Iterator[str]:
    memory, job, shared = machine.memory, machine.job, machine.shared
    available, total = format_bytes(memory.available_bytes), format_bytes(memory.total_bytes)
    yield f"Memory: {available} of {total} available"
    yield f"cgroup limit: {_used(job.used_bytes, job.limit_bytes) if job else 'none'}"
    for option, size in machine.ulimits.items():
        yield f"ulimit {option}: {format_bytes(size)} a process"
    yield f"Shared memory: {_used(shared.used_bytes, shared.total_bytes) if shared else 'no limit'}"
    yield f"Descriptor limit: {machine.descriptor_limit or 'none'}"


def _startup(machine: Machine) -> Iterator[str]:
    cost = machine.startup
    if cost.import_seconds is not None:
        yield (
            f"import torch ({cost.torch_version}): {cost.import_seconds:.1f} s, "
            f"{format_bytes(cost.import_bytes or 0)} of host memory"
        )
    if cost.cuda_seconds is not None:
        on_device = cost.cuda_device_bytes
        yield (
            f"Starting CUDA: {cost.cuda_seconds:.1f} s, "
            f"{format_bytes(cost.cuda_host_bytes or 0)} of host memory"
            + ("" if on_device is None else f", {format_bytes(on_device)} on the device")
        )
    elif not cost.failure:
        yield "Starting CUDA: not measured, since there is no device"
    if cost.failure:
        yield f"Failed: {cost.failure}"
