"""Advice that follows from an error's message and its traceback."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, get_args

from lightning_memguard.diagnosis.advice.sites import KnownSite, StepActivity, failing_function
from lightning_memguard.diagnosis.causes import holders_of
from lightning_memguard.diagnosis.messages import ErrorMessage
from lightning_memguard.diagnosis.sizes import Sizes
from lightning_memguard.units import GIB, MIB, format_bytes

# The keys of these two are those of `formats.CLUES`.
POINTERS = {
    "timeout": "A collective timed out, which is no memory error: another rank died, hangs or has "
    "fewer batches, so read each rank's log for an earlier error.",
    "descriptors": "File descriptors ran out, which is no memory error: raise ulimit -n, and "
    "clone() the tensors that you keep from a DataLoader's batches.",
    "cache_flush": "This is only a warning: the GPU was full, so torch emptied its cache.",
}
_MEMORY_REQUESTS = {
    "slurm": "#SBATCH --mem=64G  # or more; sacct -j JOBID -o ReqMem,MaxRSS shows the job's use",
    "kubernetes": "resources: {requests: {memory: 64Gi}, limits: {memory: 64Gi}}  # or more, in "
    "the container's spec; a /dev/shm in memory counts against it",
    "docker": "docker run --memory=64g ...  # raise the container's limit",
}
_CHECK_SHAPES = (
    "print(a.shape, b.shape)  # at the failing line, since one tensor is huge: crop or tile a "
    "large input, and look for a broadcast such as (N, 1) with (N,)"
)


class RunSettings(NamedTuple):
    """What is known about the run, so that nothing is advised that is set already."""

    clues: Collection[str] = ()
    num_workers: int | None = None
    pin_memory: bool | None = None


def for_error(
    message: ErrorMessage, cause: str, sites: Sequence[KnownSite], settings: RunSettings
) -> tuple[str, ...]:
    """The best first. What the message's own figures show leads, and then the traceback."""
    by_cause, checks = for_cause(message, cause, settings), _checks(message, settings)
    by_site = _for_sites(message, sites, settings)
    is_in_step = sites and sites[0].activity in get_args(StepActivity)
    if sites and cause in sites[0].outranks:
        return tuple(dict.fromkeys([*by_site, *by_cause, *checks]))
    if message.format.kind == "driver" and not is_in_step:
        # Had torch's own tensors filled the device, its allocator would have raised, with sizes.
        return tuple(dict.fromkeys([*by_cause, *checks, *by_site]))
    return tuple(dict.fromkeys([*by_cause, *by_site, *checks]))


def _for_sites(
    message: ErrorMessage, sites: Sequence[KnownSite], settings: RunSettings
) -> Iterator[str]:
    known, sizes = message.format, message.sizes
    for site in sites:
        if site.activity == "lightning_step" and "memguard" in settings.clues:
            yield "Read the [memguard] report in this log: it has measured what held the memory."
            break
        if site.activity == "lightning_step" and known.retry_safe:
            yield "Trainer(callbacks=[MemGuard()])  # under Lightning, retries the step"
        yield site.advice(on_host=known.on_host)
        if site.activity != "operator":
            break
    if (sizes.requested or 0) > (sizes.total or 32 * GIB) / 2:
        yield _CHECK_SHAPES
    if not sites and message.frames:
        function = failing_function(message.frames)
        yield f"Look at what {function} allocates, and what is alive by then. It has no known cure."
    elif not sites and known.kind in ("allocator", "driver", "host", "nvml", "unplaced"):
        yield "Give explain the whole traceback, since the cure depends on where this was raised."


def for_cause(message: ErrorMessage, cause: str, settings: RunSettings) -> Iterator[str]:
    """The cures for a cause that the message has shown. It shows none if tensors fill memory."""
    sizes, kind, device = message.sizes, message.format.kind, message.format.device
    if cause == "absurd_request":
        yield _CHECK_SHAPES
    elif cause == "fragmentation":
        yield from _defragment(sizes, device, settings)
    elif cause == "other_process":
        yield _find_neighbours(sizes, device)
        yield "Trainer(devices=[1])  # or whichever GPU is free"
        yield "torch.cuda.set_device(local_rank)  # if they are this job's own ranks"
    elif cause == "other_library":
        yield "export TF_FORCE_GPU_ALLOW_GROWTH=true XLA_PYTHON_CLIENT_PREALLOCATE=false  # TF, JAX"
        yield "Look for another allocator in this process: CuPy, FAISS, DALI, ONNX Runtime, NCCL."
    elif cause == "process_cap":
        module = "torch.xpu" if device == "xpu" else "torch.cuda"
        yield f"{module}.set_per_process_memory_fraction(1.0)  # or remove the call that set it"
    elif cause == "shared_memory":
        if kind == "shm_mapping":
            yield "kept.append(batch.clone())  # a tensor kept from a worker keeps its mapping open"
            yield "sysctl -w vm.max_map_count=1048576  # as root: the limit on mappings"
        yield "docker run --shm-size=8g ...  # on Kubernetes, mount a Memory emptyDir on /dev/shm"
        yield from _fewer_workers(settings.num_workers)
        yield "df -h /dev/shm  # shows its size, and whether dead runs left files in it"
    elif cause == "host_memory" and kind != "host":
        yield from _free_host_memory(message, settings)
    elif kind == "nccl":
        yield "torch.cuda.set_device(local_rank)  # or every rank puts its buffers on GPU 0"
        yield "torch.cuda.empty_cache()  # before the collective: NCCL cannot use torch's cache"


def _checks(message: ErrorMessage, settings: RunSettings) -> Iterator[str]:
    """What else could have let the request through, and how to find out more."""
    sizes, known, held = message.sizes, message.format, holders_of(message.sizes)
    if held["fragmentation"] >= GIB // 2:
        yield next(_defragment(sizes, known.device, settings))
    if known.device == "mps" and sizes.allowed:
        yield "export PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0  # lifts the cap, but can freeze the Mac"
    may_be_shared = sizes.total is None or sizes.is_async or held["other_process"] >= GIB
    if known.device in ("cuda", "hip", "xpu") and may_be_shared:
        yield _find_neighbours(sizes, known.device)
    if known.doubt and known.device == "cuda":
        yield "export CUDA_LAUNCH_BLOCKING=1  # shows the real error, if it is another"
    if known.on_host or known.device == "unknown":
        yield "lightning-memguard doctor  # shows what is free, and the limits that you could raise"


def _defragment(sizes: Sizes, device: str, settings: RunSettings) -> Iterator[str]:
    export = f"export PYTORCH_{device.upper()}_ALLOC_CONF="
    # Blocks as large as the request must stay whole. Torch accepts no value under 20.
    megabytes = min(max((sizes.requested or 0) // MIB, 32), 512)
    no_split = f"{export}max_split_size_mb:{1 << megabytes.bit_length() - 1}"
    if device == "xpu":
        yield "torch.xpu.empty_cache()  # between phases that use tensors of different sizes"
    elif sizes.is_async:
        yield f"{export}backend:native,expandable_segments:True  # in place of cudaMallocAsync"
    elif sizes.is_old:
        yield f"{no_split}  # keeps large blocks whole; needs torch 1.10 or later"
    elif not sizes.is_expandable and "not_expandable" not in settings.clues:
        yield f"{export}expandable_segments:True  # lets the cache's pieces join"
        yield f"{no_split}  # where expandable segments are not supported, as on Windows"
    yield "Pad batches to a few fixed lengths, so that cached blocks can be used again."


def _find_neighbours(sizes: Sizes, device: str) -> str:
    named = ", ".join(f"pid {pid} held {format_bytes(size)}" for size, pid in sizes.neighbours[:3])
    command = {"hip": "rocm-smi --showpids", "xpu": "xpu-smi ps"}.get(device, "nvidia-smi")
    return f"{command}  # {named or 'see who else is on the GPU'}; end what is yours and left over"


def _fewer_workers(count: int | None) -> Iterator[str]:
    if count is None:
        yield "DataLoader(..., num_workers=2)  # or fewer, if the run has any: each holds batches"
    elif count > 0:
        yield f"DataLoader(..., num_workers={count // 2})  # down from {count}: each holds batches"


def _free_host_memory(message: ErrorMessage, settings: RunSettings) -> Iterator[str]:
    known = message.format
    if is_killed := known.kind in ("worker_killed", "job_killed"):
        yield from [line for clue, line in _MEMORY_REQUESTS.items() if clue in settings.clues][:1]
    workers = list(_fewer_workers(settings.num_workers))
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
    if is_killed and "memguard" not in settings.clues:
        yield "Trainer(callbacks=[LeakDetector(), HostGuard()])  # name a leak, act before a kill"
