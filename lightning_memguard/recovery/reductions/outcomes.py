"""What one pass produces, and how to learn from a check the way each value in it merges."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lightning_memguard.containers import Path, children
from lightning_memguard.recovery.reductions.denominators import Terms
from lightning_memguard.recovery.reductions.rules import (
    Kind,
    Rule,
    Sample,
    as_tensor,
    explain_value,
    is_numeric,
    like,
)
from lightning_memguard.recovery.result import Caveat

LOSS: Path = ("loss",)


class Fingerprint(NamedTuple):
    """Tells apart the ways that a pass can take through the step.

    Attributes:
        path: A hash of the torch functions in their order, their flags and the parameters read.
        functions: The names of those that compute something.
        leaves_torch: Whether tensors went to NumPy or to lists, where they cannot be followed.
        cuts_graph: Whether a detached value came back into the graph, as in a straight-through
            estimator.
    """

    path: int = 0
    functions: frozenset[str] = frozenset()
    leaves_torch: bool = False
    cuts_graph: bool = False


@dataclass(frozen=True)
class Outcome:
    """All that one pass produced, holding no graph.

    Attributes:
        values: A tree of the loss, the output, the logs and the changes to the module.
        terms: The reductions behind each number in it.
        hints: How a number merges unless a check shows otherwise.
        starts: What a number was before the step added to it.
        size: The micro-batch's rows.
        given: The micro-batch's weight by the user's ``loss_weight``.
        fingerprint: Which torch functions it called, and which parameters it read.
        caveats: What the pass shows by itself about splitting its batch.
    """

    values: dict[str, Any]
    terms: dict[Path, Terms] = field(default_factory=dict)
    hints: dict[Path, Kind] = field(default_factory=dict)
    starts: dict[Path, Any] = field(default_factory=dict)
    size: float = 1.0
    given: float | None = None
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    caveats: tuple[Caveat, ...] = ()

    def sample(self, path: Path, value: Any) -> Sample:
        """A number in the tree, less what it was before the step."""
        if path in self.starts:
            value = as_tensor(value) - like(self.starts[path], as_tensor(value))
        return Sample(value, self.terms.get(path, ()), self.size, self.given)

    @property
    def loss(self) -> Sample | None:
        """The training loss, unless the step returned none."""
        value = self.values.get("loss")
        return None if value is None else self.sample(LOSS, value)


@dataclass
class Rules:
    """How each value in an outcome merges.

    Attributes:
        by_path: The rule for each value that a check has seen.
        unexplained: The values for which no rule held.
    """

    by_path: dict[Path, Rule] = field(default_factory=dict)
    unexplained: set[Path] = field(default_factory=set)

    def adopt(self, other: "Rules") -> None:
        """Take the rules of another check for the values that have none."""
        self.unexplained |= other.unexplained - self.by_path.keys()
        self.by_path = {**other.by_path, **self.by_path}


Found = Sequence[tuple[Outcome, Any]]


def find_rules(
    whole: Outcome, parts: Sequence[Outcome], tolerance: float, loss: Sequence[Kind]
) -> Rules:
    """Compare the outcome of some rows with those of their parts.

    Args:
        whole: The outcome of the rows together.
        parts: The outcomes of the same rows apart.
        tolerance: The relative error that rounding explains.
        loss: The rules that the loss may follow.
    """
    rules = Rules(unexplained=_moved_by_parts_alone(whole, parts))
    pending: list[tuple[Path, Any, Found]] = [((), whole.values, [(p, p.values) for p in parts])]
    while pending:
        path, node, found = pending.pop()
        if path in whole.starts:
            # A counter that a part has added nothing to does not show among its changes.
            changed = {id(outcome) for outcome, _ in found}
            start = whole.starts[path]
            idle = [replace(p, starts={path: start}) for p in parts if id(p) not in changed]
            found = [*found, *((outcome, start) for outcome in idle)]
        if len(found) < len(parts):
            continue
        if is_numeric(node) and all(is_numeric(value) for _, value in found):
            sample = whole.sample(path, node)
            samples = [outcome.sample(path, value) for outcome, value in found]
            if not _tells_nothing(sample, samples):
                kinds = loss if path == LOSS else _kinds(sample, whole.hints.get(path))
                rule, holds = explain_value(sample, samples, tolerance, kinds)
                if not holds:
                    rules.unexplained.add(path)
                if not (holds and _may_be_mean(rule, sample, samples, kinds)):
                    rules.by_path[path] = rule
            continue
        if is_list(node) and all(is_list(value) for _, value in found):
            per_call = all(len(value) == len(node) for _, value in found)
            if node:
                rules.by_path[path] = Rule("same" if per_call else "concat")
            if not per_call:
                continue
        items = (children(node) or {}).items()
        pending += [((*path, key), child, entries_under(key, found)) for key, child in items]
    return rules


def _moved_by_parts_alone(whole: Outcome, parts: Sequence[Outcome]) -> set[Path]:
    """Numbers such as the best loss so far, which a part has changed and the whole has not."""
    return {
        path
        for part in parts
        for path in part.starts
        if path[1] not in whole.values["state"] and path[1] in part.values["state"]
        if not part.sample(path, part.values["state"][path[1]]).is_zero
    }


def _tells_nothing(whole: Sample, parts: Sequence[Sample]) -> bool:
    """Every rule gives zero from zeros, and NaN from NaN."""
    values = [as_tensor(sample.value) for sample in (whole, *parts)]
    if any(value.shape != values[0].shape for value in values):
        return False
    return not values[0].isfinite().all() or not any(value.any() for value in values)


def _may_be_mean(rule: Rule, whole: Sample, parts: Sequence[Sample], kinds: Sequence[Kind]) -> bool:
    """A mean looks like a sum if one part has nothing to count, and returns early."""

    def shape(sample: Sample) -> list[tuple[bool, str]]:
        return [(term.is_scaled, f"{term.denominator:.6g}") for term in sample.terms]

    differs = any(part.is_zero and shape(part) != shape(whole) for part in parts)
    return rule.kind == "sum" and kinds[0] == "counted" and differs


def _kinds(sample: Sample, hint: Kind | None) -> list[Kind]:
    """Every rule, ordered so that the likeliest wins when the checked rows cannot tell."""
    value = as_tensor(sample.value)
    kinds: list[Kind] = [hint] if hint else []
    if value.is_floating_point():
        if sample.terms:
            kinds.append("counted" if any(term.is_mean for term in sample.terms) else "sum")
        kinds += ["given", "rows"] if sample.given is not None else ["rows"]
    elif sample.terms or value.ndim:
        kinds.append("sum")
    return [*kinds, "same", "sum", "max", "min", "counted"]


def is_list(node: Any) -> bool:
    """Whether a node is a sequence whose positions have no names."""
    return isinstance(node, list | tuple) and not hasattr(node, "_fields")


def entries_under(key: Any, found: Found) -> Found:
    """Each micro-batch's entry under a key, for the micro-batches that have one."""
    holders = [(outcome, children(value) or {}) for outcome, value in found]
    return [(outcome, items[key]) for outcome, items in holders if key in items]
