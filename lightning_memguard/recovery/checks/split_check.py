"""Compares a split batch with the whole batch. Without evidence, the verdict is "unverified"."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from lightning_memguard.recovery.batches.micro_batch import Group, MicroBatch
from lightning_memguard.recovery.checks.dry_runs import DryRuns, Setting
from lightning_memguard.recovery.checks.gradients import gradients_agree
from lightning_memguard.recovery.checks.operators import HALF_TOLERANCE, OperatorTrace
from lightning_memguard.recovery.checks.repeatability import (
    TracedRun,
    check_repeatability,
    run_on_sample,
)
from lightning_memguard.recovery.checks.row_mixing import UNKNOWN, Mixing, find_mixing
from lightning_memguard.recovery.checks.terms import terms_add_up
from lightning_memguard.recovery.reductions.forward_pass import ForwardRunner
from lightning_memguard.recovery.reductions.loss_weights import LOSS_WEIGHT_REMEDY, loss_kinds
from lightning_memguard.recovery.reductions.outcomes import LOSS, Outcome, Rules, find_rules
from lightning_memguard.recovery.reductions.rules import (
    Rule,
    Sample,
    as_tensor,
    guess,
    relative_error,
)
from lightning_memguard.recovery.result import Caveat, Level
from lightning_memguard.recovery.size_search import SizeSearch

_GRADIENT_ROWS = 7
_NOT_A_MEAN = (
    "the loss of some rows together is neither the mean nor the sum of their losses apart, as "
    "with a contrastive loss, an early return, or terms that are averaged in different ways"
)


class Finding(NamedTuple):
    """What a check has found.

    Attributes:
        rules: How the step's values merge.
        caveat: Why the split is not exact, or could not be shown to be.
        mixing: How rows meet in the step's operators, if they do.
        is_independent: Whether the same operators are exact on any other batch too.
    """

    rules: Rules
    caveat: Caveat | None
    mixing: str | None = None
    is_independent: bool = False


class _Comparison(NamedTuple):
    group: Group
    together: Outcome
    apart: Sequence[Outcome]
    trace: OperatorTrace


@dataclass(frozen=True)
class SplitCheck:
    """One check, made after the micro-batches have run and before their gradient is used.

    Attributes:
        runner: Runs the step on parts of the batch.
        dry_runs: Does so without leaving a trace.
        parts: The micro-batches.
        outcomes: What they gave.
        is_comparable: Whether they ran as a dry run would, so that they need not run again.
        is_random: Whether they made random draws.
        has_custom_backward: Whether their graphs hold a custom autograd function.
        is_new: Whether they took a way through the step that no check has passed.
        sizes: What is known to fit in a dry run.
    """

    runner: ForwardRunner
    dry_runs: DryRuns
    parts: Sequence[MicroBatch]
    outcomes: Sequence[Outcome]
    is_comparable: bool
    is_random: bool
    has_custom_backward: bool
    is_new: bool
    sizes: SizeSearch

    def run(self) -> Finding:
        """Compare values first, then look at the operators, then at gradients if need be."""
        cost = self.runner.whole.cost
        may_fit = self.sizes.allowance(cost, whole_or_nothing=True) >= cost
        whole = self._compare_whole() if may_fit else None
        too_large = cost if may_fit else self.sizes.fails
        comparisons = [whole] if whole else list(self._compare_borders(too_large))
        if not comparisons or None in comparisons:
            problem = self.dry_runs.problem
            why = f"the step raised {problem}" if problem else "no rows fit together"
            reason = f"rows could not be compared together and apart, since {why}"
            return Finding(Rules(), Caveat(Level.UNVERIFIED, reason))
        compared = [comparison for comparison in comparisons if comparison is not None]
        rules = self._find_rules(compared)
        if not whole and LOSS not in rules.by_path and (group := self._telling_group()):
            compared += filter(None, [self._compare(group)])
            rules = self._find_rules(compared)
        together = compared[0].group.together
        sample = run_on_sample(self.dry_runs, together)
        mixing = self._find_mixing(compared[0], sample)
        words = mixing.describe(self.parts[0].rows, self.runner.whole.rows) if mixing else None
        if not self._losses_agree(rules, compared):
            is_telling = mixing is not None and mixing is not UNKNOWN and mixing.is_sure
            reason = words if is_telling and words else _NOT_A_MEAN
            remedy = "" if is_telling else LOSS_WEIGHT_REMEDY
            return Finding(rules, Caveat(Level.INEXACT, reason, remedy), words)
        caveat = None
        if self.is_new and self.runner.step.runs_backward:
            caveat = check_repeatability(self.runner.step.module, self.dry_runs, together, sample)
        caveat = caveat or self._check_gradients(rules, mixing, words, compared[0].trace.tolerance)
        caveat = caveat or self._find_doubt(rules, mixing, words, compared, is_whole=bool(whole))
        # A loss with no visible denominator may be a mean over tokens, once rows are padded.
        rule = rules.by_path.get(LOSS)
        knows_loss = self.outcomes[0].loss is None or (
            rule is not None and not self._is_opaque(rule)
        )
        is_independent = mixing is None and knows_loss and not self._counts_rows(rules)
        return Finding(rules, caveat, words, is_independent)

    def _counts_rows(self, rules: Rules) -> bool:
        """Whether a number on the module follows the rows. Python can read it unseen."""
        return any(
            rules.by_path.get(path, Rule("sum")).kind != "same"
            for outcome in self.outcomes
            for path in outcome.starts
            if outcome.hints.get(path) != "sum"  # A MeanMetric's state.
        )

    def _compare_whole(self) -> _Comparison | None:
        """Without gradients no activation is saved, so the whole batch usually fits."""
        if not self.runner.step.runs_backward:
            return None  # In evaluation, that is just what has failed.
        group = Group(self.runner.whole, tuple(self.parts))
        return self._compare(group, self.outcomes if self.is_comparable else None)

    def _compare_borders(self, too_large: float) -> Iterator[_Comparison | None]:
        """For each kind of border between micro-batches, the most rows around it that fit."""
        borders: dict[object, tuple[MicroBatch, MicroBatch]] = {}
        for (left, a), (right, b) in pairwise(zip(self.parts, self.outcomes, strict=True)):
            borders.setdefault(frozenset({_way_of(a), _way_of(b)}), (left, right))
        most = too_large if self.runner.step.runs_backward else self.parts[0].cost
        for left, right in borders.values():
            groups = list(left.groups_across(right))
            # Even where single rows are all that has fitted, two are worth a try.
            groups = [g for g in groups[:-1] if g.together.cost <= most] + groups[-1:]
            groups = [group for group in groups if group.together.cost < too_large]
            found = next(filter(None, map(self._compare, groups)), None)
            most = found.group.together.cost if found else most
            yield found
            if found is None:
                return

    def _compare(self, group: Group, apart: Sequence[Outcome] | None = None) -> _Comparison | None:
        together = self.dry_runs.outcome(group.together, trace := OperatorTrace())
        if together is None:
            if self.dry_runs.problem is None:
                self.sizes.failed(group.together.cost)
            return None
        self.sizes.fitted(group.together.cost, whole=group.together is self.runner.whole)
        if apart is None or self.dry_runs.setting != Setting(grad=False, autocast=False):
            found = [self.dry_runs.outcome(part) for part in group.apart]
            if any(outcome is None for outcome in found):
                return None
            apart = [outcome for outcome in found if outcome is not None]
        return _Comparison(group, together, apart, trace)

    def _find_rules(self, comparisons: Sequence[_Comparison]) -> Rules:
        rules, kinds = Rules(), loss_kinds(self.runner.loss_weight)
        for _, together, apart, trace in comparisons:
            found = find_rules(together, apart, trace.tolerance, kinds)
            rules.adopt(found)
            rules.unexplained |= found.unexplained
        return rules

    def _losses_agree(self, rules: Rules, comparisons: Sequence[_Comparison]) -> bool:
        rule = rules.by_path.get(LOSS)
        for _, together, apart, trace in comparisons:
            parts = [outcome.loss for outcome in apart if outcome.loss is not None]
            if together.loss is None or not parts:
                if parts or together.loss is not None:
                    return False
                continue
            expected = as_tensor(together.loss.value)
            if rule is None:
                continue
            if (
                expected.isfinite().all()
                and relative_error(rule, expected, parts) > trace.tolerance
            ):
                return False
            if not terms_add_up(rule, together.loss, parts, trace.tolerance):
                return False
        return LOSS not in rules.unexplained

    def _find_mixing(
        self, comparison: _Comparison, sample: TracedRun[OperatorTrace]
    ) -> Mixing | None:
        large, mixing = comparison.group.together, UNKNOWN
        micro_batch = TracedRun(self.dry_runs, comparison.group.apart[0], OperatorTrace())
        # The sample is cheap, but may take a shortcut, as where none of its rows is padded.
        for small in (sample, micro_batch):
            if small.part.cost < large.cost and small.outcome:
                ratio, anywhere = large.size / small.part.size, self.has_custom_backward
                found = find_mixing(comparison.trace, small.trace, ratio, anywhere=anywhere)
                if found is None:
                    return None
                if (mixing := found) is not UNKNOWN:
                    break
        return mixing

    def _check_gradients(
        self, rules: Rules, mixing: Mixing | None, words: str | None, tolerance: float
    ) -> Caveat | None:
        is_needed = self.has_custom_backward or (mixing is not None and mixing.is_sure)
        # Equal values say little about gradients where some of them are cut off from the graph.
        is_wanted = mixing or any(outcome.fingerprint.cuts_graph for outcome in self.outcomes)
        if not self.runner.step.runs_backward or not (is_needed or (is_wanted and self.is_new)):
            return None
        group, rule, agree = self._telling_group(), rules.by_path.get(LOSS), None
        if rule is None and (losses := [o.loss for o in self.outcomes if o.loss is not None]):
            rule = guess(losses)
        if group is not None and rule is not None:
            agree = gradients_agree(self.runner, self.dry_runs, group, rule, tolerance)
        cause = words if mixing and mixing.is_sure else None
        if agree is False:
            reason = cause or "the gradient of some rows together differs from their gradient apart"
            return Caveat(Level.INEXACT, reason)
        if agree is None:
            used = "a custom autograd function" if self.has_custom_backward else "a detached value"
            cause = words or f"the step uses {used}"
            return Caveat(Level.UNVERIFIED, f"{cause}, and its gradients could not be compared")
        return None

    def _telling_group(self) -> Group | None:
        """A few rows of the first micro-batch whose loss is neither zero nor NaN."""
        index = next((i for i, outcome in enumerate(self.outcomes) if not _way_of(outcome)[1]), 0)
        rows = self.parts[index].sample(_GRADIENT_ROWS)
        if len(halves := rows.split(2)) > 1:
            return Group(rows, tuple(halves))
        left = min(index, len(self.parts) - 2)
        return next(reversed(list(self.parts[left].groups_across(self.parts[left + 1]))), None)

    def _find_doubt(
        self,
        rules: Rules,
        mixing: Mixing | None,
        words: str | None,
        comparisons: Sequence[_Comparison],
        *,
        is_whole: bool,
    ) -> Caveat | None:
        """Why values that agree are not evidence enough."""
        rule = rules.by_path.get(LOSS)
        losses = [outcome.loss for outcome in self.outcomes if outcome.loss is not None]
        seen = frozenset().union(
            *(o.fingerprint.functions for c in comparisons for o in (c.together, *c.apart))
        )
        unseen = {name for o in self.outcomes for name in o.fingerprint.functions} - seen
        remedy = ""
        if mixing is not None and mixing.is_sure and not is_whole:
            reason = f"{words}, and the whole batch does not fit to compare with"
        elif mixing is not None and comparisons[0].trace.tolerance == HALF_TOLERANCE:
            reason = f"{words}, and half precision would hide a small difference"
        elif self.is_random and unseen:
            reason = f"the step calls {min(unseen)} by chance, and did not when it was checked"
        elif (
            not is_whole
            and rule is None
            and not all(_way_of(outcome)[1] for outcome in self.outcomes)
            and losses
        ):
            reason = "the loss was zero or not finite on the rows that could be compared"
        elif rule is not None and self._is_opaque(rule) and (not is_whole or _are_alike(losses)):
            reason = "the loss's denominator cannot be seen, and may be a count of tokens, not rows"
            remedy = LOSS_WEIGHT_REMEDY
        else:
            return None
        return Caveat(Level.UNVERIFIED, reason, remedy)

    def _is_opaque(self, rule: Rule) -> bool:
        return rule.kind == "rows" and self.runner.loss_weight is None


def _way_of(outcome: Outcome) -> tuple[int, bool, bool]:
    """A pass's operators, whether its loss tells nothing, and whether a count may be floored."""
    if (loss := outcome.loss) is None:
        return outcome.fingerprint.path, False, False
    tells_nothing = loss.is_zero or not as_tensor(loss.value).isfinite().all()
    return outcome.fingerprint.path, tells_nothing, any(term.may_be_floor for term in loss.terms)


def _are_alike(losses: Sequence[Sample]) -> bool:
    """Equal losses fit any weights."""
    return relative_error(Rule("same"), as_tensor(losses[0].value), losses) < 1e-3
