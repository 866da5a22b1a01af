"""The arithmetic: from a message's sizes to its cause, and to the sentence that shows why."""

from collections import Counter

from lightning_memguard.diagnosis.messages import ErrorMessage
from lightning_memguard.diagnosis.sizes import Sizes
from lightning_memguard.units import GIB, format_bytes

# Long sequences overshoot a device a few times over; a wrong broadcast, by orders of magnitude.
_ABSURD_TIMES_TOTAL = 10
_ABSURD_BYTES = 1024 * GIB
# What a process's CUDA context and library handles take beside torch's allocator.
_CONTEXT_BYTES = GIB
# A full device always has some cache and some neighbours. These shares make them the cause.
_HOLDERS = {
    "other_process": (0.2, "other processes"),
    "other_library": (0.2, "code outside torch in this process"),
    "fragmentation": (0.08, "torch's cache, in unusable pieces,"),
}
# Each kind of message, with its cause and summary if its sizes show no other.
KINDS = {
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
}


def find_cause(message: ErrorMessage) -> tuple[str, str]:
    """The cause, and the figures that show it."""
    known, requested = message.format, message.sizes.requested
    cause, summary = _by_sizes(message) or KINDS[known.kind]
    if known.doubt:
        summary += f" The message is ambiguous: it can also mean {known.doubt}."
        cause = "unknown" if (known.kind, cause) == ("host", "host_memory") else cause
    request = "an allocation" if requested is None else f"a request for {format_bytes(requested)}"
    return cause, summary.format(request=request)


def holders_of(sizes: Sizes) -> Counter[str]:
    """By cause, the bytes that are no live tensors and would have let the request through."""
    allocated, reserved = sizes.allocated, sizes.reserved
    held: Counter[str] = Counter()
    if allocated is not None and reserved is not None:
        held["fragmentation"] = reserved - allocated
    if sizes.total is not None and sizes.free is not None:
        used = sizes.total - sizes.free
        if sizes.is_async and allocated is not None:
            # The pool cannot be told from a neighbour, but it is rarely larger than what it serves.
            gap = used - allocated - _CONTEXT_BYTES
            held["fragmentation" if gap <= allocated else "other_process"] = gap
        elif sizes.own is not None:
            held["other_process"] = used - sizes.own
            held["other_library"] = 0 if reserved is None else sizes.own - reserved - _CONTEXT_BYTES
        elif reserved is not None:
            held["other_process"] = used - reserved - _CONTEXT_BYTES
    shortfall = max((sizes.requested or 0) - (sizes.free or 0), 1)
    return Counter({cause: size for cause, size in held.items() if size >= shortfall})


def _by_sizes(message: ErrorMessage) -> tuple[str, str] | None:
    sizes, known = message.sizes, message.format
    if (requested := sizes.requested) is None:
        return None
    needed, limit = f"One tensor needed {format_bytes(requested)}", sizes.total or sizes.allowed
    if requested >= (limit * _ABSURD_TIMES_TOTAL if limit else _ABSURD_BYTES):
        beyond = f", {requested / limit:,.0f} times the device's memory" if limit else ""
        return "absurd_request", f"{needed}{beyond}: a shape may be wrong."
    if known.kind == "allocator" and known.device == "mps":
        return _on_mps(sizes, requested)
    if sizes.total is None:
        return None
    verdict = _on_gpu(sizes, requested, sizes.total)
    had_enough = verdict is None or verdict[0] == "host_memory"
    if known.device == "xpu" and had_enough and requested >= 4 * GIB:
        return "too_large", f"{needed}, and many Intel GPUs refuse 4 GiB in one piece."
    return verdict


def _on_mps(sizes: Sizes, requested: int) -> tuple[str, str]:
    asked = format_bytes(requested)
    if sizes.allocated is None or sizes.allowed is None:
        return "too_large", f"Torch needed a buffer of {asked}, which Metal refused."
    if sizes.allocated + sizes.untracked + requested < sizes.allowed / 2:
        return "unknown", f"Metal refused {asked} far below its limit, as in a virtual machine."
    return "too_large", (
        f"Torch needed {asked} more, while tensors held {format_bytes(sizes.allocated)} and "
        f"Metal {format_bytes(sizes.untracked)} of the {format_bytes(sizes.allowed)} allowed."
    )


def _on_gpu(sizes: Sizes, requested: int, total: int) -> tuple[str, str] | None:
    free, allocated = sizes.free, sizes.allocated
    held = sizes.reserved if sizes.reserved is not None else allocated
    asked, capacity = format_bytes(requested), f"the device's {format_bytes(total)}"
    if requested > total:
        return "too_large", f"One tensor needed {asked}, more than {capacity}."
    if free is not None and free >= requested:
        opening = f"The device had {format_bytes(free)} free and only {asked} was needed"
        if sizes.allowed is not None and (held is None or held + requested > sizes.allowed * 0.98):
            cap = format_bytes(sizes.allowed)
            return "process_cap", f"{opening}, but this process is capped at {cap} of {capacity}."
        # A driver hands out neither its last few hundred MiB nor nearly all it has in one piece.
        if free - requested >= max(min(GIB, total // 10), requested // 2):
            return "host_memory", f"{opening}, so it was probably host memory that ran out."
        if requested > total / 2:
            return "too_large", f"One tensor needed {asked}, most of {capacity}."

    def fills(size: int | None) -> bool:
        return free is not None or (size or 0) + requested >= 0.75 * total

    left = "" if free is None else f" with {format_bytes(free)} free"
    opening = f"Torch needed {asked} more{left}, and"
    for cause, size in holders_of(sizes).most_common():
        least_share, holder = _HOLDERS[cause]
        if size >= least_share * total and fills(sizes.reserved):
            holder = "the async pool or a neighbour" if sizes.is_async else holder
            return cause, f"{opening} {holder} held {format_bytes(size)} of {capacity}."
    if allocated is None or not fills(allocated):
        return None
    return "too_large", f"{opening} its tensors held {format_bytes(allocated)} of {capacity}."
