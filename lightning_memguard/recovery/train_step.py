"""A training step: what stands of an attempt that failed, and how the batch is finished."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from typing_extensions import override

from lightning_memguard._compat.seams import TrainingParts
from lightning_memguard.recovery.amp import autocast
from lightning_memguard.recovery.backward import Backward, Parameters
from lightning_memguard.recovery.batch import KeptBatch
from lightning_memguard.recovery.changes import redo
from lightning_memguard.recovery.failures import Failure, UnrecoverableError, describe
from lightning_memguard.recovery.gradients import Counts
from lightning_memguard.recovery.ladder import Joined
from lightning_memguard.recovery.narration import tell_training
from lightning_memguard.recovery.randomness import RandomState
from lightning_memguard.recovery.run import Run
from lightning_memguard.recovery.stage import Stage
from lightning_memguard.recovery.step import Step
from lightning_memguard.recovery.train_ladder import TrainLadder
from lightning_memguard.recovery.tree import detached

# Checking the parameters' values takes a pass over them, so only the first splits do it.
_CHECKED_SPLITS = 3


class TrainStep(Step):
    """The forward pass, the clearing of gradients and the backward pass of one batch.

    If the whole batch's forward pass finishes and only its backward pass fails, then its output,
    its logs and its changes to the module stand, and the pieces supply just the gradient.
    """

    _output: Any = None
    _received: Counts | None = None
    _awaited: Counts | None = None
    _refusal: UnrecoverableError | None = None

    def __init__(
        self,
        run: Run,
        stage: Stage,
        args: tuple[Any, ...],
        parts: TrainingParts,
        parameters: Parameters,
        optimizer: Optimizer,
        batch_idx: int,
    ) -> None:
        super().__init__(run, stage, args)
        self._parts = parts
        self._parameters = parameters.current(optimizer, refresh=stage.is_surveying)
        self._hooks = parameters.hooks
        self._backward = Backward(parts, optimizer, batch_idx, parameters)
        self._must_run_whole = run.ranks.must_run_whole

    @override
    def _whole(self) -> Any:
        run = self._run
        if self._hooks is not None:
            self._hooks.reset()
        with self._tap:
            if run.state.amp is None:
                self._output = self._parts.forward(*self._args)
            else:
                with autocast(run.state.amp, run.device):
                    self._output = self._parts.forward(*self._args)
        self._phase = "backward"
        result = self._parts.result(self._output)
        self._backward.clear_once()
        if result.closure_loss is not None:
            self._backward.whole(result.closure_loss, mark=self._hooks is None)
            if self._hooks is not None:
                run.ranks.note_complete(self._hooks.visited)
        self._output = None
        return result

    @override
    def _let_go(self) -> None:
        if self._phase != "backward":
            return
        ranks, backward = self._run.ranks, self._backward
        is_armed = ranks.syncs and backward.is_enabled
        backward.is_announced &= "before_backward" not in self._places
        visited = self._received = backward.received_from_whole(may_drop=not is_armed)
        if self._hooks is not None:
            self._received, visited = self._hooks.received.copy(), self._hooks.visited
        try:
            if is_armed:
                self._awaited = ranks.awaited(self._output, self._parameters, visited)
        except UnrecoverableError as refusal:
            self._refusal = UnrecoverableError(str(refusal))
        self._output = detached(self._output)
        self._tap.calls[:] = [replace(c, value=detached(c.value)) for c in self._tap.calls]

    @override
    def _check_attempt(self) -> None:
        self._run.ranks.check_place(self._places, recording=self._must_run_whole)
        if self._refusal is not None:
            raise self._refusal

    @override
    def _recover(self, kept: KeptBatch, failure: Failure | None, allowance: float) -> Any:
        run, parts, backward, rest = self._run, self._parts, self._backward, self._args[1:]
        ladder = TrainLadder(
            run, self._stage, kept, lambda batch: parts.forward(batch, *rest), parts, backward
        )
        self._check(ladder, kept, failure)
        ladder.logged = self._tap.standing()
        if not self._has_started:
            run.ranks.skip_wrapper()
        draws = RandomState(run.device)
        weights = self._fingerprint() if self._stage.splits < _CHECKED_SPLITS else None
        joined = self._climb(ladder, failure, allowance)
        # One piece repeats the failed attempt's draws, if those were recorded.
        repeats = len(ladder.pieces) == 1 and (self._has_same_draws or not self._has_started)
        has_drawn = draws.has_moved()
        self._stage.is_random |= has_drawn
        if weights is not None and (moved := _moved(weights, self._fingerprint())):
            ladder.flaws.append(f"the step or a hook changes the parameter {moved} between pieces")

        if self._phase == "backward":
            changes, logs, output = self._undone, self._tap.calls, self._output
        else:
            changes, logs, output = joined.changes, joined.logs, _with_loss(joined)
        for made in (changes, *ladder.once):
            redo(made)
        self._tap.commit(logs)
        try:
            if backward.last_loss is not None:
                run.ranks.reduce(self._parameters, self._awaited, backward.visited or Counts())
        except RuntimeError as error:
            if self._awaited is None:
                raise
            ladder.give_up(f"DDP could not finish its reduction ({describe(error)})")
        result = parts.result(output)
        run.account = None
        if backward.last_loss is not None:
            parts.after_backward(backward.last_loss)
        tell_training(ladder, joined, is_random=has_drawn and not repeats)
        ladder.release()
        return result

    def _climb(self, ladder: TrainLadder, failure: Failure | None, allowance: float) -> Joined:
        with ExitStack() as stack:
            stack.enter_context(self._metrics_kept(self._phase != "backward"))
            if self._awaited is not None:
                # The aliases take over the gradients, so those of the last step must be gone.
                self._backward.clear_once()
                aliases = self._run.ranks.aliased(self._parameters, self._awaited)
                self._backward.parameters = stack.enter_context(aliases)
            try:
                joined = ladder.climb(failure, allowance, self._received or Counts())
            except Exception:
                ladder.undo_amp()
                raise
            ladder.finish_gradients()
        return joined

    def _fingerprint(self) -> dict[str, str]:
        """Each parameter's sum. Versions would miss an update through ``.data``."""
        named = self._run.module.named_parameters()
        return {name: repr(p.detach().sum().item()) for name, p in named if not is_lazy(p)}


def _moved(before: dict[str, str], after: dict[str, str]) -> str | None:
    return next((name for name in before if before[name] != after.get(name)), None)


def _with_loss(joined: Joined) -> Mapping[str, Any] | Tensor | None:
    """The joined output, with the loss that the gradient belongs to."""
    output, loss = joined.values["output"], joined.values["loss"]
    return {**output, "loss": loss} if isinstance(output, Mapping) else loss
