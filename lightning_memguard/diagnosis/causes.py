"""The arithmetic: from a message's sizes to its cause, and to the sentence that shows why."""

from dataclasses import dataclass
from typing import Literal

from lightning_memguard.diagnosis.formats import ErrorKind
from lightning_memguard.diagnosis.messages import ErrorMessage
from lightning_memguard.diagnosis.sizes import Sizes
from lightning_memguard.units import GIB, format_bytes

OOMCause = Literal[
    "too_large",
    "absurd_request",
    "fragmentation",
    "other_process",
    "other_library",
    "process_cap",
    "host_memory",
    "shared_memory",
    "unknown",
]
CauseAndSummary = tuple[OOMCause, str]

# Long sequences overshoot a device a few times over; a wrong broadcast, by orders of magnitude.
_ABSURD_TIMES_TOTAL = 10
_ABSURD_BYTES = 1024 * GIB
# What a process's CUDA context and library handles take beside torch's allocator.
_CONTEXT_BYTES = GIB
_XPU_BLOCK_BYTES = 4 * GIB
# A full device always has some cache and some neighbours. These shares make them the cause.
_CACHE_SHARE = 0.08
_OUTSIDE_SHARE = 0.2

_BY_KIND: dict[ErrorKind, CauseAndSummary] = {
    "allocator": ("unknown", "The device refused {request}; too few sizes follow to tell why."),
    "driver": ("unknown", "The driver or a library beside torch's allocator could not get memory."),
    "nccl": ("unknown", "NCCL could not get memory on the device for its own buffers."),
    "nvml": ("unknown", "The allocator failed, then failed to ask NVML why, as on MIG and Jetson."),
    "host": ("host_memory", "The host refused {request}: this is RAM, not the GPU."),
    "pinned": ("host_memory", "Page-locked host memory ran out while a batch was being pinned."),
    "paging_file": ("host_memory", "Windows reached its commit limit: RAM plus the paging file."),
    "worker_killed": ("host_memory", "A loader worker was lost, as happens when RAM runs out."),
    "job_killed": ("host_memory", "The process was ended from outside, as when RAM runs out."),
    "shm_full": ("shared_memory", "Shared memory (/dev/shm), which carries batches, is full."),
    "shm_mapping": ("shared_memory", "The process could not map one more shared tensor."),
    "overflow": ("absurd_request", "One tensor's size overflowed: a shape is probably wrong."),
    "unplaced": ("unknown", "Something refused {request}; the message does not say where."),
    "look_alike": ("unknown", "This is no memory error."),
}


@dataclass(frozen=True)
class Shares:
    """Who holds a device's memory apart from live tensors, in bytes. Zero where unknown.

    Attributes:
        cache: Reserved by torch and unused.
        others: Other processes.
        library: This process, outside torch's allocator and the CUDA context.
        shortfall: How much more had to be free for the request to fit.
    """

    cache: int
    others: int
    library: int
    shortfall: int


def shares_of(sizes: Sizes) -> Shares:
    """Divide up a device by what the message says."""
    shortfall = max((sizes.requested or 0) - (sizes.free or 0), 1)
    allocated, reserved = sizes.allocated, sizes.reserved
    cache = 0 if allocated is None or reserved is None else reserved - allocated
    if sizes.total is None or sizes.free is None:
        return Shares(cache, 0, 0, shortfall)
    used = sizes.total - sizes.free
    if sizes.pooled and allocated is not None:
        gap = max(used - allocated - _CONTEXT_BYTES, 0)
        # The pool cannot be told from a neighbour, but it is rarely larger than what it serves.
        return Shares(gap, 0, 0, shortfall) if gap <= allocated else Shares(0, gap, 0, shortfall)
    own = own_bytes(sizes)
    if own is None:
        others = 0 if reserved is None else used - reserved - _CONTEXT_BYTES
        return Shares(cache, max(others, 0), 0, shortfall)
    library = 0 if reserved is None else own - reserved - _CONTEXT_BYTES
    return Shares(cache, max(used - own, 0), max(library, 0), shortfall)


def own_bytes(sizes: Sizes) -> int | None:
    """This process's whole share. In a container torch lists it among the others, by a host pid."""
    if sizes.own is not None or sizes.reserved is None:
        return sizes.own
    return min((size for _, size in sizes.processes if size >= sizes.reserved), default=None)


def find_cause(message: ErrorMessage) -> CauseAndSummary:
    """The cause, and the figures that show it."""
    cause, summary = _judge(message)
    if doubt := message.format.doubt:
        summary += f" The message is ambiguous: it can also mean {doubt}."
    return cause, summary


def _judge(message: ErrorMessage) -> CauseAndSummary:
    sizes, known = message.sizes, message.format
    requested = sizes.requested
    if requested is not None:
        limit = sizes.total or sizes.allowed
        if requested >= (limit * _ABSURD_TIMES_TOTAL if limit else _ABSURD_BYTES):
            beyond = "more than a step can plausibly use"
            if limit:
                beyond = f"{requested / limit:,.0f} times the {format_bytes(limit)} there is"
            asked = format_bytes(requested)
            return "absurd_request", f"One tensor needed {asked}, {beyond}: a shape may be wrong."
        if known.kind == "allocator":
            judge = {"mps": _on_mps, "xpu": _on_xpu}.get(known.device, _on_gpu)
            if verdict := judge(sizes, requested):
                return verdict
    cause, summary = _BY_KIND[known.kind]
    request = "an allocation" if requested is None else f"a request for {format_bytes(requested)}"
    if known.doubt and known.kind == "host":
        cause = "unknown"
    return cause, summary.format(request=request)


def _on_mps(sizes: Sizes, requested: int) -> CauseAndSummary:
    asked = format_bytes(requested)
    if sizes.allocated is None or sizes.allowed is None:
        return "too_large", f"Torch needed a buffer of {asked}, which Metal refused."
    if sizes.allocated + (sizes.untracked or 0) + requested < sizes.allowed / 2:
        return "unknown", f"Metal refused {asked} far below its limit, as in a virtual machine."
    return "too_large", (
        f"Torch needed {asked} more, while tensors held {format_bytes(sizes.allocated)} and "
        f"Metal {format_bytes(sizes.untracked or 0)} of the {format_bytes(sizes.allowed)} allowed."
    )


def _on_xpu(sizes: Sizes, requested: int) -> CauseAndSummary | None:
    verdict = _on_gpu(sizes, requested)
    had_enough = sizes.total is not None and (verdict is None or verdict[0] == "host_memory")
    if had_enough and requested >= _XPU_BLOCK_BYTES:
        return "too_large", (
            f"One tensor needed {format_bytes(requested)}, and many Intel GPUs refuse "
            f"{format_bytes(_XPU_BLOCK_BYTES)} in one piece, however much is free."
        )
    return verdict


def _on_gpu(sizes: Sizes, requested: int) -> CauseAndSummary | None:
    total, free, allocated = sizes.total, sizes.free, sizes.allocated
    if total is None:
        return None
    asked, capacity = format_bytes(requested), format_bytes(total)
    if requested > total:
        return "too_large", f"One tensor needed {asked}, and the whole device has {capacity}."

    held = sizes.reserved if sizes.reserved is not None else allocated
    if free is not None and free >= requested:
        opening = f"The device had {format_bytes(free)} free and only {asked} was needed"
        if sizes.allowed is not None and (held is None or held + requested > sizes.allowed * 0.98):
            cap = format_bytes(sizes.allowed)
            return "process_cap", f"{opening}, but this process is capped at {cap} of {capacity}."
        # A driver hands out neither its last few hundred MiB nor nearly all it has in one piece.
        if free - requested >= max(min(GIB, total // 10), requested // 2):
            return "host_memory", f"{opening}, so it was probably host memory that ran out."
        if requested > total / 2:
            return "too_large", f"One tensor needed {asked}, most of the device's {capacity}."

    shares = shares_of(sizes)
    left = "" if free is None else f" with {format_bytes(free)} free"
    opening = f"Torch needed {asked} more{left}"
    if verdict := _blame(sizes, shares, total):
        return verdict[0], f"{opening}, and {verdict[1]} of the device's {capacity}."
    if allocated is None or (free is None and allocated + requested < 0.75 * total):
        return None
    return "too_large", (
        f"{opening}, and its tensors already held {format_bytes(allocated)} of the device's "
        f"{capacity}."
    )


def _blame(sizes: Sizes, shares: Shares, total: int) -> CauseAndSummary | None:
    """The largest holder that is both sizeable and enough to cover the shortfall."""
    if sizes.free is None and (sizes.reserved or 0) + shares.shortfall < 0.75 * total:
        return None
    pool = "the async pool or a neighbour" if sizes.pooled else "torch's cache, in unusable pieces,"
    suspects: list[tuple[int, float, OOMCause, str]] = [
        (shares.others, _OUTSIDE_SHARE, "other_process", "other processes"),
        (shares.library, _OUTSIDE_SHARE, "other_library", "code outside torch in this process"),
        (shares.cache, _CACHE_SHARE, "fragmentation", pool),
    ]
    for size, share, cause, holder in sorted(suspects, reverse=True):
        if size >= max(shares.shortfall, share * total):
            return cause, f"{holder} held {format_bytes(size)}"
    return None
