"""Batches split in their own containers, and the pieces join to the whole."""

import dataclasses
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from itertools import pairwise
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, default_collate

from lightning_memguard import OOMRecovery
from lightning_memguard.containers import children
from lightning_memguard.recovery.batch import cost_of, fresh_copy
from lightning_memguard.recovery.splitting.merging import Merge, Outcome, RuleSearch
from lightning_memguard.recovery.splitting.micro_batch import RowRange
from lightning_memguard.recovery.splitting.rows import UnsplittableError, find_rows
from tests.support.steps import Limit, Net, assert_exact, fit, loader, padded_data

quick = settings(max_examples=80, deadline=None, derandomize=True, database=None)
Pair = namedtuple("Pair", "a b")


@dataclass(frozen=True)
class Fields:
    a: object
    b: object


CONTAINERS = [
    lambda a, b: (a, b),
    lambda a, b: [a, b],
    lambda a, b: {"a": a, "b": b},
    lambda a, b: OrderedDict(a=a, b=b),
    lambda a, b: UserDict(a=a, b=b),
    lambda a, b: MappingProxyType({"a": a, "b": b}),
    lambda a, b: SimpleNamespace(a=a, b=b),
    Pair,
    Fields,
]
# Each makes a field from the ids of its rows.
COLUMNS = [
    lambda ids: torch.tensor(ids),
    lambda ids: torch.tensor(ids).double()[:, None].repeat(1, 17),
    lambda ids: np.array(ids),
    lambda ids: [f"text {i}" for i in ids],
    lambda ids: tuple(f"name {i}" for i in ids),
    lambda ids: [torch.full((20 + i, 19), i) for i in ids],
    lambda ids: [{"boxes": torch.full((20 + i, 19), i), "id": i} for i in ids],
]
SHARED = [lambda _: None, lambda _: "train", lambda _: torch.ones(23), lambda _: torch.tensor(0.5)]


def nest(container, a, b):
    return lambda ids: container(a(ids), b(ids))


def nested(inner):
    return st.builds(nest, st.sampled_from(CONTAINERS), inner, inner)


fields = st.recursive(st.sampled_from(COLUMNS + SHARED), nested, max_leaves=4)
layouts = st.builds(nest, st.sampled_from(CONTAINERS), fields, st.sampled_from(COLUMNS))


def assert_same(a, b):
    assert type(a) is type(b)
    if (items := children(a)) is None:
        assert np.array_equal(a, b)
    else:
        assert items.keys() == children(b).keys()
        for key, item in items.items():
            assert_same(item, children(b)[key])


def whole(batch, expected, min_rows=1):
    rows = find_rows(batch, expected)
    return RowRange(cost_of(batch), batch, rows, 0, rows.count, min_rows, 1)


@pytest.mark.slow
@quick
@given(layouts, st.integers(3, 12), st.integers(2, 13), st.integers(1, 3))
def test_each_piece_is_the_batch_of_its_rows(layout, rows, count, min_rows):
    batch = layout(range(rows))
    pieces = whole(batch, rows, min_rows).split(count)
    assert [pieces[0].start, pieces[-1].stop] == [0, rows]
    assert all(a.stop == b.start and 0 <= a.rows - b.rows <= 1 for a, b in pairwise(pieces))
    assert min(piece.rows for piece in pieces) >= min_rows
    for piece in pieces:
        assert_same(fresh_copy(piece.data()), layout(range(piece.start, piece.stop)))
    assert_same(batch, layout(range(rows)))


@pytest.mark.slow
@quick
@given(layouts, st.integers(5, 12), st.integers(2, 13))
def test_the_pieces_join_to_the_batch(layout, rows, count):
    def outcome(piece):
        unused = dict.fromkeys(field.name for field in dataclasses.fields(Outcome))
        given = {"values": {"output": piece.data()}, "terms": {}, "size": piece.rows}
        return Outcome(**unused | given)

    batch = whole(layout(range(rows)), rows)
    sample = batch.head(4)
    rules = RuleSearch(outcome(sample), list(map(outcome, sample.split(2))), 1e-6, None).rules
    join = Merge([outcome(piece) for piece in batch.split(count)], rules)
    assert not join.differing
    assert_same(join.values["output"], batch.data())


def images(count, height=lambda i: 9):
    return [torch.zeros(3, height(i), 9) for i in range(count)]


def targets(count, boxes):
    return [
        {"boxes": torch.zeros(boxes(i), 4), "labels": torch.zeros(boxes(i))} for i in range(count)
    ]


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(
    ("batch", "rows"),
    [
        ([torch.zeros(8, 3), torch.zeros(8)], 8),
        ([torch.zeros(2, 3), torch.zeros(2, 3)], 2),
        ({"prior": torch.zeros(10), "x": torch.zeros(8, 3), "y": torch.zeros(8)}, 8),
        ({"positions": torch.zeros(1, 7), "x": torch.zeros(8, 7)}, 8),
        ([[torch.zeros(8, 3), torch.zeros(8, 3)], torch.zeros(8)], 8),
        ((images(4, lambda i: 5 + i), targets(4, lambda i: i + 1)), 4),
        ((images(3, lambda i: 5 + i), targets(3, lambda i: i + 1)), 3),
        ((images(2), targets(2, lambda i: i + 1)), 2),
        (["one", "two", "three"], 3),
        (torch.zeros(1, 500, 8), 1),
    ],
)
def test_the_rows_are_found(batch, rows, known):
    assert find_rows(batch, rows if known else None).count == rows


def test_default_collate_makes_fields_of_a_pair_even_in_a_batch_of_two():
    batch = default_collate([(torch.zeros(3), (5, 6)), (torch.ones(3), (7, 8))])
    assert find_rows(batch, 2, is_collated=True).take(batch, 1, 2)[1] == [7, 8]


def test_targets_that_point_into_the_rows_are_not_passed_on_whole():
    class Detects(Net):
        def training_step(self, batch, batch_idx):
            z, (image, target) = self(batch[0]), batch[1].T
            return (z[image.long() % len(z), 0, 0] - target).square().mean()

    x = padded_data(11).tensors[0]
    boxes = torch.stack([torch.arange(17) % 11, torch.arange(17)], 1).double()
    with pytest.raises(torch.OutOfMemoryError, match="allow_inexact_split"):
        fit(Detects(Limit(3)), DataLoader([(x, boxes)], batch_size=None), OOMRecovery())


class Graph:
    def __init__(self):
        self.x = torch.zeros(9, 3)


@pytest.mark.parametrize(
    ("batch", "expected", "reason"),
    [
        ((pack_sequence([torch.zeros(3), torch.zeros(2)]), torch.zeros(2)), 2, "packed"),
        ((torch.zeros(30, 8, 5), torch.zeros(8)), 8, "second dimension"),
        ((torch.zeros(30, 8, 5), torch.zeros(8)), None, "time-first"),
        ((torch.zeros(30, 8), torch.zeros(30, 8)), 8, "time-first"),
        ({"x": torch.zeros(9, 3), "edge_index": torch.zeros(2, 14)}, None, "points into"),
        ((torch.zeros(9, 3), torch.zeros(2, 14).long(), torch.zeros(9)), None, "graph"),
        ((torch.eye(4).to_sparse(), torch.zeros(4)), 4, "sparse"),
        ((Graph(), torch.zeros(4)), 4, "Graph"),
        ([[torch.zeros(2, 3), torch.zeros(2, 3)], torch.zeros(2)], 2, "rows or of fields"),
        ({"img": torch.zeros(4, 3), "batch_idx": torch.zeros(9)}, 4, "points into"),
        ((torch.zeros(4, 300), torch.zeros(9), torch.zeros(9)), None, "largest field"),
        (7, None, "no tensor"),
    ],
)
def test_an_unclear_batch_dimension_is_refused(batch, expected, reason):
    with pytest.raises(UnsplittableError, match=reason):
        find_rows(batch, expected)


class TimeFirst(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step([field.transpose(0, 1) for field in batch], batch_idx)


def time_first():
    def collate(rows):
        return [torch.stack(field, 1) for field in zip(*rows, strict=True)]

    return DataLoader(padded_data(44), batch_size=11, collate_fn=collate)


def test_a_batch_that_cannot_be_split_names_split_batch():
    with pytest.raises(torch.OutOfMemoryError, match=r"time-first.*split_batch"):
        fit(TimeFirst(Limit(3)), time_first(), OOMRecovery())


def test_a_step_that_needs_its_batch_size_names_split_batch():
    model = Net(Limit(3), loss=lambda z, y: z.view(11, -1).mean())
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)raised RuntimeError.*split_batch"):
        fit(model, loader(), OOMRecovery())


@pytest.mark.parametrize("accumulate", [1, 2])
def test_split_batch(accumulate):
    def split_batch(batch, count):
        return list(zip(*(field.chunk(count, dim=1) for field in batch), strict=True))

    guard, limit = OOMRecovery(split_batch=split_batch), Limit(3, "backward")
    assert_exact(TimeFirst, limit, time_first(), guard, accumulate_grad_batches=accumulate)
