"""Records what each operator of a step allocates, and when it is freed again."""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lightning_memguard._compat import tracking
from lightning_memguard._compat.dispatch import tensors_in
from lightning_memguard._compat.eager import forced_eager
from lightning_memguard._compat.tracking import running_node_number
from lightning_memguard.memory.breakdown import Allocation, Kind
from lightning_memguard.memory.owners import Owned
from lightning_memguard.memory.timeline import Lifetime, Site, StepPhase, Timeline
from lightning_memguard.probes.allocator import device_memory


@dataclass
class _Live:
    """A storage that is alive. Until it is settled, its kind is a guess."""

    lifetime: Lifetime
    watch: weakref.ref[torch.UntypedStorage]
    is_settled: bool = False

    def settle(self, **fields: Any) -> None:
        self.lifetime.allocation = replace(self.lifetime.allocation, **fields)
        self.is_settled = True


class MemoryTracker:
    """Follows the storages on one device, and keeps none of them alive. It is slow.

    The caller keeps ``phase`` current. ``workspaces`` adds what kernels take for themselves, and
    resets CUDA's peak.
    """

    def __init__(self, module: nn.Module, device: torch.device, workspaces: bool = False) -> None:
        self.timeline, self.device, self._layers = Timeline(), device, _LayerTracker(module)
        self.phase: StepPhase = "forward"
        self.live_bytes = self._batch = 0
        self._live: dict[int, _Live] = {}
        self._workspaces, self._on_cuda = workspaces, workspaces and has_cuda_statistics(device)
        self._in_backward = self._with_workspaces = False

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Record this block. Compiled code runs eagerly, as its kernels cannot be watched."""
        try:
            with (
                forced_eager(),
                register_module_forward_pre_hook(self._layers.enter),
                register_module_forward_hook(self._layers.leave, always_call=True),
                tracking.real_and_fake_operators(self._run),
            ):
                yield
            if self._on_cuda:  # The allocator also serves libraries, as with cuBLAS's workspaces.
                size = max(0, self._requested()["current"] - self.live_bytes)
                self.add_constant(Allocation(Kind.OTHER, size, source="libraries"))
        finally:
            self._live.clear()

    def begin_batch(self, phase: StepPhase, is_first: bool = False) -> None:
        self._batch += 1
        # In a first batch, cudnn.benchmark takes all that is free, only to time its algorithms.
        is_tuning = is_first and torch.backends.cudnn.benchmark
        self.phase, self._with_workspaces = phase, self._workspaces and not is_tuning

    def claim(self, owned: Iterable[Owned]) -> None:
        """Name storages after their owners, for all their life. The first claim holds."""
        claimed = set()
        for each in owned:
            for storage, allocation in each.allocations(self.device):
                if id(storage) not in claimed:
                    claimed.add(id(storage))
                    self._add(storage, allocation).settle(**vars(allocation))

    def add_site(self, site: Site, temporary_bytes: int, source: str) -> None:
        """Record an operator, or other work, with the memory that it takes only while it runs."""
        index = len(self.timeline.sites)
        self.timeline.sites.append(site)
        if temporary_bytes:
            allocation = Allocation(Kind.OTHER, temporary_bytes, site.layer, source)
            self.timeline.lifetimes.append(Lifetime(allocation, index, index + 1))

    def add_constant(self, allocation: Allocation) -> None:
        """Record memory that is held all the time."""
        self.timeline.lifetimes.append(Lifetime(allocation, 0))

    def _run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        phase = self.phase if running_node_number() is None else "backward"
        site = Site(self._batch, phase, self._layers.current(), tracking.operator_name(operator))
        if phase == "backward" and not self._in_backward:
            self._settle_activations()
        self._in_backward = phase == "backward"
        # An input that is new to the tracker was made elsewhere, as by NumPy.
        self._note((args, kwargs), Kind.OTHER, "", "")
        call = partial(operator, *args, **kwargs)
        result, extra = self._measured(call) if self._with_workspaces else (call(), 0)
        kind = Kind.ACTIVATIONS if torch.is_grad_enabled() else Kind.OTHER
        self._note(result, kind, site.layer, site.operator)
        self.add_site(site, extra, f"workspace of {site.operator}")
        return result

    def _measured(self, call: Callable[[], Any]) -> tuple[Any, int]:
        """An operator's result, and the most that it took beyond that."""
        if self.device.type == "cpu":
            result, changes = tracking.with_host_allocations(call)
            return result, max(accumulate(changes, initial=0)) - sum(changes)
        if not self._on_cuda:
            return call(), 0
        torch.cuda.reset_peak_memory_stats(self.device)
        result, requested = call(), self._requested()
        return result, requested["peak"] - requested["current"]

    def _requested(self) -> dict[str, int]:
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        # cudaMallocAsync counts only what is allocated, which it does not round up.
        name = "requested_bytes" if stats["requested_bytes"]["all"]["peak"] else "allocated_bytes"
        return dict(stats[name]["all"])

    def _note(self, value: Any, kind: Kind, layer: str, source: str) -> None:
        for tensor in tensors_in(value):
            for storage, allocation in Owned(tensor, kind, layer, source).allocations(self.device):
                self._add(storage, allocation)

    def _add(self, storage: torch.UntypedStorage, allocation: Allocation) -> _Live:
        key = id(storage)
        if (live := self._live.get(key)) is not None:
            if live.lifetime.allocation.size_bytes == allocation.size_bytes:
                return live
            self._free(key)  # It was resized.
        lifetime = Lifetime(allocation, len(self.timeline.sites))
        self.timeline.lifetimes.append(lifetime)
        self.live_bytes += allocation.size_bytes
        live = self._live[key] = _Live(lifetime, weakref.ref(storage, lambda _: self._free(key)))
        return live

    def _free(self, key: int) -> None:
        live = self._live.pop(key)
        live.lifetime.end = len(self.timeline.sites)
        self.live_bytes -= live.lifetime.allocation.size_bytes
        if not live.is_settled and running_node_number() is None:
            live.settle(kind=Kind.OTHER)  # No backward pass needed it.

    def _settle_activations(self) -> None:
        """What a forward pass has made and not freed when backward begins was saved for it."""
        for live in list(self._live.values()):
            if not live.is_settled and live.lifetime.allocation.source:
                site = self.timeline.sites[live.lifetime.start]
                if (site.batch, site.phase) == (self._batch, "forward"):
                    live.settle(kind=Kind.ACTIVATIONS)


class _LayerTracker:
    """Tells which layer an operator belongs to, in the forward and in the backward pass.

    It notes the numbers of each layer's autograd nodes. The hooks of ``torch.utils.module_tracker``
    would change the graph that is to be measured.
    """

    def __init__(self, module: nn.Module) -> None:
        self._names = {id(layer): name for name, layer in module.named_modules()}
        self._open: list[str] = []
        # From the node `_first_nodes[i]` on, the layer `_layers[i]` was the innermost.
        self._first_nodes, self._layers = [-1], [""]

    def current(self) -> str:
        """The innermost layer that is running, or whose gradient is being computed."""
        if self._open:
            return self._open[-1]
        node = running_node_number()
        return "" if node is None else self._layers[bisect_right(self._first_nodes, node) - 1]

    def enter(self, layer: nn.Module, *_: object) -> None:
        if id(layer) in self._names:
            self._open.append(self._names[id(layer)])
            self._note()

    def leave(self, layer: nn.Module, *_: object) -> None:
        if self._open and self._open[-1] == self._names.get(id(layer)):
            self._open.pop()
            self._note()

    def _note(self) -> None:
        # A checkpointed block runs again on autograd's thread, which counts nodes by itself.
        if running_node_number() is None:
            self._first_nodes.append(tracking.next_node_number())
            self._layers.append(self._open[-1] if self._open else "")


def has_cuda_statistics(device: torch.device) -> bool:
    """Whether it is a CUDA device without a pluggable allocator such as RMM."""
    return device.type == "cuda" and device_memory(device) is not None
