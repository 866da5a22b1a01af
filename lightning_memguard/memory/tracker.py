"""Records what each operator of a step allocates, and when it is freed again."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from lightning_memguard._compat.dispatch import tensors_in
from lightning_memguard._compat.eager import forced_eager
from lightning_memguard._compat.tracking import (
    EagerMode,
    operator_name,
    results_by_shape,
    running_node_number,
)
from lightning_memguard.memory.breakdown import Allocation, Kind
from lightning_memguard.memory.layers import LayerTracker
from lightning_memguard.memory.owners import Owned, dtype_name
from lightning_memguard.memory.timeline import Lifetime, Moment, Site, StepPhase, Timeline

if TYPE_CHECKING:  # It loads a profiler, which only `preflight` needs.
    from lightning_memguard.memory.workspace import WorkspaceMeter

_FAILURE = "_memguard_failure"


@dataclass(frozen=True)
class FailedOperator:
    """An operator that raised under the tracker.

    Attributes:
        moment: Its index in the timeline.
        wanted: Its largest result, without a shape if that depends on values.
    """

    moment: int
    wanted: Allocation


def failure_of(error: BaseException | None) -> FailedOperator | None:
    """The tracked operator that raised an error, or the error in whose place it was raised."""
    while error is not None and _FAILURE not in vars(error):
        error = error.__cause__ or error.__context__
    return None if error is None else cast(FailedOperator, vars(error)[_FAILURE])


@dataclass
class _Live:
    """A storage that is alive. Until an owner claims it, its kind is a guess."""

    lifetime: Lifetime
    watch: weakref.ref[torch.UntypedStorage]
    is_settled: bool = False

    def call(self, kind: Kind) -> None:
        self.lifetime.allocation = replace(self.lifetime.allocation, kind=kind)

    def learn_shape(self, view: Allocation) -> None:
        """Plain bytes get their shape from a later view, as an offloaded activation's do."""
        known = self.lifetime.allocation
        if known.dtype == "uint8" != view.dtype and known.source.startswith("empty"):
            known = replace(known, shape=view.shape, dtype=view.dtype, source="")
            self.lifetime.allocation = known
            if running_node_number() is not None:
                self.call(Kind.ACTIVATIONS)
                self.is_settled = True


class MemoryTracker:
    """Follows the storages on one device, and keeps none of them alive.

    It slows every operator down, so it is for ``preflight`` and for a step that has failed.

    Args:
        module: The model, for the names of its layers.
        device: The device whose memory counts.
        meter: Measures what kernels allocate for themselves. Without it, only tensors count.

    Attributes:
        timeline: What has been recorded.
        phase: What operators outside a backward pass are part of. The caller keeps it current.
    """

    def __init__(
        self, module: nn.Module, device: torch.device, meter: "WorkspaceMeter | None" = None
    ) -> None:
        self.timeline = Timeline()
        self.phase: StepPhase = "forward"
        self._device, self._meter = device, meter
        self._layers = LayerTracker(module)
        self._live: dict[int, _Live] = {}
        self._live_bytes = self._batch = 0
        self._in_backward = False

    @property
    def live_bytes(self) -> int:
        """The size of the storages that are alive now."""
        return self._live_bytes

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Record this block. Compiled code runs eagerly, as its kernels cannot be watched."""
        try:
            with (
                forced_eager(),
                self._layers.following(),
                EagerMode(self._run),
            ):
                yield
        finally:
            self._live.clear()

    def begin_batch(self, phase: StepPhase) -> None:
        """Start the record of another batch."""
        self._batch += 1
        self.phase = phase

    def claim(self, owned: Iterable[Owned]) -> None:
        """Name storages after their owners, for all their life. The first claim holds."""
        claimed = set()
        for each in owned:
            for storage, allocation in each.allocations(self._device):
                if id(storage) not in claimed:
                    claimed.add(id(storage))
                    live = self._add(storage, allocation)
                    live.lifetime.allocation, live.is_settled = allocation, True

    def _site(self, operator: Any) -> Site:
        """Where an operator that is called now belongs."""
        phase = self.phase if running_node_number() is None else "backward"
        return Site(self._batch, phase, self._layers.current(), operator_name(operator))

    def _run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        site = self._site(operator)
        if site.phase == "backward" and not self._in_backward:
            self._settle_activations()
        self._in_backward = site.phase == "backward"
        # An input that is new to the tracker was made elsewhere, as by NumPy.
        self._note((args, kwargs), Kind.OTHER, "", "")
        call = partial(operator, *args, **kwargs)
        try:
            result = self._meter.run(call) if self._meter else call()
        except Exception as error:
            # On the error, since another operator may fail and be retried before it is caught.
            vars(error)[_FAILURE] = FailedOperator(
                len(self.timeline.moments), self._wanted(site, call)
            )
            self.timeline.moments.append(Moment(site, self._live_bytes))
            raise
        kind = Kind.ACTIVATIONS if torch.is_grad_enabled() else Kind.OTHER
        self._note(result, kind, site.layer, site.operator)
        workspace_bytes = self._meter.bytes_beyond(self._live_bytes) if self._meter else 0
        self.timeline.moments.append(Moment(site, self._live_bytes, workspace_bytes))
        return result

    def _wanted(self, site: Site, call: partial[Any]) -> Allocation:
        results = results_by_shape(call.func, call.args, call.keywords)
        if (largest := max(results, key=lambda result: result.nbytes, default=None)) is None:
            return Allocation(Kind.OTHER, 0, site.layer, site.operator)
        shape, dtype = self._layers.unflattened(tuple(largest.shape)), dtype_name(largest)
        return Allocation(Kind.OTHER, largest.nbytes, site.layer, site.operator, shape, dtype)

    def _note(self, value: Any, kind: Kind, layer: str, source: str) -> None:
        for tensor in tensors_in(value):
            for storage, allocation in Owned(tensor, kind, layer, source).allocations(self._device):
                self._add(storage, allocation)

    def _add(self, storage: torch.UntypedStorage, allocation: Allocation) -> _Live:
        key = id(storage)
        if (live := self._live.get(key)) is not None:
            if live.lifetime.allocation.size_bytes == allocation.size_bytes:
                live.learn_shape(allocation)
                return live
            self._free(key)  # It was resized.
        lifetime = Lifetime(allocation, len(self.timeline.moments))
        self.timeline.lifetimes.append(lifetime)
        self._live_bytes += allocation.size_bytes
        live = self._live[key] = _Live(lifetime, weakref.ref(storage, lambda _: self._free(key)))
        return live

    def _free(self, key: int) -> None:
        live = self._live.pop(key)
        live.lifetime.end = len(self.timeline.moments)
        self._live_bytes -= live.lifetime.allocation.size_bytes
        if not live.is_settled and running_node_number() is None:
            live.call(Kind.OTHER)  # No backward pass needed it.

    def _settle_activations(self) -> None:
        """What a forward pass has made and not freed when backward begins was saved for it."""
        moments = self.timeline.moments
        for live in list(self._live.values()):
            lifetime = live.lifetime
            if not live.is_settled and lifetime.allocation.source:
                site = moments[lifetime.start].site
                if (site.batch, site.phase) == (self._batch, "forward"):
                    live.call(Kind.ACTIVATIONS)
                    live.is_settled = True
