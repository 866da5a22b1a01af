"""One attempt with micro-batches: checks the split, accumulates the gradient, merges the rest."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_memguard._compat.modules import is_uninitialised
from lightning_memguard._compat.tensors import has_gradient_hook, is_custom_function
from lightning_memguard.containers import Path, map_leaves
from lightning_memguard.recovery.gradients.batch_gradient import BatchGradient
from lightning_memguard.recovery.gradients.ledgers import nodes_behind
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.result import Caveat, Completed, Level, Refusal, Split, Weighting
from lightning_memguard.recovery.sizes import SizeSearch
from lightning_memguard.recovery.splitting.check import SplitCheck, SplitVerdict
from lightning_memguard.recovery.splitting.forward_trace import HOOK_CAVEAT
from lightning_memguard.recovery.splitting.merging import Merge, Outcome, describe
from lightning_memguard.recovery.splitting.metrics import MetricResult
from lightning_memguard.recovery.splitting.micro_batch import MicroBatch
from lightning_memguard.recovery.splitting.operators import OperatorTrace
from lightning_memguard.recovery.splitting.passes import MetricNeededNow, Passes
from lightning_memguard.recovery.splitting.rules import SAME, Rule, RunningWeights, are_close
from lightning_memguard.snapshot.observer import SideEffect
from lightning_memguard.snapshot.randomness import RandomState, has_cudnn_dropout

Context = Callable[[], AbstractContextManager[object]]

_DROPOUT = Caveat(Level.DROPOUT, "the step uses dropout, and micro-batches draw new masks")
_TWO_DRAWS = Caveat(
    Level.OTHER_DRAWS, "some parameters have their gradient from the failed attempt's dropout masks"
)


class Verdicts:
    """What the checks of one step have found.

    Attributes:
        general: The verdicts that hold for other batches too, by their rows and their parts'.
        with_gradients: The code paths whose gradients have been compared.
        rules: Those that values have followed where the whole batch could not be compared.
        sizes: What fits in a dry run.
    """

    def __init__(self) -> None:
        self.general: dict[object, SplitVerdict] = {}
        self.with_gradients: set[int] = set()
        self.rules: dict[Path, set[Rule | None]] = {}
        self.sizes = SizeSearch()


@dataclass
class SplitRun:
    """Raises ``Refusal`` if the split may not be used.

    Attributes:
        around_forward: What the plan puts around each forward pass, with or without ``autocast``.
        offloading: Lets operators use overflow memory. The check and the merge run in it.
        undo: Puts back all that the passes have changed.
    """

    passes: Passes
    gradient: BatchGradient
    verdicts: Verdicts
    whole: MicroBatch
    parts: Sequence[MicroBatch]
    plan: Plan
    around_forward: Callable[..., AbstractContextManager[object]]
    offloading: Context
    undo: Callable[[], None]

    def run(self) -> Completed:
        """The merged output. The gradient is left apart, and the loop's hooks have yet to run."""
        passes, step = self.passes, self.passes.step
        if step.runs_backward and any(map(has_gradient_hook, passes.parameters)):
            passes.note(HOOK_CAVEAT)
        if step.backward_hook is not None and step.backward_hook.endswith(".backward"):
            passes.note(Caveat(Level.UNVERIFIED, f"each micro-batch runs {step.backward_hook}"))
        if step.backward_hook is not None:
            passes.doubt(f"{step.backward_hook} runs between the forward and the backward pass")
        if any(map(is_uninitialised, step.module.modules())):
            # In a dry run it would get equal draws for its weights.
            with torch.no_grad():
                passes.run(self.parts[0], self.around_forward(), OperatorTrace())
            self.undo()
        random = RandomState(step.device, only_torch=True)
        try:
            return self._run(random)
        except MetricNeededNow:
            if not passes.is_last_resort:
                raise
        passes.holds_metrics = False
        self._restart(random)
        return self._run(random)

    def _run(self, random: RandomState) -> Completed:
        passes, step, verdicts = self.passes, self.passes.step, self.verdicts
        check = SplitCheck(passes, self.around_forward, verdicts.sizes, self.undo)
        sizes = frozenset(part.rows for part in self.parts)
        key = self.whole.rows, sizes, passes.is_last_resort, passes.holds_metrics
        known = verdicts.general.get(key)
        if known is not None and known.cost < self.whole.cost:
            known = None
        verdict = known or self._compare(check)
        done = self._accumulate(verdict)
        is_covered = known is None or done.is_covered_by(known)
        if not is_covered or done.unchecked is not None:
            # Dry runs start from the batch's first state.
            if done.effects:
                self._restart(random)
            rule = verdict.loss_rule
            verdict = verdict if is_covered else self._compare(check)
            if done.unchecked is not None or (verdict.needs_gradients and not is_covered):
                with self.offloading():
                    check.compare_gradients(done.unchecked or self.whole, verdict.loss_rule)
            if done.effects or verdict.loss_rule != rule:
                self._restart(random)
                done = self._accumulate(verdict)
            elif not is_covered:
                done = done._replace(merge=self._merge(done.outcomes, verdict))
        if not verdict.is_whole and (paths := _unconfirmed(done, verdict)):
            if done.effects:
                self._restart(random)
            self._confirm_rules(paths, verdict, check)
            if done.effects:
                done = self._accumulate(verdict)
            else:
                done = done._replace(merge=self._merge(done.outcomes, verdict))
        self._judge(done, verdict, check, random)
        verdicts.with_gradients |= done.code_paths
        if verdict.is_general and len(done.code_paths) == 1:
            if known is not None and known.rules == verdict.rules:
                verdict.code_paths |= known.code_paths
                verdict.cost = known.cost
            verdict.code_paths |= done.code_paths
            verdicts.general[key] = verdict
        with self.offloading():
            output = self._finish(done.outcomes[0], done.merge.values, verdict)
        rows = tuple(part.rows for part in self.parts)
        weighting = _weighting(verdict.loss_rule, done.outcomes) if step.runs_backward else None
        split = Split(rows, self.parts[0].cost, weighting)
        return Completed(self.plan, output, split=split, caveats=tuple(passes.caveats))

    def _confirm_rules(self, paths: list[Path], verdict: SplitVerdict, check: SplitCheck) -> None:
        """Keep a rule only if all rows so far have followed it. Rows that tie follow any."""
        with self.offloading():
            found = check.rules_on_all_rows(self.whole, paths)
        for path in paths:
            seen = self.verdicts.rules.setdefault(path, set())
            seen |= {verdict.rules.pop(path), *found[path]} - {SAME}
            if len(seen) == 1 and (rule := next(iter(seen))) is not None:
                verdict.rules[path] = rule

    def _judge(
        self, done: "_Accumulated", verdict: SplitVerdict, check: SplitCheck, random: RandomState
    ) -> None:
        """What the real passes show against the split."""
        passes = self.passes
        for caveat in verdict.caveats:
            passes.note(caveat)
        for effect in done.effects:
            passes.note_effect(effect)
        for path in done.merge.differing:
            reason = f"{describe(path)} is no sum or mean over the rows"
            check.note_difference(verdict, path, Caveat(Level.DIFFERENT, reason))
        if not verdict.is_whole and len({each.instructions for each in done.outcomes}) > 1:
            reason = "micro-batches take different branches, and the whole batch does not fit"
            passes.note(Caveat(Level.UNVERIFIED, reason))
        if random.has_moved() or has_cudnn_dropout(passes.step.module):
            passes.note(_DROPOUT)
            if self.gradient.received:
                passes.note(_TWO_DRAWS)

    def _compare(self, check: SplitCheck) -> SplitVerdict:
        with self.offloading():
            verdict = check.compare(self.whole, self.parts)
        verdict.caveats = tuple(self.passes.caveats)
        return verdict

    def _merge(self, outcomes: Sequence[Outcome], verdict: SplitVerdict) -> Merge:
        with self.offloading():
            return Merge(outcomes, verdict.rules)

    def _restart(self, random: RandomState) -> None:
        self.gradient.restart()
        self.undo()
        random.restore()

    def _accumulate(self, verdict: SplitVerdict) -> "_Accumulated":
        """Each micro-batch's forward and backward pass."""
        passes, step, gradient = self.passes, self.passes.step, self.gradient
        weights, unchecked = RunningWeights(self.whole.size), None
        outcomes: list[Outcome] = []
        left_out: set[int] = set()
        reached: set[int] = set()
        for part in self.parts:
            output, outcome = passes.run(part, self.around_forward())
            loss = step.loss(output)
            del output  # It holds memory that the backward pass needs.
            outcomes.append(outcome)
            if loss is None or outcome.loss is None:
                continue
            weight, factor = weights.weigh(verdict.loss_rule, outcome.loss)
            is_new = (
                weight and not unchecked and outcome.code_path not in self.verdicts.with_gradients
            )
            if is_new and (verdict.needs_gradients or _has_custom_backward(loss)):
                unchecked = part if len(part.split(2)) > 1 else self.whole
            gradient.rescale(factor)
            if weight and loss.requires_grad:
                gradient.backward(
                    step.prepare_loss(loss, hooks=False), weight * self.plan.loss_scale
                )
                reached |= outcome.parameters
            else:  # A mean over no targets is NaN, and so may its gradient be.
                left_out |= outcome.parameters
            del loss
        gradient.rescale(weights.last_factor() / self.plan.loss_scale)
        if left_out - reached:
            reason = "some parameters are reached only by rows without targets"
            passes.note(Caveat(Level.UNVERIFIED, reason))
        merge = self._merge(outcomes, verdict)
        return _Accumulated(outcomes, merge, passes.observer.effects(), unchecked)

    def _finish(self, first: Outcome, values: dict[str, Any], verdict: SplitVerdict) -> Any:
        """Call the metrics and log, in the step's order, and return the output."""
        step, results = self.passes.step, list[Any]()

        def resolve(node: Any) -> Any:
            is_held = self.passes.holds_metrics and first.metric_calls
            return map_leaves(lambda leaf: _result(leaf, results), node) if is_held else node

        def call_metrics(logs_before: float) -> None:
            for index, call in list(enumerate(first.metric_calls))[len(results) :]:
                if call.logs_before <= logs_before:
                    arguments, method = resolve(values["metrics"][index]), call.method
                    function = call.metric if method == "forward" else getattr(call.metric, method)
                    autocast = torch.autocast(step.device.type, call.autocast, bool(call.autocast))
                    with step.precision(), autocast, self.passes.observer.running():
                        results.append(function(*arguments["args"], **arguments["kwargs"]))

        omitted = {path[1] for path in verdict.omitted}
        if any(first.logs[key].is_synced for key in omitted & first.logs.keys()):
            raise Refusal("a logged value does not merge, and the other ranks wait for it")
        step.sync.before_logs()
        for index, (key, call) in enumerate(first.logs.items()):
            call_metrics(index)
            if key not in omitted and (logged := values["logs"].get(key)) is not None:
                value = resolve(logged["value"])
                value = value.detach().clone().squeeze() if isinstance(value, Tensor) else value
                step.logs.send({key: call.replaced(value, logged["rows"])})
            else:
                call.leave_out()
        call_metrics(len(first.logs))
        output = resolve(values["output"])
        if step.stage != "train":
            return output
        return {**output, "loss": values["loss"]} if isinstance(output, Mapping) else values["loss"]


class _Accumulated(NamedTuple):
    """The real passes. ``unchecked`` are rows on which gradients have yet to be compared."""

    outcomes: Sequence[Outcome]
    merge: Merge
    effects: Sequence[SideEffect]
    unchecked: MicroBatch | None

    @property
    def code_paths(self) -> set[int]:
        return {outcome.code_path for outcome in self.outcomes}

    def is_covered_by(self, verdict: SplitVerdict) -> bool:
        """If micro-batches take different paths, nothing says which the whole batch would take."""
        paths = self.code_paths
        is_known = len(paths) == 1 and paths <= verdict.code_paths
        # A number that Python has taken from a micro-batch, such as a scale for its first row.
        sizes = {each.size for each in self.outcomes}
        is_known &= len({(each.size, each.floats) for each in self.outcomes}) == len(sizes)
        return is_known and not self.effects and not self.merge.differing


def _unconfirmed(done: _Accumulated, verdict: SplitVerdict) -> list[Path]:
    """The values whose rule the few compared rows may have followed by chance, as accuracies do."""

    def is_unconfirmed(path: Path, rule: Rule) -> bool:
        if rule == SAME:
            return path in done.merge.differing
        is_opaque = not (verdict.is_general or done.outcomes[0].terms.get(path))
        return is_opaque and rule.kind in ("rows", "sum") and path[-1] not in ("loss", "rows")

    return [path for path, rule in verdict.rules.items() if is_unconfirmed(path, rule)]


def _has_custom_backward(loss: Tensor) -> bool:
    return any(map(is_custom_function, nodes_behind([loss])))


def _result(leaf: Any, results: Sequence[Any]) -> Any:
    return leaf.among(results) if isinstance(leaf, MetricResult) else leaf


def _weighting(rule: Rule, outcomes: Sequence[Outcome]) -> Weighting:
    """How the losses were weighted, for the user."""
    if rule.kind == "sum" or rule.kind == "given":
        return rule.kind
    losses = [loss for outcome in outcomes if (loss := outcome.loss) is not None]
    return "rows" if are_close(rule.shares(losses), Rule("rows").shares(losses)) else "counted"
