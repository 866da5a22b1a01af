"""Containers whose attributes are more than their items."""

from collections import UserDict

import pytest
import torch

from lightning_memguard.containers import lost_attribute, map_leaves


class Fields(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


class Counted(list):
    def __init__(self, items):
        super().__init__(items)
        self.count = len(items)


def test_an_attribute_that_is_an_item_follows_it():
    original = Fields(rows=torch.ones(2))
    doubled = map_leaves(lambda leaf: 2 * leaf, original)
    assert (doubled.rows.tolist(), original.rows.tolist()) == ([2, 2], [1, 1])


@pytest.mark.parametrize(
    ("node", "name"),
    [(Fields(rows=1), None), (UserDict(rows=1), None), ({"rows": Counted([1])}, "count")],
)
def test_any_other_attribute_is_named(node, name):
    assert lost_attribute(node) == name
