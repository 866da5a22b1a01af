"""Puts a leak into words: how fast, since when, how long is left, and who holds it."""

import math
from collections.abc import Sequence

from lightning_memguard.diagnosis.advice import leaks as advice
from lightning_memguard.leaks.holders import Holder, path_name
from lightning_memguard.leaks.trend import Leak, Resource
from lightning_memguard.units import format_bytes

_COUNTED = {"descriptors": "descriptors", "worker_files": "descriptors", "children": "processes"}
_SUBJECTS: dict[Resource, str] = {
    "host": "host memory",
    "free_heap": "host memory",
    "device": "device memory",
    "shared": "shared memory",
    "descriptors": "the number of open descriptors",
    "children": "the number of child processes",
    "workers": "the DataLoader workers' memory",
    "worker_files": "the number of open descriptors in each DataLoader worker",
}


def describe_leak(leak: Leak, *, training: bool) -> str:
    """The message of a ``leak`` event. Outside training no steps pass, so it counts in batches."""
    resource, growth = leak.resource, leak.growth
    pace, unit, units, since = 1.0, "batch", "batches", f"for {growth.batches:,} batches"
    if training and growth.steps_per_batch > 0:
        pace, unit, units = growth.steps_per_batch, "step", "steps"
        since = f"since step {growth.since_step}"
    rate, amount = size(resource, growth.rate / pace), size(resource, growth.amount)
    limit = "its limit is not known"
    if leak.limit < math.inf:
        left = float(f"{leak.batches_left * pace:.2g}")
        units = unit if round(left) == 1 else units
        limit = f"the limit of {size(resource, leak.limit)} is {left:,.0f} {units} away"
    text = f"{_SUBJECTS[resource]} has grown by {rate} a {unit} {since}, {amount} in all"
    return f"{text}; {limit}.\n  {leak.cause}"


def name_holders(resource: Resource, holders: Sequence[Holder], *, is_cleared: bool) -> str:
    """What the first holders hold, and the cure for the first, which an epoch's end may clear."""
    text = " ".join(f"{path_name(e.path)} holds {_contents(resource, e)}." for e in holders[:3])
    facts = holders[0].held.kind, holders[0].held.amounts, resource
    if holders[0].held.fill is not None:
        return f"{text} It will not fit when it is full. {advice.bounded_holder_cure(*facts)}"
    if is_cleared:
        text += " It is cleared each epoch, but a whole epoch's will not fit."
        return f"{text} {advice.cleared_holder_cure(*facts)}"
    return f"{text} {advice.holder_cure(*facts)}"


def unexplained(lead: str, suspects: Sequence[Holder] = (), *, complete: bool = True) -> str:
    """That no holder was found, and where to look next. ``lead`` is a key of the advice."""
    text = f"No Python object explains it{'' if complete else ' (the search was not complete)'}."
    for each in suspects[:1]:
        text += f" {path_name(each.path)} has gained {each.gain:,.0f} objects of unknown size."
    return f"{text} {advice.WITHOUT_HOLDER[lead]}"


def size(resource: Resource, amount: float) -> str:
    if resource not in _COUNTED:
        return format_bytes(amount)
    return f"{amount:,.0f}" if amount >= 10 else f"{amount:.2g}"


def _contents(resource: Resource, holder: Holder) -> str:
    amounts = holder.held.amounts
    if holder.held.kind == "figures":
        return f"{amounts['figures']:,.0f} open figures"
    counts = [(round(amounts.get(key, 0)), key) for key in ("tensors", "arrays")]
    parts = [f"{count:,} {key if count > 1 else key[:-1]}" for count, key in counts if count]
    total = size(resource, amounts.get("host" if resource == "free_heap" else resource, 0))
    parts.append(f"{total} {_COUNTED[resource]}" if resource in _COUNTED else total)
    if amounts.get("nodes"):
        parts.append(f"still attached to a graph of {amounts['nodes']:,.0f} nodes")
    return ", ".join(parts)
