"""``lightning-memguard doctor``: the memory that a run would have here, and what to change."""

import argparse
import os
import sys
from collections.abc import Iterator

from lightning_memguard.diagnosis.advice import machine as checks
from lightning_memguard.probes import cgroup, nvml, process, startup
from lightning_memguard.units import format_bytes
from lightning_memguard.user_text import printable


def run(args: argparse.Namespace) -> int:
    if sys.stderr.isatty():
        print("Starting torch to measure it...", file=sys.stderr)
    # The boards and the host are read first, so that the measuring process is not among the users.
    machine = checks.Machine(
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


def describe(machine: checks.Machine) -> str:
    variables = machine.environment.items()
    settings = [f"{k}={value!r}" for k, value in variables if k in checks.ALLOCATOR_VARIABLES]
    sections = {
        "GPUs": list(_boards(machine)) or ["No NVIDIA GPU or driver found."],
        "Devices that torch sees": _mapping(machine),
        "Allocator settings": settings or ["None set."],
        "Host": _host(machine),
        "Start-up, paid by every process": _startup(machine.startup),
        "What to change": checks.changes(machine) or ["Nothing."],
    }
    text = "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items())
    # Variables and errors may hold characters that the terminal lacks.
    return printable(text).encode("ascii", "backslashreplace").decode()


def _used(used_bytes: int | None, total_bytes: int | None) -> str:
    if used_bytes is None or total_bytes is None:
        return "reports no memory of its own; see Host"
    return f"{format_bytes(used_bytes)} of {format_bytes(total_bytes)} in use"


def _boards(machine: checks.Machine) -> Iterator[str]:
    for board in machine.boards:
        yield f"GPU {board.index}: {board.name}, {_used(board.used_bytes, board.total_bytes)}"
        for pid, size in sorted(board.processes, key=lambda listed: -(listed[1] or 0)):
            yield f"  pid {pid}: {'size unknown' if size is None else format_bytes(size)}"


def _mapping(machine: checks.Machine) -> Iterator[str]:
    value = machine.environment.get(checks.VISIBLE)
    yield checks.VISIBLE + (" is not set." if value is None else f"={value!r}")
    visible, devices = dict(enumerate(checks.visible_boards(machine))), machine.startup.devices
    if devices is None:
        # Torch did not get far enough to say, so the variable alone has to.
        for index, board in visible.items():
            yield f"cuda:{index} would be {f'GPU {board.index}' if board else 'a MIG instance'}"
    elif not devices:
        yield f"No CUDA device. Torch's backend is {machine.startup.backend}."
    for index, (name, _, total_bytes) in enumerate(devices or ()):
        which = f"GPU {board.index}: " if (board := visible.get(index)) else ""
        yield f"cuda:{index} is {which}{name}, {format_bytes(total_bytes)}"


def _host(machine: checks.Machine) -> Iterator[str]:
    memory, job, shared = machine.memory, machine.job, machine.shared
    available, total = format_bytes(memory.available_bytes), format_bytes(memory.total_bytes)
    yield f"Memory: {available} of {total} available"
    yield f"cgroup limit: {_used(job.used_bytes, job.limit_bytes) if job else 'none'}"
    for option, size in machine.ulimits.items():
        yield f"ulimit {option}: {format_bytes(size)} a process"
    yield f"Shared memory: {_used(shared.used_bytes, shared.total_bytes) if shared else 'no limit'}"
    yield f"Descriptor limit: {machine.descriptor_limit or 'none'}"


def _startup(cost: startup.Startup) -> Iterator[str]:
    if cost.import_seconds is not None:
        held = f"{format_bytes(cost.import_bytes or 0)} of host memory"
        yield f"import torch ({cost.torch_version}): {cost.import_seconds:.1f} s, {held}"
    if cost.cuda_seconds is not None:
        held, on_device = format_bytes(cost.cuda_host_bytes or 0), cost.cuda_device_bytes
        more = "" if on_device is None else f", {format_bytes(on_device)} on the device"
        yield f"Starting CUDA: {cost.cuda_seconds:.1f} s, {held} of host memory{more}"
    if cost.failure:
        yield f"Failed: {cost.failure}"
