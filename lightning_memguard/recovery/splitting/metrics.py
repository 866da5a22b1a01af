"""Holds back micro-batches' calls of torchmetrics, to make each once on the whole batch's values.

So no metric needs to add up over rows. Even ``Accuracy`` does not: it takes its input for
probabilities if all of one call's values lie between 0 and 1.
"""

from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_memguard._compat.dispatch import tensors_in
from lightning_memguard._compat.tensors import version_of
from lightning_memguard.containers import map_leaves
from lightning_memguard.recovery.splitting.forward_trace import ForwardTrace
from lightning_memguard.snapshot.values import ABSENT, bind


class MetricCall(NamedTuple):
    """A call of ``update`` or ``forward``, how many values were logged before, and its autocast."""

    metric: nn.Module
    method: str
    logs_before: int
    autocast: torch.dtype | None


class MetricResult:
    """Stands for what a held call returns, or for one entry of a collection's result."""

    def __init__(self, call: int, key: str | None) -> None:
        self._call, self._key = call, key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MetricResult) and vars(self) == vars(other)

    def among(self, results: Sequence[Any]) -> Any:
        """The value, once the calls have been made."""
        return results[self._call] if self._key is None else results[self._call][self._key]


class HeldMetrics:
    """The calls of one pass.

    Attributes:
        arguments: The positional and the named arguments of each.
    """

    def __init__(
        self, metrics: Sequence[nn.Module], trace: ForwardTrace, logs: Sized, device: torch.device
    ) -> None:
        self._metrics, self._trace, self._logs, self._device = metrics, trace, logs, device.type
        self.calls: list[MetricCall] = []
        self.arguments: list[dict[str, Any]] = []
        self._reads_state = False
        self._modes: list[tuple[nn.Module, bool]] = []
        self._versions: list[tuple[torch.Tensor, int | None]] = []

    @property
    def is_needed_now(self) -> bool:
        """Whether the step computes with a metric's result or state, or edits its input or mode."""
        values = [getattr(call.metric, "metric_state", None) for call in self.calls]
        states = set(map(id, tensors_in(values)))
        is_edited = any(version_of(tensor) != version for tensor, version in self._versions)
        is_edited |= any(metric.training != mode for metric, mode in self._modes)
        is_read = self._reads_state or bool(states & self._trace.read)
        return is_read or is_edited or self._trace.misuses_stand_in

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Around the pass."""
        methods = ("update", "forward", "compute", "reset", "to")
        slots = [(metric, name) for metric in self._metrics for name in methods]
        originals = [vars(metric).get(name, ABSENT) for metric, name in slots]
        try:
            for metric, name in slots:
                vars(metric)[name] = partial(self._hold, metric, name)
            yield
        finally:
            for (metric, name), original in zip(slots, originals, strict=True):
                bind(vars(metric), name, original)

    def _hold(self, metric: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if method == "to":  # `self.log` moves it to where it is, which rebinds its states.
            return metric
        self._reads_state |= method in ("compute", "reset")
        has_autocast = torch.is_autocast_enabled(self._device)
        autocast = torch.get_autocast_dtype(self._device) if has_autocast else None
        self.calls.append(MetricCall(metric, method, len(self._logs), autocast))
        self._versions += [(each, version_of(each)) for each in tensors_in((args, kwargs))]
        self.arguments.append(map_leaves(lambda leaf: leaf, {"args": args, "kwargs": kwargs}))
        self._modes.append((metric, metric.training))
        if method in ("update", "reset"):
            return None
        if isinstance(metric, nn.ModuleDict):
            return {key: self._stand_in(key) for key in metric.keys()}  # noqa: SIM118 (with prefix)
        return self._stand_in(None)

    def _stand_in(self, key: str | None) -> torch.Tensor:
        tensor = torch.zeros(())
        self._trace.stand_ins[id(tensor)] = tensor, MetricResult(len(self.calls) - 1, key)
        return tensor
