"""Compares rows together and apart in dry runs, to learn whether and how their results merge."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_memguard._compat.modules import uses_batch_statistics
from lightning_memguard._compat.precision import without_tf32
from lightning_memguard.containers import Path, leaves
from lightning_memguard.recovery.errors import can_retry, detach_traceback, release_memory
from lightning_memguard.recovery.gradients.ledgers import intercepting
from lightning_memguard.recovery.result import Caveat, Level, UnknownCode
from lightning_memguard.recovery.sizes import SizeSearch
from lightning_memguard.recovery.splitting.merging import LOSS, Outcome, Rules, RuleSearch, describe
from lightning_memguard.recovery.splitting.micro_batch import MicroBatch
from lightning_memguard.recovery.splitting.operators import EqualDraws, OperatorTrace
from lightning_memguard.recovery.splitting.passes import Passes
from lightning_memguard.recovery.splitting.row_mixing import (
    READ,
    Certainty,
    Mixing,
    find_mixing,
    is_aligned,
    surest,
)
from lightning_memguard.recovery.splitting.rules import (
    HALF_TOLERANCE,
    TOLERANCES,
    Rule,
    as_tensor,
    gap,
)
from lightning_memguard.snapshot.observer import SideEffect
from lightning_memguard.snapshot.randomness import RandomState

Result = TypeVar("Result")

LOSS_WEIGHT_REMEDY = "If the loss is a mean over something, pass its count as loss_weight."
_GRADIENT_ROWS = 5
_LOGGED_VALUES = frozenset({"callback_metrics", "logged_metrics", "progress_bar_metrics"})
_SEEDING = frozenset({"manual_seed", "seed_everything", "set_rng_state", "fork_rng"})
# Gradients carry more rounding than values, and a tiny one carries that of its larger terms.
_SLACK, _SMALLEST_SHARE = 10, 1e-2


@dataclass
class SplitVerdict:
    """What a check has found. It raises ``Refusal`` for what the options do not allow.

    Attributes:
        omitted: The logged values that do not merge.
        is_general: Whether it holds for any batch whose micro-batches take one of ``code_paths``.
            Otherwise the next batch is compared again.
        cost: The batch's. A larger one is compared again, since the step may branch on sizes.
        needs_gradients: Whether equal values say too little about the gradients.
        is_whole: Whether the whole batch was compared, and not only some of its rows.
    """

    rules: Rules
    cost: float
    omitted: set[Path] = field(default_factory=set)
    is_general: bool = False
    needs_gradients: bool = False
    is_whole: bool = False
    code_paths: set[int] = field(default_factory=set)
    caveats: tuple[Caveat, ...] = ()

    @property
    def loss_rule(self) -> Rule:
        """How the micro-batches' losses are weighted."""
        return self.rules.get(LOSS, Rule("rows"))


class SplitCheck:
    """Dry runs are as alike as can be: in full precision, with equal draws, from the same state.

    Args:
        around_forward: What the plan puts around a real forward pass.
        sizes: What is known to fit in a dry run.
        undo: Puts back all that a pass has changed.
    """

    def __init__(
        self,
        passes: Passes,
        around_forward: Callable[..., AbstractContextManager[object]],
        sizes: SizeSearch,
        undo: Callable[[], None],
    ) -> None:
        self._passes, self._step, self._around_forward = passes, passes.step, around_forward
        self._sizes, self._undo, self._draws = sizes, undo, EqualDraws()
        self._effects: list[SideEffect] = []
        self._tolerance = TOLERANCES[torch.float32]
        # Some steps raise without their gradients, or without autocast.
        grads = (False, True) if self._step.stage == "train" else (torch.is_grad_enabled(),)
        self._settings = list(product(grads, (False, True)))

    def compare(self, whole: MicroBatch, parts: Sequence[MicroBatch]) -> SplitVerdict:
        """Check a split. Raises the out-of-memory error if its micro-batches do not fit."""
        passes, trace = self._passes, OperatorTrace()
        together, reference = self._run_most_rows(whole, trace)
        is_whole = reference is not None and together is whole
        if reference is None:
            passes.note(Caveat(Level.UNVERIFIED, "no two rows fit together to be compared"))
        elif not is_whole:
            passes.doubt("the whole batch does not fit to be compared")
            fitting = together.within(parts[0].cost)
            parts = fitting if len(fitting) > 1 else together.split(2)
        small = OperatorTrace()
        apart = self._run(parts, small, must_fit=True)
        assert apart is not None
        self._tolerance = max(trace.tolerance, small.tolerance)
        is_random = self._judge_effects(small, parts[0], apart[0])
        search = RuleSearch(reference, apart, self._tolerance, passes.options.loss_weight)
        verdict = SplitVerdict(search.rules, whole.cost, is_whole=is_whole)
        mixings = {} if reference is None else self._find_mixing(together, trace, parts[0], small)
        if any(outcome.leaves_torch for outcome in apart):
            mixings[()] = surest([mixings.get(()), READ]) or READ
        for path in search.differing:
            mixing = surest([mixings.get(path), mixings.get(())])
            self._judge_difference(verdict, path, mixing, is_random=is_random)
        for path, mixing in mixings.items():
            if path not in search.differing:
                self._judge_mixing(verdict, path, mixing)
        if reference is not None:
            doubt = self._find_doubt(reference, apart, verdict, mixings)
            if trace.divisions > reference.divisions:
                doubt = "the step divides by a number inside a fused or scripted function"
            doubt = doubt or _python_doubt(together, parts[0], reference, verdict.rules)
            if doubt and not self._step.runs_backward:
                passes.doubt(doubt)  # To compare each batch would cost more than to run it whole.
            verdict.is_general = doubt is None and not self._effects and not verdict.omitted
        return verdict

    def _run_most_rows(
        self, whole: MicroBatch, trace: OperatorTrace
    ) -> tuple[MicroBatch, Outcome | None]:
        """The whole batch, or else the largest head of it that fits and can be halved."""
        rows, most = whole, math.inf
        if self._sizes.max_cost(whole.cost, whole_or_nothing=True) < whole.cost:
            most = self._sizes.fails
        while len(halves := rows.split(2)) > 1:
            if rows.cost < most:
                if found := self._run([rows], trace):
                    self._sizes.fitted(rows.cost, whole=rows is whole)
                    return rows, found[0]
                self._sizes.failed(rows.cost)
            rows = halves[0].head(2) if len(halves[0].split(2)) == 1 else halves[0]
        return rows, None

    def rules_on_all_rows(
        self, whole: MicroBatch, paths: Sequence[Path]
    ) -> dict[Path, set[Rule | None]]:
        """The rules that each value follows, on a few rows at a time. ``None`` stands for none."""
        found: dict[Path, set[Rule | None]] = {path: set() for path in paths}
        for rows in whole.within(self._sizes.fits):
            with suppress(Exception):  # The step may raise on single rows.
                together = self._run([rows]) if len(smallest := rows.within(0)) > 1 else None
                if together and (apart := self._run(smallest)):
                    rules = RuleSearch(together[0], apart, self._tolerance, None).rules
                    for path in paths:
                        found[path].add(rules.get(path))
        return found

    def _find_mixing(
        self, together: MicroBatch, trace: OperatorTrace, first: MicroBatch, small: OperatorTrace
    ) -> dict[Path, Mixing]:
        found = find_mixing(trace, small, together.size / first.size)
        # A micro-batch may take a shortcut, as where none of its rows is padded or it has one row.
        head, other = together.head(max(2, int(together.size) - 1)), OperatorTrace()
        if not is_aligned(found) and head.cost < together.cost and self._run([head], other):
            return find_mixing(trace, other, together.size / head.size)
        return found

    def _judge_effects(self, trace: OperatorTrace, first: MicroBatch, outcome: Outcome) -> bool:
        """Returns whether the step makes draws that cannot be made equal."""
        passes, effects = self._passes, self._effects
        if self._draws.other_draw:
            passes.note(Caveat(Level.OTHER_DRAWS, f"the step draws with {self._draws.other_draw}"))
        if not _LOGGED_VALUES.isdisjoint(names := passes.observer.names()):
            passes.doubt("the step reads logged values")
        if not _SEEDING.isdisjoint(names):
            passes.note(Caveat(Level.OTHER_DRAWS, "the step seeds a random generator"))
        results = [LOSS] if self._step.stage == "train" else list(trace.results)
        for effect in effects:
            if (
                effect.kind == "state"
                and effect.change
                and trace.depends_on(results, [effect.change.old])
            ):
                passes.note(
                    Caveat(Level.DIFFERENT, f"the step {effect.words}, and computes with it")
                )
            passes.note_effect(effect)
        is_random = any(effect.kind == "draw" for effect in effects)
        # A number in Python or an iterator shows only in the result of a second run.
        state = next((each for each in effects if each.kind in ("state", "unsaved")), None)
        if state and outcome.loss and not is_random and (twice := self._run([first, first])):
            a, b = (as_tensor(each.values["loss"]) for each in twice)
            if gap(a, b) > self._tolerance:
                passes.note(Caveat(Level.DIFFERENT, f"the step {state.words}, and its loss moves"))
        return is_random

    def _judge_difference(
        self, verdict: SplitVerdict, path: Path, mixing: Mixing | None, *, is_random: bool
    ) -> None:
        is_sure = mixing is not None and mixing.certainty is Certainty.SURE
        reason, remedy = f"{describe(path)} is no sum or mean over the rows", ""
        if mixing is not None and is_sure:
            reason = f"{describe(path)} depends on all rows: {mixing.reason}"
        elif path == LOSS:
            remedy = LOSS_WEIGHT_REMEDY
        level = Level.UNVERIFIED if is_random and not is_sure else Level.DIFFERENT
        self.note_difference(verdict, path, Caveat(level, reason, remedy))

    def note_difference(self, verdict: SplitVerdict, path: Path, caveat: Caveat) -> None:
        """In training a logged value is left out, since no later step depends on it."""
        if self._step.stage == "train" and path[0] == "logs" and len(path) > 1:
            verdict.omitted.add(path[:2])
            caveat = Caveat(Level.OMITTED_LOG, caveat.reason)
        self._passes.note(caveat)

    def _judge_mixing(self, verdict: SplitVerdict, path: Path, mixing: Mixing) -> None:
        """Rows meet, although the values agree."""
        is_sure = mixing.certainty is Certainty.SURE
        is_blind = not verdict.is_whole or self._tolerance == HALF_TOLERANCE
        if is_sure and path:
            reason = f"{describe(path)} depends on all rows: {mixing.reason}"
            self.note_difference(verdict, path, Caveat(Level.UNVERIFIED, reason))
        elif mixing.certainty is Certainty.STEERED and not verdict.is_whole:
            self._passes.note(Caveat(Level.UNVERIFIED, mixing.reason))
        elif is_blind:
            self._passes.doubt(f"{mixing.reason}, and half precision would hide a difference")
        if path in ((), LOSS) and mixing.certainty > Certainty.LOGGED:
            verdict.needs_gradients = True

    def _find_doubt(
        self,
        reference: Outcome,
        apart: Sequence[Outcome],
        verdict: SplitVerdict,
        mixings: dict[Path, Mixing],
    ) -> str | None:
        """Why another batch with the same code path might not agree."""
        doubt = mixing.reason if (mixing := surest(mixings.values())) else None
        if any(outcome.instructions != reference.instructions for outcome in apart):
            doubt = "the step takes another branch on fewer rows"
            self._passes.doubt(doubt)
        if (loss := reference.loss) is not None:
            # In a sum, a term that does not depend on the rows would count once a micro-batch.
            verdict.needs_gradients |= verdict.loss_rule.kind == "sum" or not loss.terms
            if not as_tensor(loss.value).isfinite().all():
                doubt = "the loss is not finite"
                self._passes.doubt(doubt)
            if not loss.terms and self._passes.options.loss_weight is None:
                doubt = "the loss's denominator cannot be seen"
        for path, rule in verdict.rules.items():
            lengths = {len(each.terms.get(path, ())) for each in (reference, *apart)}
            if rule.kind != "concat" and len(lengths) > 1:
                doubt = doubt or f"{describe(path)} is computed in other ways on fewer rows"
        return doubt

    def compare_gradients(self, rows: MicroBatch, rule: Rule) -> None:
        """Compare the gradient of a few rows together and apart. No ``.grad`` is touched."""
        self._settings = [(True, autocast) for _, autocast in self._settings]
        for count in (_GRADIENT_ROWS, 3, 2):
            head = rows.head(count)
            halves = head.split(2)
            together = self._project([head], rule, None) if len(halves) > 1 else None
            if together and together[0] and (apart := self._project(halves, rule, together[0])):
                break
        else:
            reason = "the step's gradient needs comparing, and no two rows fit together"
            return self._passes.note(Caveat(Level.UNVERIFIED, reason))
        sizes = {index: float(sums.abs().max()) for index, sums in together[1].items()}
        floor = _SMALLEST_SHARE * max(sizes.values(), default=0.0)
        for index in together[1].keys() | apart[1].keys():
            error = torch.as_tensor(together[1].get(index, 0.0) - apart[1].get(index, 0.0))
            if not error.abs().max() <= _SLACK * self._tolerance * max(sizes.get(index, 0), floor):
                reason = "the gradient of some rows together differs from their gradient apart"
                return self._passes.note(Caveat(Level.DIFFERENT, reason))
        return None

    def _project(
        self, parts: Sequence[MicroBatch], rule: Rule, total: float | None
    ) -> tuple[float, dict[int, Tensor]] | None:
        """The parts' count, and strided sums of each parameter's weighted gradient."""
        passes, step = self._passes, self._step

        def run(
            around: Callable[[], AbstractContextManager[object]],
        ) -> tuple[float, dict[int, Tensor]]:
            counted, sums = 0.0, dict[int, Tensor]()

            def take(index: int, gradient: Tensor) -> bool:
                sums[index] = sums.get(index, 0.0) + _strided_sums(gradient)
                return False

            for part in parts:
                output, outcome = passes.run(part, around())
                loss, count = step.loss(output), rule.count(outcome.loss) if outcome.loss else 0
                counted += count
                if loss is not None and count and loss.requires_grad:
                    weight = 1.0 if total is None or rule.kind == "sum" else count / total
                    indices = range(len(passes.parameters))
                    with intercepting(passes.parameters, indices, take), step.sync.no_collectives():
                        step.backward(loss * weight)
            return counted, sums

        return self._dry(run)

    def _run(
        self,
        parts: Sequence[MicroBatch],
        trace: OperatorTrace | None = None,
        must_fit: bool = False,
    ) -> list[Outcome] | None:
        """The parts one after the other, the first with a trace."""

        def run(around: Callable[[], AbstractContextManager[object]]) -> list[Outcome]:
            operators = trace or OperatorTrace()
            operators.clear()
            first = self._passes.run(parts[0], around(), operators)[1]
            return [first, *(self._passes.run(part, around())[1] for part in parts[1:])]

        return self._dry(run, must_fit=must_fit)

    def _dry(
        self,
        run: Callable[[Callable[[], AbstractContextManager[object]]], Result],
        must_fit: bool = False,
    ) -> Result | None:
        """Call a function that runs the step, and undo it. ``None`` if memory runs out."""
        step, random = self._step, RandomState(self._step.device, only_torch=True)
        while True:
            grad, autocast = self._settings[0]
            undo = self._undo
            try:
                with self._conditions(grad=grad):
                    result = run(partial(self._around_forward, autocast=autocast))
                self._effects += self._passes.observer.effects()
                return result
            except UnknownCode:
                if grad or len(self._settings) <= 2:
                    raise
                self._settings = self._settings[-2:]  # It may branch on `requires_grad`.
            except Exception as error:
                if can_retry(error) and not must_fit:
                    detach_traceback(error)
                    break
                if can_retry(error):
                    undo = _leave_to_rollback
                if can_retry(error) or len(self._settings) == 1 or step.sync.is_refusal(error):
                    raise
                del self._settings[0]
            finally:
                undo()
                random.restore()
        release_memory(step.device, collect=lambda: False)
        return None

    @contextmanager
    def _conditions(self, *, grad: bool) -> Iterator[None]:
        step = self._step
        with ExitStack() as stack:
            # Under inference mode, operators that are made of others would arrive whole.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad))
            stack.enter_context(without_tf32(step.device))
            stack.enter_context(self._draws.applied())
            # BatchNorm has a caveat of its own, and would hide how the loss behind it is weighted.
            for layer in filter(uses_batch_statistics, step.module.modules()):
                stack.callback(vars(layer).update, training=layer.training)
                vars(layer)["training"] = False
            yield


def _leave_to_rollback() -> None:
    """The attempt has failed. Its rollback spares the counter of an error raised by hand."""


def _python_doubt(
    whole: MicroBatch, part: MicroBatch, outcome: Outcome, rules: Rules
) -> str | None:
    """What a step does with rows of Python or NumPy values cannot be followed."""
    sums = [path for path, rule in rules.items() if rule.kind == "sum" and path[-1] != "rows"]
    # Names and ids are passed along as a rule, unless something is counted without torch.
    counts_text = any(not outcome.terms.get(path) for path in sums)

    def size(leaf: object) -> int:
        if isinstance(leaf, np.ndarray):
            return leaf.size
        return isinstance(leaf, int | float) or (counts_text and isinstance(leaf, str))

    sizes = {sum(size(leaf) for _, leaf in leaves(each.data())) for each in (whole, part)}
    return "the batch has rows of Python or NumPy values" if len(sizes) > 1 else None


def _strided_sums(gradient: Tensor) -> Tensor:
    """Every element counts towards one of a few sums, which stand for the gradient."""
    gradient = gradient.detach()
    dense = torch.sparse.sum(gradient, 0).to_dense() if gradient.is_sparse else gradient
    values = (dense.real if dense.is_complex() else dense).flatten()
    width = min(len(values), 4093)  # A prime, so that no row or column of a matrix sums to zero.
    whole = len(values) // max(width, 1) * width
    sums = values[:whole].view(-1, max(width, 1)).sum(0).cpu().double()
    sums[: len(values) - whole] += values[whole:].cpu()
    return sums
