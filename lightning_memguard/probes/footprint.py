"""Measures what each stage of the first training step adds."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memguard._compat.tracking import dense_parts
from lightning_memguard.containers import leaves
from lightning_memguard.probes.allocator import device_memory
from lightning_memguard.probes.process import rss_bytes
from lightning_memguard.units import MIB

# A GradScaler skips its first updates while it lowers the scale. From 2**16 this is plenty.
_MOST_SKIPPED_STEPS = 32


class Footprint:
    """The footprint columns of one run. It is ``complete`` once nothing is left to measure."""

    def __init__(self, device: torch.device, *, complete: bool = False) -> None:
        self.complete = complete
        self._device = device
        self._steps = 0
        self._values: dict[str, float] = {}
        self._taken: dict[str, float] = {}

    def before_setup(self) -> None:
        """The model is not on its device yet."""
        self._mark("before_setup")

    def model_on_device(self, model: nn.Module) -> None:
        """The strategy has moved, wrapped or sharded the model."""
        self._mark("model_on_device")
        self._measure_parameters(model)

    def after_forward(self) -> None:
        """A forward pass has ended. Only the first one counts."""
        if "footprint_after_forward_mib" not in self._values:
            self._mark("after_forward")

    def after_backward(self, model: nn.Module) -> None:
        """A backward pass has ended. A step may have several, each for other parameters."""
        if "footprint_after_backward_mib" not in self._values:
            self._mark("after_backward")
        gradients = held_bytes(parameter.grad for parameter in model.parameters()) / MIB
        self._values["gradients_mib"] = max(gradients, self._values.get("gradients_mib", 0.0))

    def after_step(
        self, model: nn.Module, optimizers: Iterable[Optimizer], *, may_skip: bool
    ) -> None:
        """An optimizer step has ended. With ``may_skip``, a GradScaler may have skipped it."""
        self._mark("after_optimizer_step")
        # ZeroRedundancyOptimizer keeps this rank's state in the optimizer that it wraps.
        state = held_bytes(getattr(optimizer, "optim", optimizer).state for optimizer in optimizers)
        self._values["optimizer_state_mib"] = state / MIB
        self._measure_parameters(model)
        self._steps += 1
        updated = state > 0 or ("gradients_mib" in self._values and not may_skip)
        self.complete = updated or self._steps >= _MOST_SKIPPED_STEPS

    def after_evaluation_batch(self, model: nn.Module) -> None:
        """The first batch has ended, in a run that does not train."""
        self.after_forward()
        self._measure_parameters(model)
        self.complete = True

    def take(self) -> dict[str, float]:
        """The values that are new since the last call."""
        if self._values == self._taken:
            return {}
        new = dict(item for item in self._values.items() if item not in self._taken.items())
        self._taken.update(new)
        return new

    def _measure_parameters(self, model: nn.Module) -> None:
        """Again after the first step, since lazy modules have their size only then."""
        self._values["parameters_mib"] = held_bytes(model.parameters()) / MIB

    def _mark(self, stage: str) -> None:
        if self._device.type in ("cuda", "mps", "xpu"):
            memory = device_memory(self._device)
            used_bytes = memory.allocated_bytes if memory else 0
        else:
            used_bytes = rss_bytes()
        self._values[f"footprint_{stage}_mib"] = used_bytes / MIB


def held_bytes(values: Iterable[Any]) -> int:
    """The memory under the tensors among these values and their containers, each byte once."""
    sizes = {}
    for _, value in leaves(list(values)):
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and not value.is_meta:
            for part in dense_parts(value):
                storage = part.untyped_storage()
                sizes[part.device, storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values())
