"""Keeps a rank that recovers in agreement with the others, without telling them anything.

A healthy rank does, in this order: the rebuilding of buckets, the broadcast of buffers, the
collectives of ``self.log``, and one all-reduce a bucket. A rank that recovers does each of these
once, in the same order, and nothing else. The others wait for it in their next collective.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_memguard._compat import ddp
from lightning_memguard._compat.failure_phase import places_of
from lightning_memguard._compat.logs import LogInterceptor, describe_synced
from lightning_memguard._compat.loops import outside_wrapper
from lightning_memguard._compat.modules import parameters_of
from lightning_memguard._compat.tensors import alias_of
from lightning_memguard.containers import leaves
from lightning_memguard.recovery.gradients.collectives import (
    CollectiveError,
    on_collective,
    refuse_collective,
)
from lightning_memguard.recovery.gradients.ledgers import (
    Counts,
    HookLedger,
    Ledger,
    VersionLedger,
    accumulated_by,
    accumulator,
    intercepting,
    nodes_behind,
)
from lightning_memguard.recovery.gradients.sync import GradientSync
from lightning_memguard.recovery.state import RecoveryState


class ListedParameterError(RuntimeError):
    """A pass on aliases has reached a real parameter."""


class DDPSync(GradientSync):
    """This rank's side of DDP, for one stage.

    The reducer is *armed* once the wrapper's forward has returned: it then reduces each bucket as
    soon as backward has filled it.
    """

    def __init__(
        self, trainer: Trainer, logs: LogInterceptor, state: RecoveryState, *, is_training: bool
    ) -> None:
        wrapper = trainer.strategy.model
        assert isinstance(wrapper, DistributedDataParallel)
        self._trainer, self._wrapper, self._logs, self._state = trainer, wrapper, logs, state
        self._is_training = is_training
        self._parameters: list[Tensor] = []
        self._hooks: HookLedger | None = None
        self._static_visits: Counts | None = None
        # Unknown until a forward pass has been observed to its end.
        self._has_collectives: bool | None = None
        self._begin_attempts()

    def _begin_attempts(self) -> None:
        self._has_entered_wrapper = not self._is_training
        self._is_alone = False
        self._is_recording = self._is_training and ddp.is_recording_static_graph(self._wrapper)
        self.why_run_once = "the step runs a collective" if self._has_collectives else None
        if self._is_recording:
            self.why_run_once = "DDP's static_graph is recording its first step"
        # How often an armed reducer still expects each parameter's hook.
        self._awaited: Counts | None = None

    def close(self) -> None:
        """Remove the hooks from the parameters."""
        if self._hooks is not None:
            self._hooks.close()

    def save_logs(self) -> None:
        """Put into the state what a resumed run needs to skip its very first batch."""
        if self._logs.synced is not None:
            described = [each for each in map(describe_synced, self._logs.synced) if each]
            is_known = len(described) == len(self._logs.synced)
            self._state.synced_logs = described if is_known else None

    @override
    def begin_batch(self) -> None:
        # The last batch's pass, if it ran to its end, shows how a static graph visits its hooks.
        if self._wrapper.static_graph and self._static_visits is None and self._hooks is not None:
            self._static_visits = self._hooks.visited()
        self._begin_attempts()
        ddp.broadcast_buffers(self._wrapper)

    @override
    def is_reducing(self) -> bool:
        return self._is_training and bool(self._wrapper.require_backward_grad_sync)

    @override
    def look_for_collectives(self) -> None:
        self._has_collectives = self._has_collectives or None

    @override
    def run_forward(self, forward: Callable[[Any], Any], argument: Any) -> Any:
        is_first = self._has_collectives is None and not self._is_alone
        with on_collective(self._note_collective) if is_first else nullcontext():
            output = forward(argument)
        self._has_collectives = bool(self._has_collectives)
        if self._is_training and not self._is_alone:
            self._logs.note_complete()
        return output

    def _note_collective(self, name: str) -> None:
        if not self._logs.is_logging and not ddp.is_in_own_collective():
            self._has_collectives, self.why_run_once = True, "the step runs a collective"

    @override
    def ledger(self, parameters: Sequence[Tensor], *, are_cleared: bool) -> Ledger:
        wrapper = self._wrapper
        # With these, version counters do not show how far a backward pass has come.
        if not (
            wrapper.gradient_as_bucket_view
            or wrapper.find_unused_parameters
            or wrapper.static_graph
        ):
            return VersionLedger(parameters, are_cleared=are_cleared)
        if self._hooks is None or self._parameters is not parameters:
            self.close()
            self._hooks, self._parameters = HookLedger(parameters), parameters  # type: ignore[assignment]
        self._hooks.reset()
        return self._hooks

    @override
    def interrupt(
        self, error: BaseException, output: Any, parameters: Sequence[Tensor], ledger: Ledger | None
    ) -> str | None:
        if self._is_alone:
            self._has_collectives = self._has_collectives or isinstance(error, CollectiveError)
            is_final = self._has_entered_wrapper and self.is_refusal(error)
            return str(error) if is_final else None
        self._has_entered_wrapper, places = True, places_of(error)
        if self._is_recording:
            return (
                "DDP's static_graph was recording its first step, which cannot be run again; "
                "set static_graph=False"
            )
        if self._has_collectives:
            return "the step runs a collective, so one rank cannot run it again"
        is_arming = self.is_reducing() and "after_ddp_forward" in places
        if self._is_training and (is_arming or "before_ddp_forward" in places):
            return "it was raised inside DDP's own forward, between collectives"
        if output is not None and self.is_reducing():
            self._awaited = self._expected(output, parameters) - (
                ledger.visited() if ledger else Counts()
            )
            if not self._awaited:
                return "it was raised in DDP's reduction, after the last gradient"
        return None

    def _expected(self, output: Any, parameters: Sequence[Tensor]) -> Counts:
        """How often a whole backward pass would have run each parameter's hook."""
        if self._static_visits is not None:
            return self._static_visits
        if self._wrapper.find_unused_parameters:
            tensors = [leaf for _, leaf in leaves(output) if isinstance(leaf, Tensor)]
            return Counts(accumulated_by(nodes_behind(tensors), parameters))
        return Counts(i for i, parameter in enumerate(parameters) if parameter.requires_grad)

    @override
    def is_refusal(self, error: BaseException) -> bool:
        return isinstance(error, CollectiveError | ListedParameterError)

    @override
    @contextmanager
    def alone(self, parameters: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
        self._is_alone = True
        with outside_wrapper(self._trainer):
            if self._awaited is None:
                yield parameters
            else:
                with self._aliased(parameters) as aliases:
                    yield aliases

    @contextmanager
    def _aliased(self, parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Swap in aliases of the parameters, whose gradients the armed reducer does not see."""
        aliases = {id(parameter): alias_of(parameter) for parameter in parameters}
        slots = [
            (table, name, parameter)
            for table in map(parameters_of, self._trainer.lightning_module.modules())
            for name, parameter in table.items()
            if id(parameter) in aliases
        ]
        for table, name, parameter in slots:
            table[name] = aliases[id(parameter)]
        try:
            with intercepting(parameters, range(len(parameters)), _refuse_gradient):
                yield list(aliases.values())
        finally:
            for table, name, parameter in slots:
                table[name] = parameter

    @override
    def no_collectives(self) -> AbstractContextManager[object]:
        return on_collective(refuse_collective)

    @override
    def before_logs(self) -> None:
        if not self._has_entered_wrapper:
            self._has_entered_wrapper = True
            ddp.begin_forward(self._wrapper)

    @override
    def reduce(self, parameters: Sequence[Tensor]) -> None:
        wrapper, awaited = self._wrapper, self._awaited
        trainable = [i for i, parameter in enumerate(parameters) if parameter.requires_grad]
        if not self.is_reducing():
            if wrapper.find_unused_parameters and not wrapper.static_graph:
                # The reducer must also learn of those that were given a zero without a pass.
                for index in trainable:
                    _touch(parameters[index])
            ddp.arm_reducer(self._trainer, [])
            return
        if awaited is None:
            awaited = Counts(self._static_visits or trainable)
            ddp.arm_reducer(self._trainer, [_view(parameters[index]) for index in awaited])
        # About the order of a real backward pass, from which DDP lays out its buckets.
        for index in sorted(awaited, reverse=True):
            for _ in range(awaited[index]):
                _touch(parameters[index])
        ddp.check_reduced(wrapper)

    @override
    def why_not_skip(self) -> str | None:
        self.save_logs()
        if self._state.synced_logs is None:
            return "no step has finished yet, so the collectives that this rank owes are unknown"
        return None

    @override
    def skip(self) -> None:
        self._is_alone = True
        self.before_logs()
        strategy = self._trainer.strategy
        for dtype, op, value in (self._state.synced_logs or [])[self._logs.count_collectives() :]:
            tensor = torch.tensor(value, dtype=getattr(torch, dtype), device=strategy.root_device)
            strategy.reduce(tensor, reduce_op=op)


def _refuse_gradient(index: int, gradient: Tensor) -> bool:
    raise ListedParameterError(
        "DDP had begun to reduce, and the step uses parameters that it does not get from their "
        "modules"
    )


def _view(parameter: Tensor) -> Tensor:
    return parameter.view_as(parameter)


def _touch(parameter: Tensor) -> None:
    """Run a parameter's hooks, and add nothing to its gradient. Without one it counts as unused."""
    with accumulator(parameter).register_prehook(lambda _: (None,)):
        torch.autograd.backward(parameter, parameter.new_zeros(()).expand_as(parameter))
