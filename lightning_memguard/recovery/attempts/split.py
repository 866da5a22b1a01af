"""Runs a batch as micro-batches, checks the split, and merges what they have produced."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_memguard._compat.eager import forced_eager
from lightning_memguard._compat.precision import rounds_float32
from lightning_memguard._compat.tensors import has_gradient_hook, version_of
from lightning_memguard.recovery.attempts.attempt import Attempt, Completed
from lightning_memguard.recovery.attempts.micro_batches import MicroBatchRun
from lightning_memguard.recovery.checks.dry_runs import DryRuns
from lightning_memguard.recovery.checks.merged_values import check_merged_values
from lightning_memguard.recovery.checks.split_check import Finding, SplitCheck
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.reductions.forward_pass import HOOK_CAVEAT, ForwardRunner
from lightning_memguard.recovery.reductions.loss_weights import (
    are_close,
    loss_kinds,
    shares,
    weighting,
    why_no_weights_serve,
)
from lightning_memguard.recovery.reductions.merging import Merge
from lightning_memguard.recovery.reductions.outcomes import LOSS, Rules
from lightning_memguard.recovery.reductions.rules import Rule, as_tensor, guess
from lightning_memguard.recovery.result import Caveat, Level, Split, worst
from lightning_memguard.recovery.rollback.changes import redo
from lightning_memguard.recovery.state import RecoveryState
from lightning_memguard.recovery.step_profile import StepProfile
from lightning_memguard.snapshot.randomness import RandomState, has_cudnn_dropout

_NEW_DRAWS = Caveat(
    Level.RANDOM, "the step makes random draws, such as dropout's, and micro-batches make new ones"
)
_EDITED_LOSS = Caveat(
    Level.INEXACT, "a hook before backward changes the loss, which the micro-batches did not see"
)


class SplitAttempt:
    """One attempt with micro-batches. The loop's hooks run once, after the split has passed."""

    def __init__(self, attempt: Attempt, profile: StepProfile, state: RecoveryState) -> None:
        self._attempt, self._profile, self._state = attempt, profile, state
        self._parts = attempt.splitter.micro_batches(attempt.plan)
        # The least caveat that makes the engine look for a better plan.
        self._refused = Level.RANDOM if attempt.options.strict else Level.UNVERIFIED

    def run(self) -> Completed | Caveat:
        """The batch's result, or the caveat for which the split is rejected."""
        attempt, step = self._attempt, self._attempt.step
        with step.sync.alone(step.parameters()) as parameters:
            if step.runs_backward:
                if not step.has_backward_hooks:
                    step.zero_grad()  # No hook sees it early, and it frees the last gradients.
                attempt.gradient.set_aside(parameters, attempt.gradient_store())
            runner = ForwardRunner(
                step,
                attempt.transaction,
                attempt.splitter.whole,
                parameters,
                attempt.options.loss_weight,
                keeps_stored=not attempt.plan.keeps_last_state,
                is_eager=not attempt.plan.keeps_compile,
            )
            completed = self._run_and_check(runner)
            if isinstance(completed, Caveat) or not step.runs_backward:
                return completed
            has_overflowed = attempt.plan.loss_scale != 1 and not attempt.gradient.is_finite()
            attempt.gradient.put_back(keep_new=True)
        return self._run_hooks(completed._replace(has_overflowed=has_overflowed))

    def _run_and_check(self, runner: ForwardRunner) -> Completed | Caveat:
        attempt, transaction = self._attempt, self._attempt.transaction
        given = attempt.options.loss_weight
        rule = Rule(loss_kinds(given)[0]) if given else self._profile.rules.by_path.get(LOSS)
        run = self._run_micro_batches(runner, rule)
        if rejection := self._reject(run.caveats):
            return rejection
        # The check needs the batch's first state, so set aside what has carried on so far.
        random_after, has_drawn = RandomState(attempt.step.device), transaction.random.has_moved()
        metrics = transaction.take_changes()
        has_drawn |= any(change.how == "draw" for change in metrics.values())
        has_drawn |= has_cudnn_dropout(attempt.step.module)
        transaction.roll_back()
        finding = self._check(runner, run, has_drawn)

        best = rule if given else finding.rules.by_path.get(LOSS)
        if run.losses and not all(loss.is_zero for loss in run.losses):
            best = best or guess(run.losses)
        found = [best and why_no_weights_serve(best, run.losses), finding.caveat]
        caveats = [caveat for caveat in found if caveat] + [_NEW_DRAWS] * has_drawn
        if rejection := self._reject(caveats):
            return rejection
        if (
            best
            and run.has_backward
            and not are_close(run.weights.shares(), shares(best, run.losses))
        ):
            # The weights were a guess, and the check has found the right ones.
            del run, metrics
            attempt.gradient.restart()
            run = self._run_micro_batches(runner, best)
            random_after, metrics = RandomState(attempt.step.device), transaction.take_changes()
        redo(metrics)
        random_after.restore()
        return self._merge(run, finding, best or run.rule, [*run.caveats, *caveats])

    def _run_micro_batches(self, runner: ForwardRunner, rule: Rule | None) -> MicroBatchRun:
        """Stops early at a caveat for which the split will be rejected."""
        run = MicroBatchRun(self._attempt, runner, self._parts, rule)
        if self._attempt.step.runs_backward and any(map(has_gradient_hook, runner.parameters)):
            run.caveats.append(HOOK_CAVEAT)
        run.caveats += filter(None, [self._attempt.transaction.why_run_once()])
        for part in self._parts:
            if self._reject(run.caveats):
                return run
            with forced_eager() if runner.is_eager else nullcontext():  # Backward may recompute.
                run.run(part)
            self._profile.stores_tensors |= run.stores_tensors
        run.finish()
        return run

    def _reject(self, caveats: Sequence[Caveat]) -> Caveat | None:
        """The caveat for which to try another plan, if there is one."""
        caveat = worst(caveats)
        if caveat is None or caveat.level < self._refused:
            return None
        self._profile.split_caveat, self._profile.split_plan = caveat, self._attempt.plan
        return None if self._attempt.plan.allows_inexact else caveat

    def _check(self, runner: ForwardRunner, run: MicroBatchRun, is_random: bool) -> Finding:
        attempt, step, profile = self._attempt, self._attempt.step, self._profile
        known = profile.split_caveat
        size = self._parts[0].size
        if caveat := attempt.transaction.why_run_once():
            return Finding(profile.rules, caveat)
        if known is not None and known.level is Level.INEXACT and profile.inexact_size == size:
            return Finding(profile.rules, known)  # A check could only say so again.
        if not profile.schedule.is_due(run.outcomes):
            return Finding(profile.rules, None)
        is_rounded = step.is_mixed_precision or rounds_float32(step.device)
        check = SplitCheck(
            runner,
            DryRuns(runner, attempt.around_forward, same_draws=is_random),
            self._parts,
            run.outcomes,
            is_comparable=not (is_random or is_rounded or run.caveats or attempt.plan.enabled),
            is_random=is_random,
            has_custom_backward=run.has_custom_backward,
            sizes=self._state.search(f"{step.stage} check", Plan()),
            is_new=profile.schedule.is_new(run.outcomes),
        )
        with forced_eager() if runner.is_eager else nullcontext():
            finding = check.run()
        # Keep the earlier rule of a value that was zero on these rows, or was not there.
        rules = Rules(dict(finding.rules.by_path), set(finding.rules.unexplained))
        rules.adopt(profile.rules)
        profile.rules = rules
        profile.inexact_size = size if known or finding.caveat else None
        passed = finding.caveat is None
        profile.schedule.record(run.outcomes, passed=passed, is_independent=finding.is_independent)
        return finding._replace(rules=rules)

    def _merge(
        self, run: MicroBatchRun, finding: Finding, rule: Rule | None, caveats: list[Caveat]
    ) -> Completed | Caveat:
        step, rules = self._attempt.step, finding.rules
        if rule is not None:
            rules = replace(rules, by_path={**rules.by_path, LOSS: rule})
        merge = Merge(run.outcomes, rules, is_prediction=step.stage == "predict")
        caveats += check_merged_values(step.stage, merge, rules, run.changes, finding.mixing)
        if run.stored:
            level = Level.INEXACT if step.runs_backward else Level.ESTIMATE
            reason = f"{min(run.stored)} holds the last micro-batch's rows only, as no more fit"
            caveats.append(Caveat(level, reason))
        if rejection := self._reject(caveats):
            return rejection
        values = merge.values
        is_finite = [bool(as_tensor(loss.value).isfinite().all()) for loss in run.losses]
        if is_finite and not any(is_finite) and any(c.level >= Level.UNVERIFIED for c in caveats):
            return Caveat(Level.INEXACT, "the loss is not finite on any micro-batch")
        if not any(caveat.level >= self._refused for caveat in caveats):
            self._profile.split_caveat = None
        redo({name: replace(run.changes[name], new=new) for name, new in values["state"].items()})
        redo(run.stored)
        logs = values["logs"].items()
        step.sync.before_logs()
        step.logs.send({key: run.logs[key].replaced(v["value"], v["rows"]) for key, v in logs})
        output = _with_loss(values) if step.stage == "train" else values["output"]
        how = weighting(rule, run.losses) if rule and run.losses else None
        split = Split(tuple(part.rows for part in self._parts), how)
        return Completed(output, None, split, tuple(dict.fromkeys(caveats)))

    def _run_hooks(self, completed: Completed) -> Completed:
        attempt, has_run_hooks = self._attempt, self._attempt.transaction.has_run_hooks
        loss = attempt.step.loss(completed.output)
        if loss is not None:
            # It has no graph, but lets a hook do to it what it would do to a real loss.
            loss = loss.detach().requires_grad_().clone()
        scaled = attempt.run_hooks(loss)
        if has_run_hooks:
            attempt.transaction.redo_hooks()
        is_edited = any(
            version_of(each) or has_gradient_hook(each)
            for each in (loss, scaled)
            if each is not None
        )
        caveats = completed.caveats + (_EDITED_LOSS,) * is_edited
        return completed._replace(loss=scaled, caveats=caveats)


def _with_loss(values: dict[str, Any]) -> Mapping[str, Any] | Tensor | None:
    """The merged output, with the loss that the gradient belongs to."""
    output, loss = values["output"], values["loss"]
    return {**output, "loss": loss} if isinstance(output, Mapping) else loss
