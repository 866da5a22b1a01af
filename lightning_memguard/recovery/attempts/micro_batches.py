"""Runs a batch's micro-batches one after the other, each from the batch's first state."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_memguard._compat.tensors import is_custom_function
from lightning_memguard.containers import detached
from lightning_memguard.recovery.attempts.attempt import Attempt
from lightning_memguard.recovery.batches.micro_batch import MicroBatch
from lightning_memguard.recovery.gradients.without_targets import WithoutTargets
from lightning_memguard.recovery.reductions.forward_pass import (
    ForwardRunner,
    stored_tensors,
    without_values,
)
from lightning_memguard.recovery.reductions.loss_weights import RunningWeights
from lightning_memguard.recovery.reductions.outcomes import Outcome
from lightning_memguard.recovery.reductions.rules import Rule, Sample, guess
from lightning_memguard.recovery.result import Caveat, Level
from lightning_memguard.recovery.rollback.changes import Changes
from lightning_memguard.recovery.step import LogCalls

_NOT_FINITE = Caveat(
    Level.INEXACT, "the loss is not finite on some micro-batches, which were left out"
)


class MicroBatchRun:
    """Accumulates the micro-batches' gradient, and collects all else that they produce.

    Args:
        attempt: The attempt, whose gradient is being made apart.
        runner: Runs one forward pass.
        parts: The micro-batches.
        rule: How their losses add up. Without one, it is guessed from the first loss.

    Attributes:
        outcomes: What each micro-batch has produced.
        changes: Where on the module their values go.
        stored: The last one's tensors on the module, if the plan leaves those unmerged.
        logs: Their calls of ``self.log``, without the values.
        caveats: What they have shown against the split.
        weights: The weights that their losses have had.
        has_backward: Whether any has had a backward pass.
        has_custom_backward: Whether a graph has held a custom autograd function.
        stores_tensors: Whether they rebind tensors on the module.
    """

    def __init__(
        self,
        attempt: Attempt,
        runner: ForwardRunner,
        parts: Sequence[MicroBatch],
        rule: Rule | None,
    ) -> None:
        self._attempt, self._runner, self._parts, self.rule = attempt, runner, parts, rule
        self._without_targets = WithoutTargets(runner.parameters, attempt.gradient.received)
        self.outcomes: list[Outcome] = []
        self.changes: Changes = {}
        self.stored: Changes = {}
        self.logs: LogCalls = {}
        self.caveats: list[Caveat] = []
        self.weights = RunningWeights(sum(part.size for part in parts))
        self.has_backward = self.has_custom_backward = False
        self.stores_tensors = False

    @property
    def losses(self) -> list[Sample]:
        """The losses of the micro-batches that have one."""
        return [loss for outcome in self.outcomes if (loss := outcome.loss) is not None]

    def run(self, part: MicroBatch) -> None:
        """One micro-batch's forward and backward pass."""
        attempt, step = self._attempt, self._attempt.step
        with attempt.around_forward():
            output, outcome, changes, logs = self._runner.run(part)
        self.outcomes.append(outcome)
        self.caveats += outcome.caveats
        self.changes |= without_values(changes)
        self.logs |= {key: call.replaced(None, 0) for key, call in logs.items()}
        stored = stored_tensors(changes)
        self.stores_tensors |= bool(stored)
        if attempt.plan.keeps_last_state and part is self._parts[-1]:
            self.stored = {n: replace(changes[n], new=detached(changes[n].new)) for n in stored}
        loss = step.loss(output) if step.runs_backward else None
        del output, changes, logs  # They hold memory that the backward pass needs.
        if loss is not None and outcome.loss is not None:
            self._backward(loss, outcome.loss, outcome.fingerprint.path)
        attempt.transaction.next_micro_batch()

    def _backward(self, loss: Tensor, value: Sample, path: int) -> None:
        attempt, gradient = self._attempt, self._attempt.gradient
        if self.rule is None and not value.is_blank:
            self.rule = guess([value])
        # Until then, a blank loss has nothing to count under any rule.
        weight, factor = self.weights.weigh(self.rule or Rule("counted", (0,)), value)
        gradient.rescale(factor)
        nodes = self._without_targets.note(
            loss, path, is_blank=value.is_blank, has_weight=bool(weight)
        )
        self.has_custom_backward |= any(map(is_custom_function, nodes))
        del nodes
        # A mean over no targets is NaN, in the whole batch too, and has no bad gradient for that.
        if weight and self.weights.counts[-1] and not torch.isfinite(loss).all():
            self.caveats.append(_NOT_FINITE)
        elif weight:
            self.has_backward = True
            scaled = attempt.step.prepare_loss(loss, hooks=False)
            gradient.backward(scaled, weight * attempt.plan.loss_scale)

    def finish(self) -> None:
        """Correct the gradient for the batch's true count."""
        attempt = self._attempt
        attempt.gradient.rescale(self.weights.last_factor() / attempt.plan.loss_scale)
        self.caveats += self._without_targets.finish(attempt.step.module)
        if 0 < len(self.losses) < len(self.outcomes):
            reason = "training_step returned None for some of the micro-batches"
            self.caveats.append(Caveat(Level.INEXACT, reason))
