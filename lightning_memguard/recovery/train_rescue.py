"""What stands of a training step that has failed, and how its batch is finished."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from typing_extensions import override

from lightning_memguard._compat.loops import TrainingParts
from lightning_memguard.recovery.attempt import Attempt
from lightning_memguard.recovery.backward import Backward
from lightning_memguard.recovery.batches.tree import detached
from lightning_memguard.recovery.errors import UnrecoverableError, describe
from lightning_memguard.recovery.gradients.ledgers import Counts
from lightning_memguard.recovery.ladder import Joined
from lightning_memguard.recovery.messages import tell_training
from lightning_memguard.recovery.rescue import Rescue
from lightning_memguard.recovery.rollback.changes import redo
from lightning_memguard.recovery.rollback.randomness import RandomState
from lightning_memguard.recovery.run import Run
from lightning_memguard.recovery.train_ladder import TrainLadder

# Checking the parameters' values takes a pass over them, so only the first splits do it.
_CHECKED_SPLITS = 3


class TrainRescue(Rescue):
    """For a training step.

    If the whole batch's forward pass has finished and only its backward pass failed, then its
    output, its logs and its changes to the module stand, and the pieces supply just the gradient.
    """

    def __init__(
        self,
        run: Run,
        attempt: Attempt,
        args: tuple[Any, ...],
        parts: TrainingParts,
        backward: Backward,
        output: Any,
        was_recording: bool,
    ) -> None:
        super().__init__(run, attempt, args)
        self._parts, self._backward, self._parameters = parts, backward, backward.parameters
        self._received, self._was_recording = Counts(), was_recording
        self._awaited: Counts | None = None
        self._refusal: UnrecoverableError | None = None
        if self._phase == "backward":
            self._read_graph(output)
        self._output = detached(output)

    def _read_graph(self, output: Any) -> None:
        """Find how far the backward pass came, while its graph is still there."""
        ranks, backward = self._run.ranks, self._backward
        is_armed = ranks.syncs and backward.is_enabled
        backward.is_announced &= "before_backward" not in self._attempt.places
        visited = self._received = backward.received_from_whole(may_drop=not is_armed)
        if backward.hooks is not None:
            self._received, visited = backward.hooks.received.copy(), backward.hooks.visited
        try:
            if is_armed:
                self._awaited = ranks.awaited(output, self._parameters, visited)
        except UnrecoverableError as refusal:
            self._refusal = UnrecoverableError(str(refusal))
        self._tap.calls[:] = [replace(c, value=detached(c.value)) for c in self._tap.calls]

    @override
    def _check_attempt(self) -> None:
        self._run.ranks.check_place(self._attempt.places, recording=self._was_recording)
        if self._refusal is not None:
            raise self._refusal

    def finish(self) -> Any:
        """The closure's result, with the gradients in place."""
        run, parts, backward, rest = self._run, self._parts, self._backward, self._args[1:]
        kept, has_started = self._take_back(), self._attempt.has_started
        ladder = TrainLadder(
            run, self._stage, kept, lambda batch: parts.forward((batch, *rest)), parts, backward
        )
        self._check(ladder)
        ladder.logged = self._tap.standing()
        if not has_started:
            run.ranks.skip_wrapper()
        draws = RandomState(run.device)
        weights = self._fingerprint() if self._stage.splits < _CHECKED_SPLITS else None
        joined = self._climb(ladder)
        # One piece repeats the failed attempt's draws, if those were recorded.
        repeats = len(ladder.pieces) == 1 and (self._has_same_draws or not has_started)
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

    def _climb(self, ladder: TrainLadder) -> Joined:
        with ExitStack() as stack:
            stack.enter_context(self._metrics_kept(self._phase != "backward"))
            if self._awaited is not None:
                # The aliases take over the gradients, so those of the last step must be gone.
                self._backward.clear_once()
                aliases = self._run.ranks.aliased(self._parameters, self._awaited)
                self._backward.parameters = stack.enter_context(aliases)
            try:
                joined = ladder.climb(self._failure, self._attempt.allowance, self._received)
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
