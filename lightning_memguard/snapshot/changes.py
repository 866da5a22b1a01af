"""A difference from a snapshot: its name for the user, its owner, and how to find it again."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import nn

from lightning_memguard._compat.graphs import MODULE_TABLES
from lightning_memguard._compat.modules import is_metric
from lightning_memguard.snapshot.values import CONTAINERS, VARS, Location

Owner = Literal["metric", "statistics", "module", "other"]
Undo = Callable[[], None]


class Reference(NamedTuple):
    """An object, and how the walk has reached it."""

    value: Any
    parent: Any = None
    key: Any = None
    is_attribute: bool = True


@dataclass(frozen=True)
class Change:
    """One difference from a snapshot.

    Attributes:
        name: Such as ``self.bank.queue``. It leaves out the keys of dicts, which are data.
        is_rebinding: Whether an attribute is bound to another object. Otherwise ``old`` is the
            container, tensor, array or generator that was edited.
        owner: ``statistics`` is a norm layer's, and ``module`` anything else that modules hold
            directly or in containers.
        undo: ``None`` if the old contents were not kept.
        is_append: Whether a list has only grown.
        is_swap: Whether a tensor has had other ``data``, if only for a moment.
    """

    name: str
    location: Location
    is_rebinding: bool
    old: Any
    owner: Owner
    undo: Undo | None
    is_append: bool = False
    is_on_submodule: bool = False
    is_swap: bool = False

    @property
    def key(self) -> object:
        """The same for the same change in another run."""
        return self.location.identity, self.is_rebinding


def chain_to(reference: Reference) -> list[Reference]:
    """The objects through which the walk has come, the root first."""
    chain = deque([reference])
    while chain[0].parent is not None:
        chain.appendleft(chain[0].parent)
    return list(chain)


def change_at(
    reference: Reference, undo: Undo | None, *, is_rebinding: bool = False, is_append: bool = False
) -> Change:
    """Names the object, and finds its owner."""
    chain = chain_to(reference)
    holders = [each.value for each in chain[:-1]]
    modules = [index for index, value in enumerate(holders) if isinstance(value, nn.Module)]
    # The last module's own table, or else the root.
    start = modules[-1] + (chain[modules[-1] + 1].key is VARS) if modules else 0
    start += start + 2 < len(chain) and chain[start + 1].key in MODULE_TABLES
    location = Location(chain[start].value, tuple(each.key for each in chain[start + 1 :]))
    owner: Owner = "other"
    if any(is_metric(holders[index]) for index in modules):
        owner = "metric"
    elif modules and "running_mean" in _as_table(location.anchor):
        owner = "statistics"
    elif modules and all(isinstance(v, (nn.Module, *CONTAINERS, tuple)) for v in holders):
        owner = "module"
    names = [str(each.key) for each in chain if each.is_attribute and each.key != "cell_contents"]
    name = ".".join(filter(None, names))
    return Change(
        name, location, is_rebinding, reference.value, owner, undo, is_append, len(modules) > 1
    )


def _as_table(anchor: Any) -> Mapping[Any, Any]:
    return anchor if isinstance(anchor, dict) else {}
