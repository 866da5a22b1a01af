"""What ``HostGuard`` tells the user."""

import signal

from lightning_memguard.diagnosis.advice import host as advice
from lightning_memguard.host.pressure import Pressure
from lightning_memguard.probes.host import HostLimit, HostReading
from lightning_memguard.probes.process import SharedMemory
from lightning_memguard.units import format_bytes

_WHEN_FULL = (
    "When it is full, workers die of a bus error or the loader hangs.\n"
    f"  {advice.MORE_SHARED_MEMORY}"
)
_LIMITS = {
    "machine": "the machine's {}",
    "cgroup": "the job's {} cgroup limit",
    "memory.high": "the job's {} cgroup limit (memory.high)",
    "option": "the {} limit",
    "ulimit": "the process's {} ulimit",
}
_KILLS = " At the limit the kernel kills the job."
_AT_THE_LIMIT = {
    "machine": _KILLS,
    "cgroup": _KILLS,
    "memory.high": " Above the limit the kernel throttles the job, which can look like a hang.",
    "option": "",
    "ulimit": " At the limit an allocation fails.",
}
# By number, since Windows has neither name.
_SIGKILL = 9
_SIGBUS = getattr(signal, "SIGBUS", 7)


def describe_use(limit: HostLimit) -> str:
    """Such as ``14.5 GiB, 91% of the 16 GiB limit``."""
    name = _LIMITS[limit.source].format(format_bytes(limit.limit_bytes))
    return f"{format_bytes(limit.used_bytes)}, {limit.fraction:.0%} of {name}"


def describe_shared(shared: SharedMemory) -> str:
    """Such as ``/dev/shm has 60 MiB of 64 MiB in use``."""
    used, total = format_bytes(shared.used_bytes), format_bytes(shared.total_bytes)
    return f"/dev/shm has {used} of {total} in use"


def describe_pressure(pressure: Pressure, reading: HostReading, queued_bytes: int) -> str:
    """How near the limit is, and who holds the memory."""
    limit = pressure.limit
    text = f"host memory is at {describe_use(limit)}"
    if pressure.growth_bytes:
        left = (limit.limit_bytes - limit.used_bytes) / pressure.growth_bytes
        text += (
            f", and grows by {format_bytes(pressure.growth_bytes)} a batch: "
            f"the limit is about {max(left, 1):.0f} away"
        )
    text += f".{_AT_THE_LIMIT[limit.source]}"
    queued = f" Prefetched batches take up to {format_bytes(queued_bytes)}." if queued_bytes else ""
    return f"{text}\n  {_holders(reading)}.{queued}"


def describe_joining(workers: int, each_bytes: float, then: HostLimit) -> str:
    """That validation's workers would pass a limit."""
    return (
        f"validation will start {workers} workers beside training's. If each takes "
        f"{format_bytes(each_bytes)}, as those do, host memory will be at {describe_use(then)}."
        f"{_AT_THE_LIMIT[then.source]}\n  {advice.FEWER_VALIDATION_WORKERS}"
    )


def describe_shortfall(
    batch_bytes: int, needed_bytes: int, free_bytes: int, settings: str, ranks: int
) -> str:
    """Why the prefetched batches will not fit in shared memory."""
    on_ranks = f" on each of {ranks} ranks" if ranks > 1 else ""
    return (
        f"batches of {format_bytes(batch_bytes)} with {settings}{on_ranks} can take "
        f"{format_bytes(needed_bytes)} of shared memory, and /dev/shm has "
        f"{format_bytes(free_bytes)} for them. {_WHEN_FULL}"
    )


def describe_full(shared: SharedMemory) -> str:
    """That shared memory is nearly used up, whoever uses it."""
    return f"shared memory is low: {describe_shared(shared)}. {_WHEN_FULL}"


def describe_reduction(epoch: int, changes: list[str], *, fewer_workers: bool) -> str:
    """What was lowered, and what that does to the result."""
    effect = "The samples and their order are unchanged."
    if fewer_workers:
        effect = (
            "The sampler's order is unchanged. As reduce_workers=True allows, random augmentation "
            "draws other numbers than it would have, and persistent workers start afresh."
        )
    lowered = ", and ".join(changes)
    return f"host memory is short, so from epoch {epoch} on HostGuard lowers {lowered}.\n  {effect}"


def describe_death(exit_code: int | None, last: HostReading, age_s: float, oom_killed: bool) -> str:
    """How a worker ended, the last readings, and the likely cause."""
    if exit_code is None:
        how = "died"
    elif exit_code >= 0:
        how = f"exited with code {exit_code}"
    else:
        # In torch's words, which `explain` reads. torch has them only if SIGCHLD reached it.
        how = f"was killed by signal: {signal.strsignal(-exit_code)}"
    shared = f" {describe_shared(last.shared)}." if last.shared else ""
    return (
        f"a DataLoader worker {how}. {_cause(exit_code, last, oom_killed)}\n"
        f"  Last readings, {age_s:.1f} s earlier: host memory at {describe_use(last.fullest)}. "
        f"{_holders(last)}.{shared}"
    )


def _cause(exit_code: int | None, last: HostReading, oom_killed: bool) -> str:
    remedy = advice.KILLED_WORKER
    if exit_code == -_SIGBUS:
        return (
            "The likely cause is that shared memory ran out; a memory-mapped file that shrank "
            f"does the same. {advice.MORE_SHARED_MEMORY}"
        )
    if exit_code not in (None, -_SIGKILL):
        return (
            "That is not how the kernel ends a process for its memory. The likely cause is a "
            "crash or an exit in the dataset's code, or a signal from outside: try num_workers=0."
        )
    if oom_killed:
        return f"The kernel's OOM killer ended it: the job's cgroup counted a kill. {remedy}"
    if last.fullest.fraction >= 0.8:
        return f"The likely cause is the kernel's OOM killer, as host memory was short. {remedy}"
    return (
        "The usual cause is the kernel's OOM killer, but memory was not short when last read: "
        "either it rose suddenly, as with one huge sample, or something else killed the worker. "
        "`dmesg` lists the kernel's kills."
    )


def _holders(reading: HostReading) -> str:
    text = f"This process holds {format_bytes(reading.process_bytes)}"
    if reading.workers_bytes:
        text += f" and its workers {format_bytes(reading.workers_bytes)}"
    return text
