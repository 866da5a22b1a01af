"""The ladder for a training batch, with its further rungs: recomputation and AMP."""

import math
from collections import deque
from contextlib import nullcontext
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError
from typing_extensions import override

from lightning_memguard._compat.loops import TrainingParts
from lightning_memguard.recovery.backward import Backward
from lightning_memguard.recovery.batches.recorded import RecordedBatch
from lightning_memguard.recovery.borders import BRANCHES
from lightning_memguard.recovery.errors import Failure, UnrecoverableError, describe
from lightning_memguard.recovery.fallbacks.activation_checkpointing import (
    RecomputeError,
    find_blocks,
    recomputing,
)
from lightning_memguard.recovery.fallbacks.mixed_precision import (
    AmpUnavailableError,
    autocast,
    choose_amp,
)
from lightning_memguard.recovery.gradients.collectives import CollectiveError
from lightning_memguard.recovery.gradients.ledgers import Counts, rescale
from lightning_memguard.recovery.gradients.without_targets import WithoutTargets
from lightning_memguard.recovery.ladder import Job, Joined, Ladder
from lightning_memguard.recovery.reductions.forward_pass import Pass, StepFunction
from lightning_memguard.recovery.reductions.loss_weights import LossWeights, lacks_only_labels
from lightning_memguard.recovery.reductions.outcomes import LOSS, Outcome, Rules
from lightning_memguard.recovery.rollback.changes import Changes
from lightning_memguard.recovery.rollback.snapshot import Snapshot
from lightning_memguard.recovery.run import Run
from lightning_memguard.recovery.size_search import SizeSearch
from lightning_memguard.recovery.stage import Stage
from lightning_memguard.recovery.state import RECOMPUTED
from lightning_memguard.recovery.totals import weights_for


class SwitchToFp16(BaseException):
    """Leaves ``optimizer.step``, outside which alone a loss scaler can safely start."""

    def __init__(self, ladder: "TrainLadder") -> None:
        self.ladder = ladder


class _StaleRuleError(Exception):
    """The loss is no longer computed as it was when it was probed."""


class _CoupledError(Exception):
    """The first piece has shown that the rows depend on each other."""


class TrainLadder(Ladder):
    """Carries one training batch through, and leaves its gradient on the parameters.

    Attributes:
        blocks: The blocks that are being recomputed.
        weights: The pieces' weights, once the batch is split.
        plans_before_amp: While AMP is on trial, the plans to go back to.
        logged: The calls of ``self.log`` whose collective has run already.
        is_unchecked: Whether unlike pieces could not be run together.
        empty: What the pieces reach, and which of them have nothing to count.
        once: What the hooks and the first backward pass changed on the module.
    """

    def __init__(
        self,
        run: Run,
        stage: Stage,
        kept: RecordedBatch,
        step: StepFunction,
        parts: TrainingParts,
        backward: Backward,
    ) -> None:
        super().__init__(run, stage, kept, step)
        self._parts, self._backward = parts, backward
        self._after_forward: Snapshot | None = None
        self.blocks: list[nn.Module] = []
        self.weights: LossWeights | None = None
        self.plans_before_amp: dict[str, SizeSearch] | None = None
        self.is_unchecked = False
        self.empty = WithoutTargets()
        self.once: list[Changes] = []
        self.logged: set[tuple[str, int]] = set()

    @override
    def _plan(self) -> SizeSearch:
        return self.run.state.plan(RECOMPUTED if self.blocks else "train")

    @override
    def _follow_plan(self, allowance: float) -> None:
        self.study.update(self._root)
        plain, cost = self._plan(), self._root.cost
        if self.stage.is_coupled and cost < plain.fails:
            return
        smallest = (
            cost if self.study.no_split else max(p.cost for p in self._root.within(allowance))
        )
        is_stuck = smallest > allowance and smallest >= plain.fails
        if (self.stage.is_coupled or is_stuck) and self._recompute():
            allowance = self._plan().allowance(cost, whole_or_nothing=self.stage.is_coupled)
        self._cut(allowance)

    @override
    def _relieve(self) -> bool:
        coupled_first = self.stage.is_coupled and self._recompute()
        return coupled_first or self._halve() or self._recompute() or self._switch_amp()

    def _recompute(self) -> bool:
        run = self.run
        if self.blocks:
            return False
        if run.no_recompute is None:
            self.blocks = find_blocks(run.module)
            if not self.blocks:
                run.no_recompute = "the model has no repeated blocks in a Sequential or ModuleList"
        if run.no_recompute is not None:
            self._note_limit(f"activations cannot be recomputed: {run.no_recompute}")
            return False
        self.account.tried.append("recomputing activations")
        return True

    def _switch_amp(self) -> bool:
        run = self.run
        try:
            if not run.options.amp or run.state.amp is not None:
                raise AmpUnavailableError("it is on already" if run.options.amp else "amp=False")
            amp = choose_amp(run.trainer, starts_window=self._backward.starts_window)
        except AmpUnavailableError as reason:
            if self.plans_before_amp is None:
                self._note_limit(f"AMP cannot be switched on: {reason}")
            return False
        self.account.tried.append(f"AMP in {amp}")
        self.plans_before_amp = run.state.forget_training_plans()
        run.state.amp = amp
        if amp == "fp16":
            raise SwitchToFp16(self)
        return True

    def undo_amp(self) -> None:
        """End a trial of AMP that has failed."""
        if self.plans_before_amp is not None:
            self.run.state.amp, self.run.state.plans = None, self.plans_before_amp
            self.plans_before_amp = None

    def fail_amp(self, problem: str) -> NoReturn:
        """Give up, with both causes."""
        self.undo_amp()
        self.give_up(f"AMP was switched off again, since under it {problem}")

    @override
    def _prepare(self) -> None:
        if self.weights is None and self._queue[0].piece is not self._root:
            self.study.update(self._root)
            self.weights = self._find_weights()
            if self.weights.flaw and not self.study.has_probed:
                self.study.update(self._root, again=True)
                self.weights = self._find_weights()

    def _find_weights(self) -> LossWeights:
        pieces = [job.piece for job in self._queue]
        is_fresh = self._backward.is_fresh(self.run.module) and not self._queue[0].received
        return weights_for(self.run, self.stage, pieces, self._step, is_fresh=is_fresh)

    @override
    def _run_job(self, job: Job, current: Pass) -> Outcome:
        run, backward = self.run, self._backward
        with recomputing(self.blocks, run.device) if self.blocks else nullcontext():
            with autocast(run.state.amp, run.device):
                output, outcome = current.forward(self._step)
            self.account.phase = "backward"
            loss = self._parts.result(output).closure_loss
            del output
            if outcome.has_run_backward:
                self.flaws.append("the step calls backward itself, rather than autograd.grad")
            count, weight, factor = self._weigh(outcome)
            if not backward.is_announced or not self.once:
                self._after_forward = self.stage.snapshot_all()
            backward.before_logs = any(
                call.is_collective and key not in self.logged for key, call in current.logs.items()
            )
            backward.clear_once()
            rescale(backward.parameters, factor)
            if loss is not None and backward.is_enabled:
                if self.weights is not None and (sample := outcome.loss) is not None:
                    self.empty.note(
                        loss, backward.parameters, is_blank=sample.is_blank, has_weight=bool(weight)
                    )
                if weight and self._is_usable(job, loss, outcome, count):
                    backward.piece(loss, weight, job.received)
        if self.weights is not None:
            self.weights.add(count, outcome.size)
        return outcome

    def _is_usable(self, job: Job, loss: Tensor, outcome: Outcome, count: float) -> bool:
        """A loss that is not finite may be the split's doing, and must not reach the weights."""
        if torch.isfinite(loss).all():
            return True
        # A piece with no count gets here only if no row of the batch has anything to count.
        if not count and lacks_only_labels(outcome.loss):
            return True
        if self.plans_before_amp is not None:
            raise FloatingPointError("the loss is not finite")
        is_independent = self.profile.is_tested and not self.stage.is_coupled
        if job.piece is self._root or (not count and is_independent):
            return True
        if len(self._queue) == 1 and self._backward.last_loss is None:
            raise UnrecoverableError("the loss is not finite on any piece of the batch")
        self.flaws.insert(0, "the loss is not finite on some pieces, which were left out")
        return False

    def _weigh(self, outcome: Outcome) -> tuple[float, float, float]:
        """A piece's count, its weight, and the factor for the gradients so far."""
        weights, loss = self.weights, outcome.loss
        if weights is None:
            return 0.0, 1.0, 1.0
        if loss is None:
            return 0.0, 0.0, 1.0
        has_begun = self.outcomes or any(job.received != self._received for job in self._queue)
        if not has_begun:
            # A step that takes turns between tasks computes its loss in more than one place.
            profile, origins = self.profile, frozenset(term.origin for term in loss.terms)
            is_known = weights.rule.counts(loss) and profile.origins in (None, origins)
            if not (is_known or self.study.has_probed):
                raise _StaleRuleError
            profile.origins = origins
        count = weights.count(loss)
        if (flaw := weights.flaw or outcome.carried) and not (has_begun or self.stage.is_coupled):
            raise _CoupledError(flaw)
        return count, *weights.weigh(count, outcome.size)

    @override
    def _settle(self, current: Pass, *, succeeded: bool) -> None:
        if self._after_forward is not None:
            self.once.append(self._after_forward.roll_back(keep_metrics=True))
            self._after_forward = None
        received = self._backward.received_from_piece()
        if not succeeded:
            job = self._queue[0]
            self._queue[0] = replace(job, received=job.received + received)
        super()._settle(current, succeeded=succeeded)

    @override
    def _handles(self, error: Exception) -> bool:
        if isinstance(error, CollectiveError | UnrecoverableError):
            return False
        return (
            isinstance(error, _StaleRuleError | _CoupledError)
            or self.plans_before_amp is not None
            or self._blames_recompute(error)
        )

    def _blames_recompute(self, error: Exception) -> bool:
        is_on_trial = not self.run.state.recompute and not self.outcomes
        return bool(self.blocks) and (
            isinstance(error, RecomputeError | CheckpointError)
            or (is_on_trial and self.plans_before_amp is None)
        )

    @override
    def _handle(self, error: Exception) -> Failure | None:
        if isinstance(error, _StaleRuleError | _CoupledError):
            self.weights = None
            if isinstance(error, _CoupledError):
                self.profile.coupling = str(error)
            self.study.update(self._root, again=isinstance(error, _StaleRuleError))
            if (self.stage.is_coupled and self._recompute()) or self.study.no_split:
                self._queue = deque([Job(self._root, self._received)])
        elif self._blames_recompute(error):
            self.blocks, self.run.no_recompute = [], describe(error)
            self.run.state.recompute = False
            if self.plans_before_amp is None and self.failures:
                return self.failures.pop()
        else:
            self.fail_amp(f"the step raised {describe(error)}")
        return None

    @override
    def _rules(self) -> Rules:
        rules = self.profile.rules
        if self.weights is None:
            return rules
        return replace(rules, by_path={**rules.by_path, LOSS: self.weights.rule})

    @override
    def _join(self) -> Joined:
        if self.weights is not None and not (self.weights.flaw or self.stage.is_coupled):
            rule = self.weights.rule
            holds = self.study.check_borders(rule, self._root, self.pieces, self.outcomes)
            self.is_unchecked = holds is None
            if holds is False:
                self.weights.flaw = BRANCHES
        return super()._join()

    def finish_gradients(self) -> None:
        """Correct the gradients for the batch's true count, and note how they are flawed."""
        if self.weights is None:
            return
        backward, factor = self._backward, self.weights.finish()
        if not math.isclose(factor, 1.0, rel_tol=1e-15):
            rescale(backward.parameters, factor)
        backward.visited = self.empty.finish(
            self.run.module, backward.parameters, backward.visited or Counts()
        )
        if self.empty.missed:
            self.flaws.append(f"only rows without targets reach the sparse {self.empty.missed}")
        skipped = [outcome.loss is None for outcome in self.outcomes]
        if any(skipped) and not all(skipped):
            self.flaws.append("training_step returned None for some of the pieces")
        if self.weights.flaw:
            self.flaws.append(self.weights.flaw)
            # Later batches can be recomputed instead.
            self.profile.coupling = self.profile.coupling or self.weights.flaw
