"""Puts a leak into words: how fast, since when, how long is left, and who holds it."""

from collections.abc import Sequence

from lightning_memguard.diagnosis.advice import leaks as advice
from lightning_memguard.leaks.holders import Holder
from lightning_memguard.leaks.trend import Leak, Resource
from lightning_memguard.units import format_bytes

_COUNTED = {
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


def describe_leak(leak: Leak, *, training: bool) -> str:
    """The message of a ``leak`` event. Outside training no steps pass, so it counts in batches."""
    resource, growth = leak.resource, leak.growth
    in_steps = training and growth.steps_per_batch > 0
    pace, unit, units = (
        (growth.steps_per_batch, "step", "steps") if in_steps else (1, "batch", "batches")
    )
    since = f"since step {growth.since_step}" if in_steps else f"for {growth.batches:,} batches"
    rate, amount = _size(resource, growth.rate / pace), _size(resource, growth.amount)
    limit = "its limit is not known"
    if leak.headroom is not None:
        left = float(f"{leak.batches_left * pace:.2g}")
        units = unit if round(left) == 1 else units
        limit = f"the limit of {_size(resource, leak.headroom.limit)} is {left:,.0f} {units} away"
    return (
        f"{_SUBJECTS[resource]} has grown by {rate} a {unit} {since}, {amount} in all; {limit}.\n"
        f"  {leak.cause}"
    )


def name_holders(resource: Resource, holders: Sequence[Holder], *, is_cleared: bool) -> str:
    """What the first holders hold, and the cure for the first, which an epoch's end may clear."""
    held = " ".join(f"{each.name} holds {_contents(resource, each)}." for each in holders[:3])
    first = holders[0]
    facts = "metric" if first.in_metric else first.held.kind, first.held.amounts, resource
    if first.held.fill is not None:
        return f"{held} It will not fit when it is full. {advice.bounded_holder_cure(*facts)}"
    if is_cleared:
        return (
            f"{held} It should stop growing when the epoch ends, but will not fit until then. "
            f"{advice.cleared_holder_cure(*facts)}"
        )
    return f"{held} {advice.holder_cure(*facts)}"


def unexplained(lead: str, suspects: Sequence[Holder] = (), *, complete: bool = True) -> str:
    """That no holder was found, and where to look next. ``lead`` is a key of the advice."""
    searched = "" if complete else " (the search did not cover everything)"
    hints = "".join(
        f" {each.name} has gained {each.gain:,.0f} objects of unknown size."
        for each in suspects[:1]
    )
    return f"No Python object explains it{searched}.{hints} {advice.WITHOUT_HOLDER[lead]}"


def collected(resource: Resource, freed: float) -> str:
    return (
        f"One garbage collection freed {_size(resource, freed)}, so unreachable reference cycles "
        f"held it. {advice.WITHOUT_HOLDER['garbage']}"
    )


def recompiled(graphs: int, batches: int) -> str:
    return (
        f"torch.compile has compiled {graphs:,} more graphs in the last {batches:,} batches, and "
        f"each one stays in memory. {advice.WITHOUT_HOLDER['compile']}"
    )


def more_children(count: float) -> str:
    return f"There are {count:,.0f} more child processes. {advice.WITHOUT_HOLDER['children']}"


def worker_files(names: Sequence[str]) -> str:
    cause = (
        f"Fetching a sample adds to {' and '.join(names[:3])}, which may keep files open."
        if names
        else "The dataset, a transform or collate_fn leaves files or sockets open."
    )
    return f"{cause} {advice.IN_WORKERS['files']}"


def worker_caches(names: Sequence[str]) -> str:
    if not names:
        return unexplained("workers")
    return (
        f"Fetching a sample adds to {' and '.join(names[:3])}, and every worker fills a copy of "
        f"its own. {advice.IN_WORKERS['cache']}"
    )


def copied_on_write(collection: tuple[str, int] | None) -> str:
    cause = (
        f"{collection[0]} holds {collection[1]:,} Python objects, and reading them makes every"
        if collection
        else "No Python object of the dataset explains it, but something makes every"
    )
    return (
        f"{cause} forked worker copy its parent's pages (copy-on-write). "
        f"{advice.IN_WORKERS['copy-on-write']}"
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
