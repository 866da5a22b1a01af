"""Lists the modules whose state a step may change."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from lightning_memguard._compat.modules import BUILT_IN_ATTRIBUTES, is_metric, keeps_statistics

Role = Literal["attribute", "buffer", "metric", "mean"]


@dataclass(eq=False, slots=True)
class TrackedModule:
    """A module whose state is recorded.

    Attributes:
        name: Its path from the LightningModule, ending in a dot.
        module: The module.
        role: ``buffer`` for torch's own layers, whose other attributes are their own business.
            ``metric`` for torchmetrics, which add up over micro-batches by themselves, and
            ``mean`` for its ``MeanMetric``, which would count the loss once for each of them.
        attributes: The module's ``__dict__``.
        size: How many attributes it had when it was last recorded.
        own: The attributes that are the user's. Each maps to its type if that type holds no state,
            so that it is not examined again.
    """

    name: str
    module: nn.Module
    role: Role
    attributes: dict[str, Any]
    size: int = 0
    own: dict[str, type | None] = field(default_factory=dict)

    @property
    def always_changes(self) -> bool:
        """Whether to record it at every step, even if it was not seen to change."""
        return not self.name or self.role in ("metric", "mean") or keeps_statistics(self.module)


def tracked_modules(root: nn.Module) -> list[TrackedModule]:
    """Every module under ``root``, and the metrics that ``root`` keeps in plain containers."""
    named = dict.fromkeys([*root.named_modules(), *_loose_metrics(root)])
    unique = {id(module): (name, module) for name, module in reversed(named)}
    return [
        TrackedModule(f"{name}." if name else "", module, _role(module), vars(module))
        for name, module in reversed(unique.values())
    ]


def _loose_metrics(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, value in vars(root).items():
        if name not in BUILT_IN_ATTRIBUTES and isinstance(value, dict | list) and len(value) <= 256:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(item, nn.Module) and is_metric(item):
                    yield from item.named_modules(prefix=f"{name}.{key}")


def _role(module: nn.Module) -> Role:
    if is_metric(module):
        return "mean" if type(module).__name__ == "MeanMetric" else "metric"
    return "buffer" if type(module).__module__.startswith("torch.") else "attribute"
