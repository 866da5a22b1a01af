"""Keeps a rank that recovers in agreement with the others, without telling them anything.

A healthy rank does, in this order: the rebuilding of buckets, the broadcast of buffers, the
collectives of ``self.log``, and one all-reduce a bucket. A rank that recovers does each of these
once, in the same order, and nothing else. The others wait for it in their next collective.
"""

from collections.abc import Iterator, Sequence
from collections.abc import Set as AbstractSet
from contextlib import contextmanager

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_memguard._compat import ddp
from lightning_memguard._compat.modules import parameters_of
from lightning_memguard._compat.tensors import alias_of
from lightning_memguard.recovery.batches.tree import leaves
from lightning_memguard.recovery.errors import UnrecoverableError
from lightning_memguard.recovery.gradients.ledgers import (
    Counts,
    accumulated_by,
    accumulator,
    forbid_gradients,
    nodes_behind,
)
from lightning_memguard.trainer.checkpoint import is_sharded


def why_unsupported(trainer: Trainer) -> str | None:
    """What keeps a step from being retried under this strategy."""
    strategy = trainer.strategy
    kinds = {cls.__name__ for cls in type(strategy).__mro__}
    if is_sharded(trainer):
        return "a sharded model, which runs collectives in every layer"
    if strategy.root_device.type == "xla" or not kinds & {"SingleDeviceStrategy", "DDPStrategy"}:
        return type(strategy).__name__
    if isinstance(strategy.model, DistributedDataParallel):
        return ddp.unsupported_feature(strategy.model)
    return None


class Ranks:
    """This rank's side of DDP. In a single process every method does nothing."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        model = trainer.strategy.model
        self._wrapper = model if isinstance(model, DistributedDataParallel) else None
        self._static_visits: Counts | None = None
        self.is_ddp = self._wrapper is not None

    @property
    def syncs(self) -> bool:
        """Whether this batch's gradients are reduced."""
        return self._wrapper is not None and bool(self._wrapper.require_backward_grad_sync)

    @property
    def needs_hooks(self) -> bool:
        """Whether version counters fail to show how far a backward pass has come."""
        wrapper = self._wrapper
        return wrapper is not None and bool(
            wrapper.gradient_as_bucket_view
            or wrapper.find_unused_parameters
            or wrapper.static_graph
        )

    @property
    def must_run_whole(self) -> bool:
        """Whether DDP has to see this step as it is."""
        return self._wrapper is not None and ddp.is_recording_static_graph(self._wrapper)

    def start_step(self) -> None:
        """Broadcast the buffers ahead of the step, so that undoing the step does not undo that."""
        if self._wrapper is not None:
            ddp.broadcast_buffers(self._wrapper)

    def skip_wrapper(self) -> None:
        """Start a training step that will not pass through the wrapper."""
        if self._wrapper is not None:
            ddp.begin_forward(self._wrapper)

    def note_complete(self, visited: Counts) -> None:
        """Learn from a backward pass that succeeded how often a static graph visits each hook."""
        if self._static_visits is None and self._wrapper is not None and self._wrapper.static_graph:
            self._static_visits = visited.copy()

    def check_place(self, places: AbstractSet[str], recording: bool) -> None:
        """Refuse the failures after which it is unknown what the other ranks have seen."""
        if self._wrapper is None:
            return
        if recording:
            raise UnrecoverableError(
                "DDP's static_graph was recording its first step, which cannot be run again; "
                "set static_graph=False"
            )
        is_armed = self.syncs and "after_ddp_forward" in places
        if torch.is_grad_enabled() and (is_armed or "before_ddp_forward" in places):
            raise UnrecoverableError("it struck inside DDP's own forward, between collectives")

    def awaited(self, output: object, parameters: Sequence[Tensor], visited: Counts) -> Counts:
        """How often the armed reducer still expects each parameter's hook."""
        assert self._wrapper is not None
        expected = self._static_visits
        if expected is None:
            used = {i for i, parameter in enumerate(parameters) if parameter.requires_grad}
            if self._wrapper.find_unused_parameters:
                tensors = [leaf for _, leaf in leaves(output) if isinstance(leaf, Tensor)]
                used = accumulated_by(nodes_behind(tensors), parameters)
            expected = Counts(used)
        if not (awaited := expected - visited):
            raise UnrecoverableError("it struck in DDP's reduction, after the last gradient")
        return awaited

    @contextmanager
    def aliased(self, parameters: Sequence[Tensor], awaited: Counts) -> Iterator[list[Tensor]]:
        """Swap in aliases of the parameters, whose gradients the armed reducer does not see."""
        aliases = {id(parameter): alias_of(parameter) for parameter in parameters}
        slots = [
            (table, name, parameter)
            for table in map(parameters_of, self._trainer.lightning_module.modules())
            for name, parameter in table.items()
            if id(parameter) in aliases
        ]
        refusal = UnrecoverableError(
            "DDP had begun to reduce, and the step uses parameters that it does not get from "
            "their modules"
        )
        for table, name, parameter in slots:
            table[name] = aliases[id(parameter)]
        try:
            with forbid_gradients(parameters, refusal):
                yield list(aliases.values())
        finally:
            for table, name, parameter in slots:
                table[name] = parameter
        for index in awaited:
            parameters[index].grad = aliases[id(parameters[index])].grad

    def reduce(self, parameters: Sequence[Tensor], awaited: Counts | None, visited: Counts) -> None:
        """Hand the finished gradients to the reducer.

        Args:
            parameters: All the parameters.
            awaited: What the reducer still expects, if a failed attempt has armed it.
            visited: The parameters that the pieces' backward passes have reached.
        """
        if self._wrapper is None:
            return
        if not self.syncs:
            if self._wrapper.find_unused_parameters and not self._wrapper.static_graph:
                # The reducer must also learn of those that were given a zero without a pass.
                for index in visited:
                    _touch(parameters[index])
            ddp.arm_reducer(self._trainer, [])
            return
        if awaited is None:
            # An unused parameter stays untouched: a zero gradient would start its weight decay.
            awaited = Counts(self._static_visits or visited.keys())
            ddp.arm_reducer(self._trainer, [_view(parameters[index]) for index in awaited])
        # In the order of a real backward pass, from which DDP lays out its buckets.
        for index in {**visited, **awaited}:
            for _ in range(awaited[index]):
                _touch(parameters[index])
        ddp.check_reduced(self._wrapper)


def _view(parameter: Tensor) -> Tensor:
    return parameter.view_as(parameter)


def _touch(parameter: Tensor) -> None:
    """Run a parameter's hooks, and add nothing to its gradient."""
    with accumulator(parameter).register_prehook(lambda _: (None,)):
        torch.autograd.backward(parameter, parameter.new_zeros(()).expand_as(parameter))
