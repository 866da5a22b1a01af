"""Puts a leak into words: how fast, since when, how long is left, who holds it, and the fix."""

from dataclasses import dataclass
from typing import Literal

from lightning_memguard.leaks.holders import Holder
from lightning_memguard.leaks.trend import Growth
from lightning_memguard.units import format_bytes

Resource = Literal[
    "host",
    "free_heap",
    "device",
    "shared",
    "descriptors",
    "children",
    "workers",
    "worker_descriptors",
]

_COUNTED: dict[Resource, str] = {
    "descriptors": "descriptors",
    "worker_descriptors": "descriptors",
    "children": "processes",
}

_SUBJECTS: dict[Resource, str] = {
    "host": "host memory",
    "free_heap": "host memory",
    "device": "device memory",
    "shared": "shared memory",
    "descriptors": "the number of open descriptors",
    "children": "the number of child processes",
    "workers": "the DataLoader workers' memory",
    "worker_descriptors": "the number of open descriptors in each DataLoader worker",
}
_MALLOC_FIX = "start Python with MALLOC_MMAP_THRESHOLD_=65536, or preload jemalloc or tcmalloc"
_UNEXPLAINED: dict[Resource, str] = {
    "host": "Suspect native code, such as a decoder or a kernel cache; Memray can trace it.",
    "free_heap": f"The memory is freed, but too fragmented for malloc to reuse: {_MALLOC_FIX}.",
    "device": "Record torch.cuda.memory._record_memory_history() to see what allocates it.",
    "shared": "Another process may be filling it: look in /dev/shm.",
    "descriptors": "Look for files or sockets that are never closed; lsof -p lists them.",
    "children": (
        "Look for a pool, a subprocess or a DataLoader that is made again and never closed; "
        "ps --ppid lists them."
    ),
    "workers": "Look for what the dataset, its transforms or collate_fn keep between samples.",
}


@dataclass(frozen=True)
class Headroom:
    """A limit, and how much is still free under it."""

    limit: float
    free: float

    def batches_left(self, growth: Growth) -> float:
        """How long the growth can go on."""
        return max(0.0, self.free) / growth.rate


def describe_growth(
    resource: Resource, growth: Growth, headroom: Headroom | None, *, training: bool
) -> str:
    """The first line. Outside training no steps pass, so it counts in batches."""
    in_steps = training and growth.steps_per_batch > 0
    pace, unit, units = (
        (growth.steps_per_batch, "step", "steps") if in_steps else (1, "batch", "batches")
    )
    since = f"since step {growth.since_step}" if in_steps else f"for {growth.batches:,} batches"
    rate, amount = _size(resource, growth.rate / pace), _size(resource, growth.amount)
    text = f"{_SUBJECTS[resource]} has grown by {rate} a {unit} {since}, {amount} in all"
    if headroom is None:
        return f"{text}; its limit is not known."
    left = float(f"{headroom.batches_left(growth) * pace:.2g}")
    return f"{text}; the limit of {_size(resource, headroom.limit)} is {left:,.0f} {units} away."


def name_holders(resource: Resource, holders: list[Holder], *, too_late: bool = False) -> str:
    """Say what the largest holders hold, and what to do about the first.

    Args:
        resource: What is growing.
        holders: The largest gain first.
        too_late: The first one would be emptied or stop growing, but only beyond the limit.
    """
    first = holders[0]
    held = " ".join(f"{holder.name} holds {_contents(resource, holder)}." for holder in holders[:3])
    lighter = _store_less(resource, first)
    if not too_late:
        fixes = [fix for fix in (_release(resource, first), lighter) if fix]
        return f"{held} {' '.join(fixes) or _clear(first)}"
    if first.held.fill is not None:
        bound = "maxsize" if first.held.kind == "cache" else "maxlen"
        return f"{held} It will not fit when it is full. {lighter or f'Lower its {bound}.'}"
    fix = lighter or "Keep a running result in place of every output, or write them to disk."
    return f"{held} It should stop growing when the epoch ends, but will not fit until then. {fix}"


def unexplained(resource: Resource, suspect: Holder | None = None, *, complete: bool = True) -> str:
    """Say that no holder was found, and where to look next."""
    searched = "" if complete else " (the search did not cover everything)"
    hint = (
        f" {suspect.name} has gained {suspect.gain:,.0f} objects of unknown size."
        if suspect
        else ""
    )
    return f"No Python object explains it{searched}.{hint} {_UNEXPLAINED[resource]}"


def collected(resource: Resource, freed: float) -> str:
    """Say that the memory was garbage."""
    return (
        f"One garbage collection freed {_size(resource, freed)}, so unreachable reference cycles "
        "held it. Break the cycle, or call gc.collect() every few hundred steps."
    )


def recompiled(graphs: int, batches: int) -> str:
    """Blame the code, guards and constants that each compilation leaves behind."""
    return (
        f"torch.compile has compiled {graphs:,} more graphs in the last {batches:,} batches, and "
        "each one stays in memory. TORCH_LOGS=recompiles says why. Call torch.compile once, "
        "outside the step, and pad to a few shapes or pass dynamic=True."
    )


def worker_files(names: list[str]) -> str:
    """Name where a dataset may keep its open files."""
    cause = (
        f"Fetching a sample adds to {' and '.join(names[:3])}, which may keep files open."
        if names
        else "The dataset, a transform or collate_fn leaves files or sockets open."
    )
    return f"{cause} Open each in a `with` block, or bound the number of handles that are kept."


def worker_caches(names: list[str]) -> str:
    """Name the caches in a dataset."""
    if not names:
        return unexplained("workers")
    return (
        f"Fetching a sample adds to {' and '.join(names[:3])}, and every worker fills a copy of "
        "its own. Bound the cache, or keep it on disk or in shared memory."
    )


def copied_on_write(collection: tuple[str, int] | None) -> str:
    """Name the collection that the workers are copying."""
    cause = (
        f"{collection[0]} holds {collection[1]:,} Python objects, and reading them makes every"
        if collection
        else "No Python object of the dataset explains it, but something makes every"
    )
    return (
        f"{cause} forked worker copy its parent's pages (copy-on-write). "
        "Store the data in a NumPy array without objects, a tensor or an Arrow table."
    )


def _size(resource: Resource, amount: float) -> str:
    if resource not in _COUNTED:
        return format_bytes(amount)
    return f"{amount:,.0f}" if amount >= 10 else f"{amount:.2g}"


def _contents(resource: Resource, holder: Holder) -> str:
    amounts = holder.held.amounts
    if holder.held.kind == "figures":
        return f"{amounts['figures']:,.0f} open figures"
    counts = [(round(amounts.get(key, 0)), key) for key in ("tensors", "arrays")]
    parts = [f"{count:,} {key if count > 1 else key[:-1]}" for count, key in counts if count]
    size = _size(resource, amounts.get("host" if resource == "free_heap" else resource, 0))
    parts.append(f"{size} {_COUNTED[resource]}" if resource in _COUNTED else size)
    if amounts.get("nodes"):
        parts.append(f"still attached to a graph of {amounts['nodes']:,.0f} nodes")
    return ", ".join(parts)


def _store_less(resource: Resource, holder: Holder) -> str | None:
    """The fix for tensors that keep more alive than their values, however soon they are cleared."""
    kind, amounts = holder.held.kind, holder.held.amounts
    if amounts.get("nodes") and kind == "tensor":
        return "Add loss.detach() or loss.item() to it, not a tensor that carries its graph."
    if amounts.get("nodes"):
        return "Store tensor.detach() or tensor.item(), not a tensor that carries its graph."
    if resource in ("shared", "descriptors") and amounts.get("tensors"):
        return (
            "Each tensor from a DataLoader worker keeps its shared memory and a descriptor open. "
            "Store tensor.clone(), or do not keep the batches."
        )
    if amounts.get("unviewed", 0) > (amounts.get("host", 0) + amounts.get("device", 0)) / 2:
        return "They are slices, and each keeps its whole tensor alive. Store tensor.clone()."
    if resource == "free_heap" and kind != "figures":
        return (
            "They are small, but keep malloc from reusing the freed memory around them. "
            f"Store tensor.item(), or {_MALLOC_FIX}."
        )
    return None


def _release(resource: Resource, holder: Holder) -> str | None:
    """The fix for a holder that is never emptied, if its kind has one of its own."""
    kind = holder.held.kind
    if kind == "figures":
        return "Call plt.close(figure) after using each one."
    if kind == "predictions":
        return "Pass return_predictions=False, and save them with a BasePredictionWriter."
    if kind == "cache":
        return "Give the cache a maxsize, or remove it."
    if holder.metric:
        return (
            f"The metric is never reset: call {holder.metric}.reset() at the end of each epoch, "
            "or pass the metric itself to self.log."
        )
    if resource == "children":
        return "Make each pool or DataLoader once and use it again, or close it after use."
    if resource in ("shared", "descriptors") and not holder.held.amounts.get("tensors"):
        return "Close each one after use."
    return None


def _clear(holder: Holder) -> str:
    if holder.held.kind == "dict":
        return "Remove the entries that are no longer needed, or bound its size."
    return "Clear it at the end of each epoch, or keep only a running result."
