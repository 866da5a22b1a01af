"""Merges what the micro-batches returned, logged and stored into the whole batch's values."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from lightning_memguard.containers import Path, children, rebuild
from lightning_memguard.recovery.reductions.outcomes import (
    Found,
    Outcome,
    Rules,
    entries_under,
    is_list,
)
from lightning_memguard.recovery.reductions.rules import (
    Rule,
    Sample,
    as_tensor,
    can_merge,
    guess,
    is_numeric,
    like,
)


class Merge:
    """The merged outcome of a batch's micro-batches.

    Args:
        outcomes: The micro-batches' outcomes, in order.
        rules: What checks have found.
        is_prediction: Whether an output with no rule is more likely rows than a mean.

    Attributes:
        values: The merged tree.
        ragged: Where the micro-batches' values would not merge. Each of these holds a list instead.
        guessed: The numbers, not all zero, for which no check has found a rule.
    """

    def __init__(
        self, outcomes: Sequence[Outcome], rules: Rules, *, is_prediction: bool = False
    ) -> None:
        self._rules, self._is_prediction = rules, is_prediction
        self._count = len(outcomes)
        self.ragged: list[Path] = []
        self.guessed: set[Path] = set()
        self.values: dict[str, Any] = self._visit((), [(o, o.values) for o in outcomes])

    def _visit(self, path: Path, found: Found) -> Any:
        found = [(outcome, value) for outcome, value in found if value is not None] or found
        values = [value for _, value in found]
        if len(found) == 1 or (isinstance(values[0], Parameter) and values[0] is values[-1]):
            return values[0]
        if all(map(is_numeric, values)):
            return self._numbers(path, found)
        if all(map(is_list, values)) and self._holds_rows(path, found):
            return rebuild(values[0], dict(enumerate(item for value in values for item in value)))
        items = [children(value) for value in values]
        if any(item is None for item in items):
            return self._objects(path, values)
        keys = dict.fromkeys(key for item in items for key in item or ())
        return rebuild(
            values[0], {k: self._visit((*path, k), entries_under(k, found)) for k in keys}
        )

    def _objects(self, path: Path, values: list[Any]) -> Any:
        first = values[0]
        is_same = all(v is first or (isinstance(v, str | bytes) and v == first) for v in values)
        # An attribute holds the latest value; an output or an appended entry must lose nothing.
        if is_same or (path[0] == "state" and len(path) == 2):
            return values[-1]
        if all(isinstance(value, np.ndarray) and value.ndim for value in values):
            return np.concatenate(values)
        if type(first).__module__.startswith("pandas") and hasattr(first, "index"):
            restarts = len(first) and first.index[0] == values[1].index[0]
            return sys.modules["pandas"].concat(values, ignore_index=bool(restarts))
        self.ragged.append(path)
        return values

    def _numbers(self, path: Path, found: Found) -> Any:
        first, last = found[0][0], found[-1][1]
        rule, hint = self._rules.by_path.get(path), first.hints.get(path)
        adds_on = all(path in outcome.starts for outcome, _ in found)
        if adds_on and rule is not None and rule.kind == "concat":
            adds_on = False
        samples = [(o if adds_on else replace(o, starts={})).sample(path, v) for o, v in found]
        is_partial = adds_on and len(found) < self._count
        if rule is None or (rule.kind == "same" and (is_partial or _integers_differ(samples))):
            if hint is None and not all(sample.is_zero for sample in samples):
                self.guessed.add(path)
            rule = self._guess(path, samples, adds_on) if hint is None else guess(samples, hint)
        if path[0] == "state" and rule.kind != "concat" and path in self._rules.unexplained:
            # An average of two queues, say, would be worse than either.
            rule = Rule("sum" if hint == "sum" else "same")
        is_mean = rule.kind in ("rows", "counted", "given")
        if rule.kind == "same" or (is_mean and all(_is_equal(value, last) for _, value in found)):
            return last
        if not can_merge(rule, samples):
            self.ragged.append(path)
            return [row for _, value in found for row in (value if np.ndim(value) else [value])]
        merged = rule.merge(samples)
        return _as_type_of(last, merged + like(first.starts[path], merged) if adds_on else merged)

    def _guess(self, path: Path, samples: Sequence[Sample], adds_on: bool) -> Rule:
        rule, values = guess(samples), [as_tensor(sample.value) for sample in samples]
        is_constant = len(values) == self._count and all(_is_equal(v, values[0]) for v in values)
        if adds_on:
            # What has no mean behind it is a count, unless it grows alike at each call.
            return (
                rule
                if rule.kind == "counted"
                else Rule("same" if is_constant and samples[0].size > 1 else "sum")
            )
        if self._is_prediction and path[0] == "output" and rule.kind != "concat":
            sizes = list(values[0].shape)
            if sizes or not is_constant:
                size = samples[0].size
                return Rule("concat", dim=sizes.index(int(size)) if size in sizes else 0)
        return rule

    def _holds_rows(self, path: Path, found: Found) -> bool:
        if (rule := self._rules.by_path.get(path)) is not None:
            return rule.kind == "concat"
        if len(found) < self._count or len({len(value) for _, value in found}) > 1:
            return True
        if any(len(value) != outcome.size for outcome, value in found):
            return False
        # One entry appended for a micro-batch of one row is that row, unless it is a batch of one.
        is_appended = path[0] == "state" and len(path) == 2 and found[0][0].size == 1
        return not is_appended or not all(
            outcome.terms.get((*path, 0)) or _is_batch_of_one(value[0]) for outcome, value in found
        )


def _is_equal(a: Any, b: Any) -> bool:
    first, second = as_tensor(a), as_tensor(b)
    return first.shape == second.shape and torch.equal(first, like(second, first))


def _integers_differ(samples: Sequence[Sample]) -> bool:
    values = [as_tensor(sample.value) for sample in samples]
    return not values[0].is_floating_point() and not all(_is_equal(v, values[0]) for v in values)


def _is_batch_of_one(entry: Any) -> bool:
    items = children(entry)
    if items is not None:
        return bool(items) and all(map(_is_batch_of_one, items.values()))
    return isinstance(entry, Tensor | np.ndarray) and (entry.ndim == 0 or len(entry) == 1)


def _as_type_of(model: Any, merged: Tensor) -> Any:
    if isinstance(model, Tensor):
        return merged.to(model.dtype) if model.is_floating_point() else merged
    if isinstance(model, np.ndarray | np.generic):
        return merged.cpu().numpy()[()]
    return merged.tolist()
