"""The observer sees each kind of side effect and undoes those in memory. Pure code has none."""

import collections
import dataclasses
import functools
import io
import itertools
import logging
import math
import queue
import random
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from lightning_memguard.recovery.result import UnknownCode
from lightning_memguard.snapshot.known_state import KnownState
from lightning_memguard.snapshot.observer import Observer
from lightning_memguard.snapshot.user_code import UserCode

NOTES = []
CALLS = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


def make_counter():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


class Stateful(nn.Module):
    shared = 0

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(2, 2), nn.BatchNorm1d(2)
        self.number, self.items, self.members, self.table = 0, [1], {1}, {"a": [0]}
        self.recent, self.slotted = collections.deque([1, 2], 2), Slotted()
        self.array, self.large, self.tensor = np.zeros(3), np.zeros(200_000), torch.zeros(3)
        self.generator, self.iterator = torch.Generator(), itertools.cycle([1, 2])
        self.file, self.queue, self.advance = io.StringIO(), queue.Queue(), make_counter()
        self.partial = functools.partial(list.append, [])

    def state(self):
        tensors = [each.tolist() for each in (*self.state_dict().values(), self.tensor)]
        containers = self.items, self.members, self.table, self.recent, self.partial.args, NOTES
        draws = self.generator.get_state().tolist(), random.getstate(), np.random.get_state()[2]
        numbers = self.number, self.slotted, Stateful.shared, CALLS, vars(self).get("new")
        return repr(
            (
                tensors,
                containers,
                draws,
                numbers,
                self.array,
                self.advance.__closure__[0].cell_contents,
            )
        )


def count_globally(model):
    global CALLS
    CALLS += 1


UNDOABLE = {
    "self.number": lambda m: setattr(m, "number", 1),
    "self.new": lambda m: setattr(m, "new", 1),
    "self.items": lambda m: m.items.append(2),
    "self.members": lambda m: m.members.add(2),
    "self.table": lambda m: m.table["a"].__setitem__(0, 1),
    "self.recent": lambda m: m.recent.append(3),
    "self.slotted.count": lambda m: setattr(m.slotted, "count", 1),
    "self.array": lambda m: m.array.fill(1),
    "self.tensor": lambda m: m.tensor[1:].add_(1),
    "self.layer.weight": lambda m: m.layer.weight.data.mul_(2),
    "self.layer.bias": lambda m: setattr(m.layer.bias, "data", torch.ones(2)),
    "self.norm.running_mean": lambda m: m.norm(torch.rand(4, 2)),
    "self.generator": lambda m: torch.rand(1, generator=m.generator),
    "self.partial.args": lambda m: m.partial(1),
    "count": lambda m: m.advance(),
    "Stateful.shared": lambda m: setattr(Stateful, "shared", Stateful.shared + 1),
    "NOTES": lambda m: NOTES.append(1),
    "CALLS": count_globally,
    "Python's random generator": lambda m: random.random(),
    "NumPy's random generator": lambda m: np.random.rand(),
}


def observe(model, step):
    observer = Observer(UserCode(model), {"self": model}, lambda _: None, (), math.inf)
    with observer.running():
        step(model)
    return observer


@pytest.mark.parametrize("name", UNDOABLE)
def test_a_change_is_named_and_undone_and_from_then_on_saved_beforehand(name):
    model, known = Stateful(), KnownState()
    before = model.state()
    observer = observe(model, UNDOABLE[name])
    changes = [effect.change for effect in observer.effects()]
    assert name in [change.name for change in changes]
    assert model.state() != before
    observer.snapshot.restore()
    assert (model.state(), observer.effects()) == (before, [])

    known.learn(changes)
    known.save()
    UNDOABLE[name](model)
    known.restore()
    assert model.state() == before


def write_indirectly(model):
    getattr(np, "sa" + "ve")("array.npy", model.array)


@pytest.mark.parametrize(
    ("kind", "step"),
    [
        ("print", lambda m: print(end="")),
        ("print", lambda m: logging.getLogger("model").debug("a step")),
        ("file", lambda m: torch.save(m.tensor, "tensor.pt")),
        ("file", lambda m: m.file.write("a step")),
        ("file", lambda m: m.queue.put(1)),
        pytest.param(
            "file",
            write_indirectly,
            marks=pytest.mark.skipif(sys.platform != "linux", reason="/proc"),
        ),
        ("unsaved", lambda m: next(m.iterator)),
        ("unsaved", lambda m: m.large.fill(1)),
    ],
)
def test_what_cannot_be_undone_is_seen(kind, step):
    assert observe(Stateful(), step).effects()[0].kind == kind


def pure(model):
    import colorsys  # noqa: F401

    warnings.warn("once", stacklevel=1)
    local = [Slotted(), nn.ReLU()]
    local.append(model.layer(torch.rand(3, 2)).add_(1))
    model.number = 0
    return next(model.parameters())


@pytest.mark.filterwarnings("ignore:once")
def test_local_work_imports_and_warnings_are_no_effect():
    assert observe(Stateful(), pure).effects() == []


def build():
    self = Slotted()
    return self


def test_a_local_variable_that_is_named_self_is_no_effect():
    assert observe(Stateful(), lambda model: build()).effects() == []


def test_the_two_sides_of_a_conditional_expression_are_different_paths():
    model = Stateful()
    code, paths = UserCode(model), []
    for model.number in (0, 1, 0):
        observer = Observer(code, {}, lambda _: None, (), 0)
        with observer.running():
            choose(model)
        paths.append(observer.tracer.path)
    assert paths[0] == paths[2] != paths[1]


def choose(model):
    return model.items if model.number else model.table


class Closing:
    def __init__(self, closed):
        self.closed = closed

    def __del__(self):
        self.closed.append(True)


def finalized(closed):
    weakref.finalize(owner := nn.ReLU(), lambda: closed.append(True))
    return owner


@pytest.mark.parametrize("make", [Closing, finalized])
def test_a_finalizer_finishes_although_its_code_stops_the_pass(make):
    closed = []
    owners, tracer = [make(closed)], Observer(UserCode(Stateful()), {}, print, (), 0).tracer
    stopping = tracer.stopping_outside(set(), UnknownCode.stop)
    with pytest.raises(UnknownCode), stopping, tracer.running():
        owners.clear()
    assert closed == [True]


def test_a_debugger_s_trace_function_goes_on_getting_its_lines():
    lines, previous = [], sys.gettrace()

    def trace(frame, event, arg):
        if frame.f_code is choose.__code__:
            lines.append(event)
            return trace
        return None

    sys.settrace(trace)
    try:
        observer = observe(Stateful(), choose)
        after = sys.gettrace()
    finally:
        sys.settrace(previous)
    assert (lines, after, observer.tracer.is_complete) == (["call", "line", "return"], trace, True)
    assert observer.tracer.path
