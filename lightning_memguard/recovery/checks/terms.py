"""Compares a loss term by term: a balance loss at a weight of 0.001 vanishes in the total."""

from collections.abc import Sequence

from lightning_memguard.recovery.reductions.loss_weights import shares
from lightning_memguard.recovery.reductions.rules import Rule, Sample, relative_error


def terms_add_up(rule: Rule, whole: Sample, parts: Sequence[Sample], tolerance: float) -> bool:
    """Whether each reduction in the loss is a sum or a mean of its parts, or is constant."""
    parts = [part for part in parts if not part.is_blank]
    if not parts or any(len(part.terms) != len(whole.terms) for part in parts):
        return True  # They cannot be matched up, as after a loop over the rows.
    for index, term in enumerate(whole.terms):
        values = [part.terms[index].value for part in parts]
        if term.value is None or not term.value.isfinite().all() or any(v is None for v in values):
            continue
        counts = [part.terms[index].count for part in parts]
        candidates = [
            (Rule("sum"), counts),
            (Rule("same"), counts),
            (Rule("given"), counts),
            (Rule("given"), shares(rule, parts)),
        ]
        errors = (
            relative_error(
                how, term.value, [Sample(v, given=w) for v, w in zip(values, weights, strict=True)]
            )
            for how, weights in candidates
        )
        if not any(error <= tolerance for error in errors):
            return False
    return True
