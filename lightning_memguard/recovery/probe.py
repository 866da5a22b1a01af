"""Runs a few rows together and apart, to find out whether and how a step can be split."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_memguard._compat.loops import without_autocast
from lightning_memguard._compat.modules import uses_batch_statistics
from lightning_memguard.recovery.batches.micro_batch import MicroBatch
from lightning_memguard.recovery.batches.tree import Path, leaves
from lightning_memguard.recovery.errors import describe
from lightning_memguard.recovery.gradients.collectives import CollectiveError
from lightning_memguard.recovery.reductions.forward_pass import StepFunction, dry_run
from lightning_memguard.recovery.reductions.loss_weights import structural_flaw
from lightning_memguard.recovery.reductions.outcomes import LOSS, Outcome, Rules, learn
from lightning_memguard.recovery.reductions.rules import Kind, Sample, as_tensor, is_numeric
from lightning_memguard.recovery.rollback.changes import Changes
from lightning_memguard.recovery.rollback.randomness import RandomState, SameDraws
from lightning_memguard.recovery.run import Run
from lightning_memguard.recovery.stage import Profile, Stage

# Odd, so that the halves break up rows that belong together in pairs or fours.
_ROWS, _FEW_ROWS = 5, 3
_SAMPLES = 4
_HALF_PRECISION = 2e-2
NOT_A_MEAN = (
    "the loss of some rows together is neither the mean nor the sum of their losses apart, as with "
    "a contrastive loss or with terms that are averaged in different ways"
)


def norm_layers(module: nn.Module) -> dict[nn.Module, str]:
    """The layers that would normalise by the batch, with their names."""
    return {layer: name for name, layer in module.named_modules() if uses_batch_statistics(layer)}


def probe(run: Run, stage: Stage, batch: MicroBatch, step: StepFunction) -> Profile:
    """Profile a step. It leaves no trace, in the random generators either."""
    # A probe that did not fit may have met a neighbour, and what has run since shows that.
    have_run = int(run.state.plan(stage.name).fits / batch.cost * (batch.rows or 0) + 1e-6)
    if have_run > run.state.probe_rows.get(stage.name, _ROWS):
        run.state.probe_rows[stage.name] = min(have_run, _ROWS)
    most = run.state.probe_rows.get(stage.name, _ROWS)
    # Five rows are a large part of a small batch. But a half of three has one row, on which a
    # step may go wrong in ways of its own, so any trouble there gets a second look.
    if most > _FEW_ROWS and (batch.rows or 0) in range(_ROWS, 2 * _ROWS):
        profile = _probe_rows(run, stage, batch, step, _FEW_ROWS)
        if profile.error is None and profile.coupling != NOT_A_MEAN:
            return profile
    return _probe_rows(run, stage, batch, step, run.state.probe_rows.get(stage.name, _ROWS))


def _probe_rows(
    run: Run, stage: Stage, batch: MicroBatch, step: StepFunction, rows: int
) -> Profile:
    """Probe this many rows, or as many as fit."""
    while rows > 1 and len((sample := batch.sample(rows)).split(2)) > 1:
        if (profile := probe_piece(run, stage, sample, step)) is not None:
            is_mute = stage.name == "train" and not (profile.is_tested or profile.error)
            others = (probe_piece(run, stage, other, step) for other in _other_samples(batch, rows))
            return next((p for p in others if p and p.is_tested), profile) if is_mute else profile
        rows = run.state.probe_rows[stage.name] = (rows + 1) // 2
    norms = norm_layers(run.module)
    return Profile(Rules(), _norm_coupling(list(norms.values())), norms=frozenset(norms))


def _other_samples(batch: MicroBatch, rows: int) -> Iterator[MicroBatch]:
    """For when the first rows say nothing about the loss, such as those without targets."""
    count = min(_SAMPLES, (batch.rows or _SAMPLES * rows) // rows)
    for part in batch.split(count)[1:] if count > 1 else ():
        if len((sample := part.sample(rows)).split(2)) > 1:
            yield sample


def probe_piece(run: Run, stage: Stage, piece: MicroBatch, step: StepFunction) -> Profile | None:
    """Profile a step on all the rows of a piece. ``None`` if they do not fit."""
    with _probing(run, stage, step) as prober:
        return prober.profile([piece, *piece.split(2)])


def probe_losses(
    run: Run, stage: Stage, step: StepFunction, pieces: list[MicroBatch]
) -> tuple[list[Sample], float] | None:
    """The losses of a piece and its parts, and their tolerance. ``None`` if they cannot be had."""
    with _probing(run, stage, step) as prober:
        return prober.losses(pieces)


@contextmanager
def _probing(run: Run, stage: Stage, step: StepFunction) -> Iterator["_Probe"]:
    """A probe that leaves the random generators as it found them."""
    draws = RandomState(run.device)
    try:
        yield _Probe(run, stage, step, draws)
    finally:
        draws.restore()


def _norm_coupling(names: list[str]) -> str | None:
    return f"BatchNorm ({names[0]}) normalises each piece by its own statistics" if names else None


class _StepError(Exception):
    """The step raises, in every way that it is run."""


class _Way(NamedTuple):
    grad: bool
    same_draws: bool
    autocast: bool


class _Probe:
    def __init__(self, run: Run, stage: Stage, step: StepFunction, draws: RandomState) -> None:
        self._run, self._stage, self._step, self._draws = run, stage, step, draws
        self._norms: list[str] = []

    def profile(self, pieces: list[MicroBatch]) -> Profile | None:
        """Compare the first piece with the others, its halves. ``None`` if they do not fit."""
        try:
            way, found = self._run_somehow(pieces)
        except _StepError as problem:
            norms = frozenset(norm_layers(self._run.module))
            return Profile(
                Rules(), norms=norms, error=f"the step fails on a part of it ({problem})"
            )
        return None if found is None else self._compare(*found, way, pieces[0])

    def losses(self, pieces: list[MicroBatch]) -> tuple[list[Sample], float] | None:
        """The pieces' losses and the tolerance, unless they do not fit or come by chance."""
        try:
            way, found = self._run_somehow(pieces)
        except _StepError:
            return None
        if found is None or self._by_chance({LOSS}, found[0][0], pieces[0], way):
            return None
        losses = [outcome.loss for outcome in found[0] if outcome.loss is not None]
        return (losses, self._tolerance(way)) if len(losses) == len(pieces) else None

    def _run_somehow(
        self, pieces: list[MicroBatch]
    ) -> tuple[_Way, tuple[list[Outcome], Changes] | None]:
        problem = ""
        for way in self._ways():
            try:
                return way, self._outcomes(pieces, way)
            except CollectiveError:
                raise
            except Exception as error:
                problem = describe(error)
        raise _StepError(problem)

    def _ways(self) -> list[_Way]:
        """The most telling way first. A step may need autocast, its gradients or its own draws."""
        run = self._run
        is_mixed = "mixed" in str(run.trainer.precision)
        # A lazy layer would be filled with the one draw.
        same = not any(map(is_lazy, run.module.parameters()))
        grad = torch.is_grad_enabled()
        first = grad and self._stage.name != "train"
        ways = [(first, same, False), (first, same, is_mixed), (grad, same, False)]
        ways += [(grad, same, is_mixed), (grad, False, is_mixed)]
        return [_Way(*way) for way in dict.fromkeys(ways)]

    def _outcomes(
        self, pieces: list[MicroBatch], way: _Way
    ) -> tuple[list[Outcome], Changes] | None:
        outcomes, changes = [], {}
        for piece in pieces:
            self._draws.restore()
            found = dry_run(self._run, self._stage, piece, self._step, self._mode(way))
            if found is None:
                return None
            outcomes.append(found[0])
            changes.update(found[1])
        return outcomes, changes

    @contextmanager
    def _mode(self, way: _Way) -> Iterator[None]:
        with torch.set_grad_enabled(way.grad), ExitStack() as stack:
            for layer, name in norm_layers(self._run.module).items():
                stack.enter_context(self._on_running_statistics(layer, name))
            if not way.autocast and "mixed" in str(self._run.trainer.precision):
                stack.enter_context(without_autocast(self._run.trainer))
            if way.same_draws:
                stack.enter_context(SameDraws())
            yield

    @contextmanager
    def _on_running_statistics(self, layer: nn.Module, name: str) -> Iterator[None]:
        """Note whether a norm layer couples the rows, and stop it, to see the loss behind it."""
        was_training = layer.training

        def before(*_: Any) -> None:
            if uses_batch_statistics(layer):
                self._norms.append(name)
                layer.training = False

        try:
            with layer.register_forward_pre_hook(before):
                yield
        finally:
            layer.training = was_training

    def _compare(
        self, outcomes: list[Outcome], changes: Changes, way: _Way, rows: MicroBatch
    ) -> Profile:
        whole, *halves = outcomes
        tolerance = self._tolerance(way)
        rules = learn(whole, halves, tolerance, self._loss_kinds())
        by_chance = self._by_chance(rules.unexplained, whole, rows, way)
        rules.unexplained -= by_chance
        for path in by_chance:
            del rules.by_path[path]
        # Lightning gives a logged sum the batch size 1 until some mean has made it look one up.
        is_steady = all(path[0] == "logs" and path[2] == "rows" for path in by_chance)
        is_tested = LOSS in rules.by_path if self._stage.name == "train" else is_steady

        coupling = _norm_coupling(self._norms)
        if LOSS in rules.unexplained:
            coupling = coupling or NOT_A_MEAN
        if LOSS in rules.by_path:
            flaws = (structural_flaw(rules.by_path[LOSS], o.loss) for o in outcomes if o.loss)
            coupling = coupling or next(filter(None, flaws), None)
        buffers = {("state", name) for name, change in changes.items() if change.role == "buffer"}
        if tangled := buffers & rules.unexplained:
            coupling = (
                coupling or f"the step updates the buffer {min(tangled)[1]} from all its rows"
            )
            # A queue and its pointer, say, must come from one and the same piece.
            rules.unexplained |= buffers
        norms = frozenset(norm_layers(self._run.module))
        return Profile(rules, coupling, is_tested, way.grad, tolerance == _HALF_PRECISION, norms)

    def _by_chance(
        self, paths: set[Path], whole: Outcome, rows: MicroBatch, way: _Way
    ) -> set[Path]:
        """The values that differ when the same rows run again with further random draws."""
        found = paths and dry_run(self._run, self._stage, rows, self._step, self._mode(way))
        if not found:
            return set()
        first, second = dict(leaves(whole.values)), dict(leaves(found[0].values))
        return {path for path in paths if not _is_alike(first.get(path), second.get(path))}

    def _loss_kinds(self) -> list[Kind]:
        given = self._run.options.loss_weight
        if given is None:
            return ["counted", "sum", "rows"]
        return ["given" if callable(given) else "rows" if given == "mean" else "sum"]

    def _tolerance(self, way: _Way) -> float:
        """The relative error by which a row's result may depend on the size of its batch."""
        run = self._run
        halves = (torch.float16, torch.bfloat16)
        if way.autocast or any(p.dtype in halves for p in run.module.parameters()):
            return _HALF_PRECISION
        # Accelerators choose kernels by size, and some of those round to ten bits.
        is_exact = run.device.type == "cpu" and torch.get_float32_matmul_precision() == "highest"
        return 2e-5 if is_exact else 1e-3


def _is_alike(first: Any, second: Any) -> bool:
    if not (is_numeric(first) and is_numeric(second)):
        return False
    a, b = as_tensor(first).cpu().double(), as_tensor(second).cpu().double()
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-5, atol=1e-7, equal_nan=True)
