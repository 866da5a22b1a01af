"""Joins what the pieces returned, logged and stored into what the whole batch would have."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Parameter

from lightning_memguard.recovery.denominators import Terms
from lightning_memguard.recovery.rules import (
    Kind,
    Rule,
    Sample,
    as_tensor,
    can_merge,
    explain_value,
    guess,
    is_numeric,
)
from lightning_memguard.recovery.tree import Path, children, rebuild

LOSS: Path = ("loss",)


@dataclass(frozen=True)
class Outcome:
    """All that one pass produced, holding no graph.

    Attributes:
        values: A tree of the loss, the output, the logs and the changes to the module.
        terms: The reductions behind each number in it.
        hints: How a number merges unless a probe shows otherwise.
        starts: What a number was before the step added to it.
        size: The piece's rows.
        given: The piece's weight by the user's ``loss_weight``.
    """

    values: dict[str, Any]
    terms: dict[Path, Terms] = field(default_factory=dict)
    hints: dict[Path, Kind] = field(default_factory=dict)
    starts: dict[Path, Any] = field(default_factory=dict)
    size: float = 1.0
    given: float | None = None

    def sample(self, path: Path, value: Any) -> Sample:
        """A number in the tree, less what it was before the step."""
        if path in self.starts:
            value = as_tensor(value) - as_tensor(self.starts[path])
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
        by_path: The rule for each value that a probe has seen.
        unexplained: The values for which no rule held.
    """

    by_path: dict[Path, Rule] = field(default_factory=dict)
    unexplained: set[Path] = field(default_factory=set)


Found = Sequence[tuple[Outcome, Any]]


def learn(
    whole: Outcome, parts: Sequence[Outcome], tolerance: float, loss: Sequence[Kind]
) -> Rules:
    """Compare the outcome of some rows with those of their halves.

    Args:
        whole: The outcome of the rows together.
        parts: The outcomes of their halves.
        tolerance: The relative error that rounding explains.
        loss: The rules that the loss may follow.
    """
    rules = Rules()

    def visit(path: Path, node: Any, found: Found) -> None:
        if len(found) < len(parts):
            return
        if is_numeric(node) and all(is_numeric(value) for _, value in found):
            sample = whole.sample(path, node)
            samples = [outcome.sample(path, value) for outcome, value in found]
            if _tells_nothing(sample, samples):
                return
            kinds = loss if path == LOSS else _kinds(sample, whole.hints.get(path))
            rules.by_path[path], holds = explain_value(sample, samples, tolerance, kinds)
            if not holds:
                rules.unexplained.add(path)
        elif _is_list(node) and all(_is_list(value) for _, value in found):
            per_call = all(len(value) == len(node) for _, value in found)
            if node:
                rules.by_path[path] = Rule("same" if per_call else "concat")
            if per_call:
                descend(path, node, found)
        else:
            descend(path, node, found)

    def descend(path: Path, node: Any, found: Found) -> None:
        for key, child in (children(node) or {}).items():
            visit((*path, key), child, _under(key, found))

    visit((), whole.values, [(part, part.values) for part in parts])
    return rules


def _tells_nothing(whole: Sample, parts: Sequence[Sample]) -> bool:
    """Every rule gives zero from zeros, and NaN from NaN."""
    values = [as_tensor(sample.value) for sample in (whole, *parts)]
    if any(value.shape != values[0].shape for value in values):
        return False
    return not values[0].isfinite().all() or not any(value.any() for value in values)


def _kinds(sample: Sample, hint: Kind | None) -> list[Kind]:
    """Every rule, ordered so that the likeliest wins when the probe's rows cannot tell."""
    value = as_tensor(sample.value)
    kinds: list[Kind] = [hint] if hint else []
    if value.is_floating_point():
        if sample.terms:
            kinds.append("counted" if any(term.is_mean for term in sample.terms) else "sum")
        kinds += ["given", "rows"] if sample.given is not None else ["rows"]
    elif sample.terms or value.ndim:
        kinds.append("sum")
    return [*kinds, "same", "sum", "max", "min"]


def _is_list(node: Any) -> bool:
    return isinstance(node, list | tuple) and not hasattr(node, "_fields")


def _under(key: Any, found: Found) -> Found:
    holders = [(outcome, children(value) or {}) for outcome, value in found]
    return [(outcome, items[key]) for outcome, items in holders if key in items]


def join(outcomes: Sequence[Outcome], rules: Rules) -> tuple[dict[str, Any], list[Path]]:
    """Merge the outcomes of a batch's pieces.

    Returns:
        The merged tree, and the paths at which the pieces' tensors would not join. Each of those
        holds a list of the rows.
    """
    ragged: list[Path] = []

    def visit(path: Path, found: Found) -> Any:
        found = [(outcome, value) for outcome, value in found if value is not None] or found
        values = [value for _, value in found]
        if len(found) == 1 or (isinstance(values[0], Parameter) and values[0] is values[-1]):
            return values[0]
        if all(map(is_numeric, values)):
            return numbers(path, found)
        if all(isinstance(value, np.ndarray) and value.ndim for value in values):
            return np.concatenate(values)
        if all(map(_is_list, values)) and _holds_rows(found, rules.by_path.get(path)):
            return rebuild(values[0], dict(enumerate(item for value in values for item in value)))
        items = [children(value) for value in values]
        if any(item is None for item in items):
            return values[-1]
        keys = dict.fromkeys(key for item in items for key in item or ())
        return rebuild(values[0], {key: visit((*path, key), _under(key, found)) for key in keys})

    def numbers(path: Path, found: Found) -> Any:
        first, last = found[0][0], found[-1][1]
        rule = rules.by_path.get(path)
        if (rule and rule.kind == "concat") or any(path not in o.starts for o, _ in found):
            found = [(replace(outcome, starts={}), value) for outcome, value in found]
        samples = [outcome.sample(path, value) for outcome, value in found]
        if rule is None or (rule.kind == "same" and _integers_differ(samples)):
            rule = guess(samples, first.hints.get(path))
        # An average of two queues, say, would be worse than either.
        is_state = path[0] == "state" and rule.kind != "concat"
        if rule.kind == "same" or (is_state and path in rules.unexplained):
            return last
        if not can_merge(rule, samples):
            ragged.append(path)
            return [row for _, value in found for row in (value if np.ndim(value) else [value])]
        merged = rule.merge(samples)
        if path in found[0][0].starts:
            merged = merged + as_tensor(first.starts[path])
        return _like(last, merged)

    return visit((), [(outcome, outcome.values) for outcome in outcomes]), ragged


def _integers_differ(samples: Sequence[Sample]) -> bool:
    values = [as_tensor(sample.value) for sample in samples]
    return not values[0].is_floating_point() and not all(v.equal(values[0]) for v in values)


def _holds_rows(found: Found, rule: Rule | None) -> bool:
    if rule is not None:
        return rule.kind == "concat"
    if len({len(value) for _, value in found}) > 1:
        return True
    # One entry from a piece of one row is a row, unless it has a batch dimension of its own.
    return all(
        len(value) == outcome.size and (len(value) > 1 or not _is_batch_of_one(value[0]))
        for outcome, value in found
    )


def _is_batch_of_one(entry: Any) -> bool:
    items = children(entry)
    if items is not None:
        return bool(items) and all(map(_is_batch_of_one, items.values()))
    return isinstance(entry, Tensor | np.ndarray) and (entry.ndim == 0 or len(entry) == 1)


def _like(model: Any, merged: Tensor) -> Any:
    if isinstance(model, Tensor):
        return merged.to(model.dtype) if model.is_floating_point() else merged
    return merged.numpy()[()] if isinstance(model, np.ndarray | np.generic) else merged.item()
