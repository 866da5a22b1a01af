"""What to do about an object that holds memory, and about growth that no object explains."""

from collections.abc import Mapping

_MALLOC = "start Python with MALLOC_MMAP_THRESHOLD_=65536, or preload jemalloc or tcmalloc"
_CURES = {
    "figures": "Call plt.close(figure) after using each one.",
    "predictions": "Pass return_predictions=False, and save them with a BasePredictionWriter.",
    "cache": "Give the cache a maxsize, or remove it.",
    "metric": "Call the metric's reset() at the end of each epoch, or pass the metric to self.log.",
    "cycle": "itertools.cycle keeps every item that it has yielded. Write a generator with "
    "`while True: yield from loader`, or return both loaders from train_dataloader.",
    "hyperparameters": "save_hyperparameters copies its arguments, and writes them to the logger "
    "and to every checkpoint. Name the data in save_hyperparameters(ignore=[...]).",
    "profiler": "The Trainer's profiler keeps its records until the run ends. Remove `profiler=`, "
    "or profile a short run with max_steps.",
}
_CLOSING = {
    "children": "Make each pool or DataLoader once and use it again, or close it after use.",
    "descriptors": "Close each one after use.",
    "shared": "Close each one after use.",
}
WITHOUT_HOLDER = {
    "host": "Suspect native code, such as a decoder or a kernel cache; Memray can trace it.",
    "free_heap": f"The memory is freed, but too fragmented for malloc to reuse: {_MALLOC}.",
    "device": "torch.profiler.profile(profile_memory=True) shows what allocates it.",
    "shared": "Another process may be filling it: look in /dev/shm.",
    "descriptors": "Look for files or sockets that are never closed; lsof -p lists them.",
    "children": "Look for a pool, a subprocess or a DataLoader that is made again and never "
    "closed; ps --ppid lists them.",
    "workers": "Look for what the dataset, its transforms or collate_fn keep between samples.",
    "garbage": "Break the cycle, or call gc.collect() every few hundred steps.",
    "compile": "TORCH_LOGS=recompiles says why. Call torch.compile once, outside the step, and pad "
    "to a few shapes or pass dynamic=True.",
    "profiler": _CURES["profiler"],
}
IN_WORKERS = {
    "cache": "Bound the cache, or keep it on disk or in shared memory.",
    "files": "Open each in a `with` block, or bound the number of handles that are kept.",
    "copy-on-write": "Store the data in a NumPy array without objects, a tensor or an Arrow table.",
}


def holder_cure(kind: str, amounts: Mapping[str, float], resource: str = "host") -> str:
    """How to free what an object holds. ``kind`` and ``amounts`` are those of its ``Held``."""
    release = _CURES.get(kind)
    # Tensors from workers hold descriptors too, and cannot be closed.
    if resource == "children" or not amounts.get("tensors"):
        release = release or _CLOSING.get(resource)
    if cures := [cure for cure in (release, _store_less(kind, amounts, resource)) if cure]:
        return cures[0] if kind == "cycle" else " ".join(cures)
    if kind == "dict":
        return "Remove the entries that are no longer needed, or bound its size."
    return "Clear it at the end of each epoch, or keep only a running result."


def bounded_holder_cure(kind: str, amounts: Mapping[str, float], resource: str) -> str:
    """For a ``deque`` or ``lru_cache`` whose bound is too high."""
    bound = "maxsize" if kind == "cache" else "maxlen"
    return _store_less(kind, amounts, resource) or f"Lower its {bound}."


def cleared_holder_cure(kind: str, amounts: Mapping[str, float], resource: str) -> str:
    """For an object that is cleared each epoch, and grows too large before that."""
    return (
        _store_less(kind, amounts, resource)
        or "Keep a running result in place of every output, or write them to disk."
    )


def _store_less(kind: str, amounts: Mapping[str, float], resource: str) -> str | None:
    """The cure for tensors that keep more alive than their values."""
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
            f"Store tensor.item(), or {_MALLOC}."
        )
    return None
