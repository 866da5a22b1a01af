"""Settles a batch's weighting before its first piece: the rule, and the total count if needed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from lightning_memguard.recovery.batches.micro_batch import MicroBatch
from lightning_memguard.recovery.fallbacks.mixed_precision import autocast
from lightning_memguard.recovery.gradients.collectives import CollectiveError
from lightning_memguard.recovery.reductions.forward_pass import StepFunction, dry_run, given_weight
from lightning_memguard.recovery.reductions.loss_weights import LossWeights
from lightning_memguard.recovery.reductions.outcomes import LOSS
from lightning_memguard.recovery.reductions.rules import Rule, Sample, guess
from lightning_memguard.recovery.rollback.randomness import RandomState
from lightning_memguard.recovery.run import Run
from lightning_memguard.recovery.stage import Stage


class _CannotCountError(Exception):
    """Not even the smallest piece runs without gradients."""


def weights_for(
    run: Run, stage: Stage, pieces: Sequence[MicroBatch], step: StepFunction, *, is_fresh: bool
) -> LossWeights:
    """The weights of a batch's pieces.

    Args:
        run: The run.
        stage: Training, already probed.
        pieces: The whole batch.
        step: Runs the step on a batch.
        is_fresh: Whether the gradients can be rescaled later, which saves a pass.
    """
    assert stage.profile is not None
    known, chosen = stage.profile.rules.by_path, run.options.loss_weight
    size = sum(piece.size for piece in pieces)
    if callable(chosen):
        total = sum(given_weight(run, piece) or 0.0 for piece in pieces)
        return LossWeights(Rule("given"), size, total)
    rule = known.get(LOSS) if chosen is None else Rule("rows" if chosen == "mean" else "sum")
    if rule is not None and rule.kind != "counted":
        return LossWeights(rule, size, size)
    if rule is not None and is_fresh:
        return LossWeights(rule, size, None)

    draws = RandomState(run.device)
    try:
        losses = [loss for piece in pieces for loss in _losses(run, stage, piece, step)]
    except _CannotCountError:
        weights = LossWeights(Rule("rows"), size, size)
        weights.flaw = "the loss could not be examined, so the pieces were weighted by rows"
        return weights
    finally:
        # The real passes then draw the same masks, and so count the same targets.
        draws.restore()
    if not losses:
        return LossWeights(Rule("rows"), size, size)
    rule = rule or guess(losses)
    if not all(loss.is_zero for loss in losses):
        known[LOSS] = rule
    counter = LossWeights(rule, size, None)
    weights = LossWeights(rule, size, sum(map(counter.count, losses)))
    weights.flaw = counter.flaw
    return weights


def _losses(run: Run, stage: Stage, piece: MicroBatch, step: StepFunction) -> Iterator[Sample]:
    assert stage.profile is not None
    try:
        found = dry_run(run, stage, piece, step, _mode(run, stage.profile.needs_grad))
    except CollectiveError:
        raise
    except Exception:
        if stage.profile.needs_grad:
            # The real pass will raise it again.
            raise _CannotCountError from None
        stage.profile.needs_grad = True
        yield from _losses(run, stage, piece, step)
        return
    if found is not None:
        yield from filter(None, [found[0].loss])
    elif len(halves := piece.split(2)) > 1:
        for half in halves:
            yield from _losses(run, stage, half, step)
    else:
        raise _CannotCountError


@contextmanager
def _mode(run: Run, grad: bool) -> Iterator[None]:
    with torch.set_grad_enabled(grad), autocast(run.state.amp, run.device):
        yield
