"""Advice that follows from an error's message and its traceback."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lightning_memguard.diagnosis.advice.sites import KnownSite, failing_function
from lightning_memguard.diagnosis.causes import OOMCause, own_bytes, shares_of
from lightning_memguard.diagnosis.messages import ErrorMessage
from lightning_memguard.diagnosis.sizes import Sizes
from lightning_memguard.units import GIB, MIB, format_bytes

_LIST_PROCESSES = {"hip": "rocm-smi --showpids", "xpu": "xpu-smi ps"}
_STEPS = ("operator", "step", "lightning_step")
_HUGE_BYTES = 16 * GIB
_DOCTOR = "lightning-memguard doctor  # shows what is free, and the limits that you could raise"


@dataclass(frozen=True)
class RunSettings:
    """What is known about the run, so that nothing is advised that is set already.

    Attributes:
        can_expand_segments: Whether expandable segments are supported, and off.
        is_guarded: Whether it has MemGuard.
        memory_request: The line that asks the job's scheduler for more host memory.
    """

    num_workers: int | None = None
    pin_memory: bool | None = None
    can_expand_segments: bool = True
    is_guarded: bool = False
    memory_request: str | None = None


def for_error(
    message: ErrorMessage, cause: OOMCause, sites: Sequence[KnownSite], settings: RunSettings
) -> tuple[str, ...]:
    """The best first. What the message's own figures show leads, and then the traceback."""
    by_cause = list(for_cause(message, cause, settings))
    by_site = list(_for_sites(message, sites, settings))
    checks = list(_checks(message, settings))
    if sites and cause in sites[0].outranks:
        ordered = by_site + by_cause + checks
    elif message.format.kind == "driver" and not (sites and sites[0].activity in _STEPS):
        # Had torch's own tensors filled the device, its allocator would have raised, with sizes.
        ordered = by_cause + checks + by_site
    else:
        ordered = by_cause + by_site + checks
    return tuple(dict.fromkeys(ordered))


def _for_sites(
    message: ErrorMessage, sites: Sequence[KnownSite], settings: RunSettings
) -> Iterator[str]:
    on_host, sizes = message.format.on_host, message.sizes
    for site in sites:
        if site.activity == "lightning_step" and settings.is_guarded:
            yield "Read the [memguard] report in this log: it has measured what held the memory."
            break
        if site.activity == "lightning_step" and message.format.retry_safe:
            yield "Trainer(callbacks=[MemGuard()])  # under Lightning, retries the step"
        yield site.advice(on_host=on_host)
        if site.activity != "operator":
            break
    if (sizes.requested or 0) > (sizes.total / 2 if sizes.total else _HUGE_BYTES):
        yield _shrink_tensor(sizes)
    if not sites and message.frames:
        yield (
            f"Look at what {failing_function(message.frames)} allocates, and at what is still "
            "alive when it is called. No cure is known for that function."
        )
    elif not sites and message.format.kind in ("allocator", "driver", "host", "nvml", "unplaced"):
        yield (
            "Give explain the whole traceback, since the cure depends on where this was raised. "
            "Only in a forward or backward pass is it a smaller batch or smaller inputs."
        )


def for_cause(message: ErrorMessage, cause: OOMCause, settings: RunSettings) -> Iterator[str]:
    """The cures for a cause that the message has shown. It shows none if tensors fill memory."""
    sizes, kind, device = message.sizes, message.format.kind, message.format.device
    if cause == "absurd_request":
        yield _shrink_tensor(sizes)
    elif cause == "fragmentation":
        yield from _defragment(sizes, device, settings)
    elif cause == "other_process":
        yield _find_neighbours(sizes, device)
        yield "Trainer(devices=[1])  # or whichever GPU is free"
        yield "torch.cuda.set_device(local_rank)  # if they are this job's own ranks"
    elif cause == "other_library":
        yield (
            "export TF_FORCE_GPU_ALLOW_GROWTH=true XLA_PYTHON_CLIENT_PREALLOCATE=false  "
            "# TensorFlow and JAX take most of a GPU as soon as they touch it"
        )
        yield "Look for another allocator in this process: CuPy, FAISS, DALI, ONNX Runtime, NCCL."
    elif cause == "process_cap":
        module = "torch.xpu" if device == "xpu" else "torch.cuda"
        yield f"{module}.set_per_process_memory_fraction(1.0)  # or remove the call that set it"
    elif cause == "shared_memory":
        yield from _free_shared_memory(message, settings)
    elif cause == "host_memory" and kind != "host":
        yield from _free_host_memory(message, settings)
    elif kind == "nccl":
        yield "torch.cuda.set_device(local_rank)  # or every rank puts its buffers on GPU 0"
        yield "torch.cuda.empty_cache()  # before the collective: NCCL cannot use torch's cache"


def _checks(message: ErrorMessage, settings: RunSettings) -> Iterator[str]:
    """What else could have let the request through, and how to find out more."""
    sizes, known = message.sizes, message.format
    shares = shares_of(sizes)
    if shares.cache >= max(shares.shortfall, GIB // 2):
        yield next(_defragment(sizes, known.device, settings))
    if known.device == "mps" and sizes.allowed:
        yield "export PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0  # lifts the cap, but can freeze the Mac"
    elif known.device in ("cuda", "hip", "xpu") and (
        sizes.total is None or sizes.pooled or shares.others >= max(shares.shortfall, GIB)
    ):
        yield _find_neighbours(sizes, known.device)
    if known.doubt and known.device == "cuda":
        yield "export CUDA_LAUNCH_BLOCKING=1  # shows the real error, if it is another"
    if known.on_host or known.device == "unknown":
        yield _DOCTOR


def _shrink_tensor(sizes: Sizes) -> str:
    size = f" of {format_bytes(sizes.requested)}" if sizes.requested else ""
    return (
        f"print(a.shape, b.shape)  # at the failing line, for one tensor{size}: crop or tile a "
        "huge input, and look for a broadcast such as (N, 1) with (N,)"
    )


def _defragment(sizes: Sizes, device: str, settings: RunSettings) -> Iterator[str]:
    export = f"export PYTORCH_{device.upper()}_ALLOC_CONF="
    # Blocks as large as the request must stay whole. Torch accepts no value under 20.
    megabytes = min(max((sizes.requested or 0) // MIB, 32), 512)
    no_split = f"{export}max_split_size_mb:{1 << megabytes.bit_length() - 1}"
    if device == "xpu":
        yield "torch.xpu.empty_cache()  # between phases that use tensors of different sizes"
    elif sizes.pooled:
        yield f"{export}backend:native,expandable_segments:True  # in place of cudaMallocAsync"
    elif sizes.old_layout:
        yield f"{no_split}  # keeps large blocks whole; needs torch 1.10 or later"
    elif sizes.is_expandable:
        yield "Pad batches to a few fixed lengths; by this message, expandable segments are on."
        return
    elif settings.can_expand_segments:
        yield f"{export}expandable_segments:True  # lets the cache's pieces join"
        yield f"{no_split}  # where expandable segments are not supported, as on Windows"
    yield "Pad batches to a few fixed lengths, so that cached blocks can be used again."


def _find_neighbours(sizes: Sizes, device: str) -> str:
    own = own_bytes(sizes) if sizes.own is None else None
    others = sorted(((size, pid) for pid, size in sizes.processes if size != own), reverse=True)
    named = ", ".join(f"pid {pid} held {format_bytes(size)}" for size, pid in others[:3])
    command = _LIST_PROCESSES.get(device, "nvidia-smi")
    return f"{command}  # {named or 'see who else is on the GPU'}; end what is yours and left over"


def _fewer_workers(settings: RunSettings, why: str) -> Iterator[str]:
    if (count := settings.num_workers) is None:
        yield f"DataLoader(..., num_workers=2)  # or fewer, if the run has workers: {why}"
    elif count > 0:
        yield f"DataLoader(..., num_workers={count // 2})  # down from {count}: {why}"


def _free_host_memory(message: ErrorMessage, settings: RunSettings) -> Iterator[str]:
    known = message.format
    is_killed = known.kind in ("worker_killed", "job_killed")
    if is_killed and settings.memory_request:
        yield settings.memory_request
    workers = list(_fewer_workers(settings, "each worker holds its own batches and copies"))
    unpin = "DataLoader(..., pin_memory=False)  # pinned batches cannot be paged out"
    pinning = [] if settings.pin_memory is False else [unpin]
    yield from pinning + workers if known.kind == "pinned" else workers + pinning
    if known.kind == "paging_file" or not known.on_host:
        yield "On Windows, enlarge the paging file: GPU allocations count against it too."
    if known.kind == "worker_killed":
        yield "paths = np.array(paths)  # in the dataset: workers slowly copy a Python list"
    if known.doubt:
        yield "dmesg -T | grep -i oom  # shows whether the kernel did it, and for lack of memory"
    if known.doubt and known.kind == "worker_killed":
        yield "DataLoader(..., num_workers=0)  # for one run, to see the worker's own error"
    if is_killed and not settings.is_guarded:
        yield "Trainer(callbacks=[LeakDetector(), HostGuard()])  # name a leak, act before a kill"


def _free_shared_memory(message: ErrorMessage, settings: RunSettings) -> Iterator[str]:
    if message.format.kind == "shm_mapping":
        yield "kept.append(batch.clone())  # a tensor kept from a worker keeps its mapping open"
        yield "sysctl -w vm.max_map_count=1048576  # as root: the limit on mappings"
    yield "docker run --shm-size=8g ...  # on Kubernetes, mount a Memory emptyDir on /dev/shm"
    yield from _fewer_workers(settings, "each worker keeps prefetch_factor batches there")
    yield "df -h /dev/shm  # shows its size, and whether dead runs left files in it"
