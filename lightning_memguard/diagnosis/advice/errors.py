"""The remedies that fit a cause, best first. Each starts with the line to paste, if it has one."""

from collections.abc import Iterator
from dataclasses import dataclass

from lightning_memguard.diagnosis.advice.sites import advise_for_site
from lightning_memguard.diagnosis.causes import Cause, own_bytes, shares_of
from lightning_memguard.diagnosis.messages import ErrorMessage
from lightning_memguard.diagnosis.sizes import Sizes
from lightning_memguard.units import GIB, MIB, format_bytes

# A dataset smaller than this is not what filled the memory.
_NOTABLE_BYTES = 64 * MIB
# For these, the remedies of a breakdown say the same with figures, and know what is already set.
_EXPLAINED_SITES = ("optimizer", "save", "weights", "epoch_end", "loss")
_LIST_PROCESSES = {"hip": "rocm-smi --showpids", "xpu": "xpu-smi ps"}


@dataclass(frozen=True)
class RunFacts:
    """What a live run knows that the message does not. None is unknown.

    Attributes:
        grad_in_eval: Gradients were enabled during validation, test or prediction.
        dataset_host_bytes: The arrays that the dataset holds in host memory.
        dataset_device_bytes: The tensors that the dataset holds on the device.
        in_optimizer_step: The error came from the optimizer's own update.
        leak: The message of a leak that has been found.
        num_workers: The loader's setting.
        pin_memory: The loader's setting.
        guarded: The run has MemGuard already, so neither that nor a smaller batch is a remedy.
        sample_too_large: One sample, longer than those that fitted, did not fit by itself.
        remedies: What follows from the breakdown of the memory. It replaces the guesses.
        sharded: The model is sharded already.
        expandable_segments: The allocator has them already.
        memory_request: The line that asks the job's scheduler for more host memory.
    """

    grad_in_eval: bool = False
    dataset_host_bytes: int | None = None
    dataset_device_bytes: int | None = None
    in_optimizer_step: bool = False
    leak: str | None = None
    num_workers: int | None = None
    pin_memory: bool | None = None
    guarded: bool = False
    sample_too_large: bool = False
    remedies: tuple[str, ...] = ()
    sharded: bool = False
    expandable_segments: bool = False
    memory_request: str | None = None


def advise(cause: Cause, message: ErrorMessage, facts: RunFacts) -> tuple[str, ...]:
    """Remedies, best first. What the run knows leads, unless the sizes point somewhere else."""
    general, known = list(_by_cause(cause, message, facts)), list(_by_facts(cause, message, facts))
    elsewhere = cause not in ("too_large", "unknown", "host_memory") or (
        cause == "host_memory" and not message.format.on_host
    )
    return tuple(dict.fromkeys(general + known if elsewhere else known + general))


def _by_facts(cause: Cause, message: ErrorMessage, facts: RunFacts) -> Iterator[str]:
    on_host = message.format.on_host or cause == "host_memory"
    if facts.leak:
        yield f"Fix the leak first: {facts.leak}"
    if facts.memory_request and message.format.kind in ("job_killed", "worker_killed"):
        yield facts.memory_request
    if cause == "shared_memory":
        return
    if facts.grad_in_eval:
        yield (
            "with torch.no_grad():  # gradients are enabled in evaluation, so every activation is "
            "kept; remove enable_grad() or set_grad_enabled(True) where it is not needed"
        )
    yield from facts.remedies
    if not (facts.remedies and message.site in _EXPLAINED_SITES):
        yield from advise_for_site(message.site, on_host=on_host)
    if on_host and (size := facts.dataset_host_bytes or 0) >= _NOTABLE_BYTES:
        yield (
            f'np.load(path, mmap_mode="r")  # the dataset holds {format_bytes(size)} in host '
            "memory; map it, or read each item in __getitem__"
        )
    if not on_host and (size := facts.dataset_device_bytes or 0) >= _NOTABLE_BYTES:
        yield (
            f"data = data.cpu()  # the dataset holds {format_bytes(size)} on the device; keep it "
            "on the host, and Lightning moves each batch"
        )
    if facts.sample_too_large:
        yield "Shorten or crop the largest samples: one of them does not fit by itself."


def _by_cause(cause: Cause, message: ErrorMessage, facts: RunFacts) -> Iterator[str]:
    sizes, device = message.sizes, message.format.device
    if cause == "absurd_request":
        yield _check_shapes(sizes)
        yield "Look for one huge sample, or for a size that is computed from the data."
        yield from _smaller_step(message, facts)
    elif cause == "too_large":
        yield from _too_large(message, facts)
    elif cause == "fragmentation":
        yield from _defragment(sizes, device, facts)
        if sizes.pooled:
            yield _find_neighbours(sizes, device)
        yield from _smaller_step(message, facts)
    elif cause == "other_process":
        yield _find_neighbours(sizes, device)
        yield "Trainer(devices=[1])  # or whichever GPU is free"
        if message.site != "load":  # That site has the same remedy.
            yield 'torch.load(path, map_location="cpu")  # or all ranks load on the GPU that saved'
        yield from _smaller_step(message, facts)
    elif cause == "other_library":
        yield (
            "export TF_FORCE_GPU_ALLOW_GROWTH=true XLA_PYTHON_CLIENT_PREALLOCATE=false  "
            "# TensorFlow and JAX take most of a GPU as soon as they touch it"
        )
        yield "Look for another allocator in this process: CuPy, FAISS, DALI, ONNX Runtime, NCCL."
        yield from _smaller_step(message, facts)
    elif cause == "process_cap":
        module = "torch.xpu" if device == "xpu" else "torch.cuda"
        yield f"{module}.set_per_process_memory_fraction(1.0)  # or remove the call that set it"
        yield from _smaller_step(message, facts)
    elif cause == "shared_memory":
        yield from _shared_memory(message, facts)
    elif cause == "host_memory" or message.format.on_host:
        yield from _host_memory(message, facts)
    else:
        yield from _unknown(message, facts)


def _check_shapes(sizes: Sizes) -> str:
    makes = f", which makes {sizes.requested // 4:,} float32 values" if sizes.requested else ""
    return (
        f"print(a.shape, b.shape)  # at the failing line{makes}: "
        "(N, 1) with (N,) broadcasts to (N, N), and attention grows with length squared"
    )


def _is_in_step(message: ErrorMessage) -> bool:
    """Whether it may have been a forward or backward pass, which is all that can be retried."""
    return message.site in (None, "loss")


def _smaller_step(message: ErrorMessage, facts: RunFacts) -> Iterator[str]:
    if not facts.guarded and _is_in_step(message):
        if message.format.retry_safe:
            yield (
                "Trainer(callbacks=[MemGuard()])  # retries the step with micro-batches, "
                "activation checkpointing or offloading"
            )
        yield "Trainer(accumulate_grad_batches=2)  # with half the batch_size"


def _too_large(message: ErrorMessage, facts: RunFacts) -> Iterator[str]:
    sizes, device = message.sizes, message.format.device
    yield from _smaller_step(message, facts)
    if sizes.total and (sizes.requested or 0) > sizes.total / 2 and not facts.remedies:
        yield _check_shapes(sizes)
    # These were too small to be the cause, but either alone would have let this request through.
    shares = shares_of(sizes)
    if shares.cache >= max(shares.shortfall, GIB // 2):
        yield next(_defragment(sizes, device, facts))
    if shares.others >= max(shares.shortfall, GIB):
        yield _find_neighbours(sizes, device)
    if facts.remedies:
        return
    if facts.guarded:
        yield "lightning-memguard report DIR  # shows whether memory grew, or jumped in one step"
    elif _is_in_step(message):
        yield 'Trainer(precision="bf16-mixed")  # about half the activations; changes the numbers'
        yield "torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)  # for each block"
    if device == "mps":
        yield "export PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0  # lifts the cap, but can freeze the Mac"
    elif not facts.sharded:
        yield 'Trainer(strategy="fsdp", devices=2)  # if the weights and optimizer fill the GPU'
    if not facts.leak:
        yield "outputs.append(loss.detach())  # if it fails only after many steps, look for a leak"
    yield from _maybe_crop(message, facts)


def _maybe_crop(message: ErrorMessage, facts: RunFacts) -> Iterator[str]:
    if facts.guarded and _is_in_step(message) and not (facts.sample_too_large or facts.remedies):
        yield "If only the longest samples fail, crop them; if every batch does, shrink the model."


def _defragment(sizes: Sizes, device: str, facts: RunFacts) -> Iterator[str]:
    if device == "xpu":
        yield "torch.xpu.empty_cache()  # between phases that use tensors of different sizes"
        return
    export = f"export PYTORCH_{device.upper()}_ALLOC_CONF="
    # Blocks as large as the request must stay whole. Torch accepts no value under 20.
    megabytes = min(max((sizes.requested or 0) // MIB, 32), 512)
    no_split = f"{export}max_split_size_mb:{1 << megabytes.bit_length() - 1}"
    if sizes.pooled:
        yield f"{export}backend:native,expandable_segments:True  # in place of cudaMallocAsync"
    elif sizes.old_layout:
        yield f"{no_split}  # keeps large blocks whole; needs torch 1.10 or later"
    elif not facts.expandable_segments:
        yield f"{export}expandable_segments:True  # lets the cache's pieces join"
        yield f"{no_split}  # where expandable segments are not supported, as on Windows"
    yield "Pad batches to a few fixed lengths, so that cached blocks can be used again."


def _find_neighbours(sizes: Sizes, device: str) -> str:
    own = own_bytes(sizes) if sizes.own is None else None
    others = sorted(((size, pid) for pid, size in sizes.processes if size != own), reverse=True)
    named = ", ".join(f"pid {pid} held {format_bytes(size)}" for size, pid in others[:3])
    command = _LIST_PROCESSES.get(device, "nvidia-smi")
    return f"{command}  # {named or 'see who else is on the GPU'}; end what is yours and left over"


def _fewer_workers(facts: RunFacts, why: str) -> Iterator[str]:
    if facts.num_workers is None:
        yield f"DataLoader(..., num_workers=2)  # lower it, to 0 if need be: {why}"
    elif facts.num_workers > 0:
        fewer = facts.num_workers // 2
        yield f"DataLoader(..., num_workers={fewer})  # down from {facts.num_workers}: {why}"


def _host_memory(message: ErrorMessage, facts: RunFacts) -> Iterator[str]:
    kind = message.format.kind
    workers = list(_fewer_workers(facts, "each worker holds its own batches and copies"))
    unpin = "DataLoader(..., pin_memory=False)  # pinned batches cannot be paged out"
    pinning = [] if facts.pin_memory is False else [unpin]
    if kind == "host" and (message.sizes.requested or 0) >= GIB and not facts.remedies:
        yield from _smaller_step(message, facts)
        yield _check_shapes(message.sizes)
    yield from pinning + workers if kind == "pinned" else workers + pinning
    if kind == "paging_file" or not message.format.on_host:
        yield "On Windows, enlarge the paging file: GPU allocations count against it too."
    if kind == "host":
        yield from _smaller_step(message, facts)
    if kind == "worker_killed":
        yield "paths = np.array(paths)  # in the dataset: workers slowly copy a Python list"
    if message.format.doubt and kind != "host":
        yield "dmesg -T | grep -i oom  # shows whether the kernel did it, and for lack of memory"
        if kind == "worker_killed":
            yield "DataLoader(..., num_workers=0)  # for one run, to see the worker's own error"
    if not facts.guarded and kind in ("worker_killed", "job_killed"):
        yield "Trainer(callbacks=[LeakDetector(), HostGuard()])  # name a leak, act before a kill"
    yield "lightning-memguard doctor  # shows the host's limits, which you may have to raise"
    if kind == "host":
        yield from _maybe_crop(message, facts)


def _shared_memory(message: ErrorMessage, facts: RunFacts) -> Iterator[str]:
    if message.format.kind == "shm_mapping":
        yield "kept.append(batch.clone())  # a tensor kept from a worker keeps its mapping open"
        yield "sysctl -w vm.max_map_count=1048576  # as root: the limit on mappings"
    yield "docker run --shm-size=8g ...  # on Kubernetes, mount a Memory emptyDir on /dev/shm"
    yield from _fewer_workers(facts, "each worker keeps prefetch_factor batches there")
    yield "DataLoader(..., prefetch_factor=1)  # halves the batches in flight"
    yield "df -h /dev/shm  # shows its size, and whether dead runs left files in it"


def _unknown(message: ErrorMessage, facts: RunFacts) -> Iterator[str]:
    known = message.format
    if known.device == "mps":
        yield 'Trainer(accelerator="cpu")  # on a virtual Mac, such as a CI runner'
    else:
        yield _find_neighbours(message.sizes, known.device)
    yield from _smaller_step(message, facts)
    if known.kind == "nccl":
        yield "torch.cuda.empty_cache()  # before the collective: NCCL cannot use torch's cache"
        yield "torch.cuda.set_device(local_rank)  # or every rank puts its buffers on GPU 0"
    if known.doubt and known.device == "cuda":
        yield "export CUDA_LAUNCH_BLOCKING=1  # if one row fails too, this shows the real error"
    yield "lightning-memguard doctor  # shows what is free on each device and on the host"
