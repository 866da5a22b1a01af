"""Compares a loss term by term: a balance loss at a weight of 0.001 vanishes in the total."""

from collections.abc import Sequence

from lightning_memguard.recovery.reductions.loss_weights import shares
from lightning_memguard.recovery.reductions.rules import Rule, Sample, relative_error


def terms_add_up(rule: Rule, whole: Sample, parts: Sequence[Sample], tolerance: float) -> bool:
    """Whether each reduction in the loss is a sum or a mean of its parts, or is constant."""
    weights = shares(rule, parts)
    telling = [(part, w) for part, w in zip(parts, weights, strict=True) if not part.is_blank]
    if not telling or any(len(part.terms) != len(whole.terms) for part, _ in telling):
        return True  # They cannot be matched up, as after a loop over the rows.
    for index, term in enumerate(whole.terms):
        values = [part.terms[index].value for part, _ in telling]
        if term.value is None or not term.value.isfinite().all() or any(v is None for v in values):
            continue
        pairs = list(zip(values, telling, strict=True))
        counted = [Sample(value, given=part.terms[index].count) for value, (part, _) in pairs]
        # A part that has returned a plain zero may still have rows that count.
        weighted = [Sample(value * weight) for value, (_, weight) in pairs if value is not None]
        candidates = [
            (Rule("sum"), counted),
            (Rule("same"), counted),
            (Rule("given"), counted),
            (Rule("sum"), weighted),
        ]
        if all(relative_error(how, term.value, found) > tolerance for how, found in candidates):
            return False
    return True
