"""Finds the rule for each value that a step returns, logs or gives to a metric, and applies it."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_memguard.containers import Path, children, format_path, rebuild
from lightning_memguard.recovery.options import LossWeight
from lightning_memguard.recovery.splitting.denominators import Terms
from lightning_memguard.recovery.splitting.metrics import MetricCall, MetricResult
from lightning_memguard.recovery.splitting.rules import (
    Rule,
    Sample,
    as_tensor,
    candidates,
    gap,
    is_numeric,
)
from lightning_memguard.recovery.step import LoggedValues
from lightning_memguard.user_text import private

LOSS: Path = ("loss",)
Rules = dict[Path, Rule]


@dataclass(frozen=True)
class Outcome:
    """All that one pass has produced, holding no graph.

    Attributes:
        values: A tree of the ``loss``, the ``output``, the ``logs`` and the ``metrics``' arguments.
        terms: The reductions behind each number in it.
        size: The micro-batch's rows.
        given: The micro-batch's weight by the user's ``loss_weight``.
        code_path: A hash of the torch functions, the user's instructions and the parameters used.
        floats: The Python floats that torch functions were given, as text so that NaN is equal.
        instructions: The user's instructions that ran.
        parameters: The identities of the parameters that were used.
        leaves_torch: Whether tensors went to NumPy or to lists.
        divisions: How many times one number was seen to be divided by another, both tensors.
    """

    values: dict[str, Any]
    terms: dict[Path, Terms]
    size: float
    given: float | None
    logs: LoggedValues
    metric_calls: Sequence[MetricCall]
    code_path: int
    floats: str
    instructions: frozenset[int]
    parameters: frozenset[int]
    leaves_torch: bool
    divisions: int

    def sample(self, path: Path, value: Any) -> Sample:
        """A number in the tree."""
        return Sample(value, self.terms.get(path, ()), self.size, self.given)

    @property
    def loss(self) -> Sample | None:
        """The training loss, unless the step returned none."""
        value = self.values.get("loss")
        return None if value is None else self.sample(LOSS, value)


class RuleSearch:
    """Compares the outcome of some rows together with those of their parts.

    Args:
        whole: The rows together. Without it, the rules follow from the parts' terms and shapes.
        tolerance: The relative error that rounding explains.

    Attributes:
        rules: For the numbers and the lists of rows.
        differing: The values that no rule gives.
    """

    def __init__(
        self,
        whole: Outcome | None,
        parts: Sequence[Outcome],
        tolerance: float,
        loss_weight: LossWeight | None,
    ) -> None:
        self._whole, self._parts, self._tolerance = whole, parts, tolerance
        self._loss_weight = loss_weight
        self.rules: Rules = {}
        self.differing: list[Path] = []
        self._visit((), whole and whole.values, [part.values for part in parts])

    def _visit(self, path: Path, whole: Any, nodes: list[Any]) -> None:
        has_whole = self._whole is not None
        together = [whole, *nodes] if has_whole else nodes
        items = [children(node) for node in together]
        if all(map(is_numeric, together)):
            self._find_rule(path, whole, nodes)
        elif all(map(_holds_rows, together)) and self._are_rows(whole, nodes):
            self.rules[path] = Rule("concat")
            if has_whole and not _are_equal(_join(nodes), whole, 10 * self._tolerance):
                self.differing.append(path)
        elif all(each is not None and each.keys() == (items[0] or {}).keys() for each in items):
            for key in items[0] or ():
                found = [each[key] for each in items if each is not None]
                self._visit((*path, key), found[0], found[has_whole:])
        elif not all(_are_equal(node, together[0], 0) for node in together):
            self.differing.append(path)

    def _are_rows(self, whole: Any, nodes: list[Any]) -> bool:
        if self._whole is not None:
            return 0 < len(whole) == sum(map(len, nodes))
        sizes = [part.size for part in self._parts]
        is_list = not isinstance(nodes[0], tuple) or all(isinstance(x, str) for x in nodes[0])
        return is_list and list(map(len, nodes)) == sizes

    def _find_rule(self, path: Path, whole: Any, nodes: list[Any]) -> None:
        parts = [part.sample(path, node) for part, node in zip(self._parts, nodes, strict=True)]
        target = self._whole.sample(path, whole) if self._whole else None
        rules, given = list(candidates(target, parts)), self._loss_weight
        if path == LOSS and given is not None:
            rules = [Rule("given" if callable(given) else "rows" if given == "mean" else "sum")]
        elif path == LOSS:  # A loss that is the same on each part is still their mean.
            rules = [Rule("rows") if rule.kind == "same" else rule for rule in rules]
        elif path[0] == "output" and not target and all(map(_is_squeezed_row, parts)):
            rules.append(Rule("concat"))
        for rule in rules:
            if rule.serves(parts) and (not target or rule.gives(target, parts, self._tolerance)):
                self.rules[path] = rule
                return
        self.differing.append(path)
        if path == LOSS:
            self.rules[path] = rules[0] if rules[0].kind != "concat" else Rule("rows")


class Merge:
    """The whole batch's values, from those of its micro-batches.

    Attributes:
        values: The merged tree.
        differing: Where no rule serves. Numbers there are averaged, and other values listed.
    """

    def __init__(self, outcomes: Sequence[Outcome], rules: Rules) -> None:
        self._outcomes, self._rules = outcomes, rules
        self.differing: list[Path] = []
        self.values: dict[str, Any] = self._visit((), [outcome.values for outcome in outcomes])

    def _visit(self, path: Path, nodes: list[Any]) -> Any:
        rule, items = self._rules.get(path), [children(node) for node in nodes]
        if all(map(is_numeric, nodes)):
            return self._numbers(path, rule, nodes)
        if rule is not None and all(map(_holds_rows, nodes)):
            return _join(nodes)
        if all(each is not None and each.keys() == (items[0] or {}).keys() for each in items):
            keys = items[0] or ()
            merged = {k: self._visit((*path, k), [each[k] for each in items if each]) for k in keys}
            return rebuild(nodes[0], merged)
        if all(_are_equal(node, nodes[0], 0) for node in nodes):
            return nodes[0]
        self.differing.append(path)
        if len(path) == 1 and path[0] != "output":  # Another set of logs or calls, or no loss.
            return next((node for node in nodes if node is not None), None)
        return nodes

    def _numbers(self, path: Path, rule: Rule | None, nodes: list[Any]) -> Any:
        samples = [o.sample(path, node) for o, node in zip(self._outcomes, nodes, strict=True)]
        if rule is None or not rule.serves(samples):
            self.differing.append(path)
            rule = rule if path == LOSS else next(candidates(None, samples))
            rule = Rule("rows") if rule is None or rule.kind == "same" else rule
            if len({as_tensor(node).shape[rule.kind == "concat" :] for node in nodes}) > 1:
                return nodes
        if rule.kind == "same":
            return nodes[0]
        merged = rule.merge(samples)
        model = next((node for node in nodes if isinstance(node, Tensor)), nodes[0])
        if isinstance(model, Tensor):
            is_mean_of_integers = merged.is_floating_point() and not model.is_floating_point()
            return merged if is_mean_of_integers else merged.to(model.dtype)
        return merged.numpy()[()] if isinstance(model, np.ndarray | np.generic) else merged.tolist()


def describe(path: Path) -> str:
    """A value in the user's terms."""
    if path[0] == "logs" and len(path) > 1:
        return f"the logged {private(repr(path[1][0].partition('.')[2]))}"
    if path[0] == "output":
        return format_path("the step's output", path[1:])
    return {"loss": "the loss", "logs": "what is logged"}.get(path[0], "the input of a metric")


def _is_squeezed_row(sample: Sample) -> bool:
    return sample.size == 1 and not sample.terms and isinstance(sample.value, Tensor)


def _holds_rows(node: Any) -> bool:
    """Whether it is a list, an array of objects or a table, which may have an entry a row."""
    if isinstance(node, list | tuple):
        return not hasattr(node, "_fields")
    return hasattr(type(node), "iloc") or (isinstance(node, np.ndarray) and node.ndim > 0)


def _join(nodes: list[Any]) -> Any:
    first = nodes[0]
    if isinstance(first, np.ndarray):
        return np.concatenate(nodes)
    if isinstance(first, list | tuple):
        return rebuild(first, dict(enumerate(item for node in nodes for item in node)))
    restarts = len(first) and first.index[0] == nodes[1].index[0]
    return sys.modules["pandas"].concat(nodes, ignore_index=bool(restarts))


def _are_equal(a: Any, b: Any, tolerance: float) -> bool:
    if is_numeric(a) and is_numeric(b):
        return gap(as_tensor(a), as_tensor(b)) <= tolerance
    if type(a) is not type(b):
        return False
    if hasattr(type(a), "iloc"):
        return _are_equal(a.to_dict(), b.to_dict(), tolerance)
    if isinstance(a, np.ndarray):
        return _are_equal(a.tolist(), b.tolist(), tolerance)
    if (left := children(a)) is not None and (right := children(b)) is not None:
        is_alike = left.keys() == right.keys()
        return is_alike and all(_are_equal(left[key], right[key], tolerance) for key in left)
    return a is b or (isinstance(a, str | bytes | MetricResult) and a == b)
