"""Tells the user what was done to a batch, and what that did to the result."""

from lightning_memguard._compat.tensors import has_gradient_hook
from lightning_memguard.recovery.batches.tree import Path, spell
from lightning_memguard.recovery.ladder import Joined, Ladder
from lightning_memguard.recovery.reductions.outcomes import LOSS
from lightning_memguard.recovery.splitting import split_limit
from lightning_memguard.recovery.train_ladder import TrainLadder
from lightning_memguard.reporting.verdict import plural

STAGE_WORDS = {"validate": "validation", "test": "testing", "predict": "prediction"}
_WEIGHTING = {
    "rows": "weighted by rows",
    "counted": "weighted by their counted targets",
    "given": "weighted by loss_weight",
    "sum": "with their losses summed",
}


def tell_training(ladder: TrainLadder, joined: Joined, *, is_random: bool) -> None:
    """Give the events for a training batch that has been finished."""
    run, state = ladder.run, ladder.run.state
    is_split = len(ladder.pieces) > 1
    if ladder.blocks and not state.recompute:
        state.recompute = True
        run.emit(
            "recompute_enabled",
            f"activations are now recomputed in {_blocks(ladder)}, "
            "for the batches that would not fit otherwise. "
            "Those take longer, and recomputing does not change their update.",
        )
    is_new_amp = ladder.plans_before_amp is not None
    if is_new_amp:
        tell_amp(ladder)
    flaws = [*filter(None, [ladder.profile.coupling if is_split else None]), *ladder.flaws]
    doubt = _doubt(ladder) if is_split else None
    if flaws:
        run.emit_once("inexact train", "inexact_split", _inexact_training(ladder, flaws[0]))
    elif doubt:
        run.emit_once("unverified", "unverified_split", doubt)
    elif is_random:
        run.emit_once(
            "random",
            "random_split",
            "the step makes random draws, such as dropout's, and a batch that is run again in "
            "pieces makes new ones. The run goes on as it would have with another seed.",
        )
    if is_split and not flaws and (names := _unmerged(ladder, joined)):
        run.emit_once(
            "unmerged",
            "notice",
            f"in a batch that is split, {names} cannot be computed from the pieces and is only "
            "an estimate. Training is not affected. A torchmetrics object that is given each "
            "row's values would be exact.",
        )

    result = "The update is unchanged."
    if flaws:
        result = f"The update differs from the whole batch's: {flaws[0]}."
    elif is_new_amp:
        result = "The update differs by the rounding of mixed precision."
    elif doubt:
        result = "That weighting could not be verified."
    elif is_random:
        result = "The update is unchanged, except that random draws such as dropout's are new."
    how = [_pieces(ladder)]
    if ladder.weights is not None:
        how.append(_WEIGHTING["rows" if ladder.weights.is_by_rows else ladder.weights.rule.kind])
    if ladder.blocks:
        how.append("recomputing activations")
    if is_new_amp:
        how.append(f"in {state.amp}")
    _tell_recovered(ladder, None, how, result)


def tell_amp(ladder: TrainLadder) -> None:
    """Say that AMP has passed its trial."""
    ladder.run.emit(
        "amp_enabled",
        f"switched mixed precision ({ladder.run.state.amp}) on for the rest of training, since "
        f"nothing exact was left: {'; '.join(ladder.account.limits)}. The parameters stay in "
        "float32, but the run will not end on the weights of a float32 run. "
        "OOMRecovery(amp=False) forbids this.",
    )


def tell_evaluation(ladder: Ladder, joined: Joined) -> None:
    """Give the events for a batch of validation, test or prediction that has been finished."""
    where, result = STAGE_WORDS[ladder.stage.name], "The results are unchanged."
    if len(ladder.pieces) > 1:
        names = _unmerged(ladder, joined)
        flaw = ladder.profile.coupling or next(iter(ladder.flaws), None)
        flaw = flaw or (names and f"{names} cannot be computed from the pieces")
        if joined.ragged:
            flaw = f"{flaw}, so it is now a list of rows or of the pieces' values"
        if flaw:
            result = f"The results differ from the whole batch's: {flaw}."
            ladder.run.emit_once(
                f"inexact {where}",
                "inexact_split",
                f"in {where}, splitting a batch changes the result: {flaw}. Lower that loader's "
                "batch size so that batches fit whole, or compute the value with torchmetrics.",
            )
        elif not ladder.profile.is_tested:
            result = "It is unverified that its rows are independent."
            ladder.run.emit_once(
                f"unverified {where}",
                "unverified_split",
                f"in {where}, no rows could be compared together and apart, so how the pieces' "
                "values merge is a guess. A torchmetrics object would be exact.",
            )
    _tell_recovered(ladder, where, [_pieces(ladder)], result)


def _tell_recovered(ladder: Ladder, where: str | None, how: list[str], result: str) -> None:
    if not ladder.failures:
        return
    ladder.run.state.recoveries += 1
    shapes = f" ({ladder.account.shapes})" if ladder.account.shapes else ""
    if ladder.expanded:
        how.append("with the allocator's expandable segments switched on against fragmentation")
    ladder.run.emit(
        "oom_recovered",
        f"out of memory in {where or ladder.failures[0].phase}{shapes}. "
        f"Ran it {', '.join(how)}. {result}",
    )
    if ladder.study.no_split is not None and not ladder.expanded:
        ladder.run.emit_once(
            "no split", "notice", f"{split_limit(ladder.study.no_split, ladder.pieces[0])}."
        )


def _pieces(ladder: Ladder) -> str:
    if len(ladder.pieces) == 1:
        return "again whole"
    sizes = {piece.rows for piece in ladder.pieces if piece.rows is not None}
    text = f"as {len(ladder.pieces)} pieces"
    if not sizes:
        return text
    return f"{text} of {'up to ' if len(sizes) > 1 else ''}{plural(max(sizes), 'row')}"


def _blocks(ladder: TrainLadder) -> str:
    name = type(ladder.blocks[0]).__name__
    return name if len(ladder.blocks) == 1 else f"{len(ladder.blocks)} blocks such as {name}"


def _inexact_training(ladder: TrainLadder, flaw: str) -> str:
    why_split = ""
    if ladder.profile.coupling:
        reason = ladder.run.no_recompute
        outcome = f"is not possible: {reason}" if reason else "was not enough"
        why_split = f" Recomputing activations {outcome}."
    remedy = "Lower the batch size until batches fit whole"
    if flaw.startswith("BatchNorm"):
        remedy += ", use GroupNorm, or freeze the layers with .eval()"
    elif "loss" in flaw:
        remedy += ", or, if the loss is a mean over something, pass its count as loss_weight"
    return (
        f"splitting this batch changes the update: {flaw}. Training goes on, but will not end on "
        f"the weights of a run with enough memory.{why_split} {remedy}."
    )


def _doubt(ladder: TrainLadder) -> str | None:
    """Why the weighting is an assumption."""
    weights, profile = ladder.weights, ladder.profile
    if name := ladder.empty.doubtful:
        return (
            "the step returns zero early on some pieces, so it cannot be seen whether the whole "
            f"batch gives {name} a gradient, and with it weight decay."
        )
    if weights is None or ladder.run.options.loss_weight is not None:
        return None
    losses = [outcome.loss for outcome in ladder.outcomes if outcome.loss is not None]
    remedy = "If that is wrong, pass OOMRecovery(loss_weight=...)."
    if losses and not profile.is_tested:
        return (
            f"the pieces are {_WEIGHTING[weights.rule.kind]}, but no rows could be compared "
            f"together and apart to verify that, or that rows are independent. {remedy}"
        )
    if ladder.is_unchecked:
        return (
            "the loss takes another way on some pieces, as with an early return or a floor on a "
            f"count, and they could not be run together to verify their weights. {remedy}"
        )
    if any(map(has_gradient_hook, ladder.run.module.parameters())):
        return (
            "a parameter has a hook on its gradient, which sees each piece's gradient by itself. "
            "If it is not linear, as clipping is not, the update differs; use gradient_clip_val."
        )
    if profile.is_rough:
        return (
            f"the pieces are {_WEIGHTING[weights.rule.kind]}. In half precision that could be "
            f"verified only to 2%, so a small term that couples rows would go unseen. {remedy}"
        )
    if weights.rule.kind == "rows" and losses and not any(loss.terms for loss in losses):
        return (
            "the pieces are weighted by rows. That held on a few rows, but the loss's own "
            f"denominator cannot be seen, and may be a count of tokens. {remedy}"
        )
    return None


def _unmerged(ladder: Ladder, joined: Joined) -> str:
    """The results that the pieces do not add up to."""
    paths = {*ladder.profile.rules.unexplained, *joined.ragged} - {LOSS}
    return ", ".join(sorted(set(filter(None, (_name(path, joined) for path in paths)))))


def _name(path: Path, joined: Joined) -> str | None:
    if path[0] == "output":
        return spell("the step's output", path[1:])
    if path[0] == "logs":
        return f"the logged {path[1][0].partition('.')[2]!r}" if path[2] == "value" else None
    change = joined.changes.get(path[1])
    if change and change.role == "mean" and path[1].endswith("mean_value"):
        return f"the mean in {change.holder.name.rstrip('.')}"
    return f"what is appended to {path[1]}" if change and change.how == "extend" else None
