"""Runs a model twice in a process of its own: free, and with MemGuard under a real memory cap."""

import gc
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass

import lightning.pytorch as pl
import pytest
import torch

from lightning_memguard import MemGuard
from lightning_memguard.probes.data_cap import can_cap_host, host_cap, prepare_host
from lightning_memguard.units import MIB
from tests.support.isolation import run_isolated
from tests.support.steps import quick_collections
from tests.support.trainers import quiet_trainer

needs_cap = pytest.mark.skipif(not can_cap_host(), reason="only Linux can cap the host's memory")


class Trained(pl.LightningModule):
    """SGD, because Adam would hide a gradient of the wrong scale."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


@dataclass
class Comparison:
    """The largest differences from the free run, and what the guard said.

    Attributes:
        moved: How far the free run moved its state, for scale.
        state: In the parameters and buffers.
        logged: In each logged value.
        predicted: In the predictions, if there were any.
    """

    moved: float
    state: float
    logged: dict
    predicted: float | None
    events: list

    @property
    def kinds(self):
        return Counter(event.kind for event in self.events)

    def said(self, kind):
        return "\n".join(event.message for event in self.events if event.kind == kind)


def _state(module):
    return torch.cat([value.flatten().double() for value in module.state_dict().values()])


def _run(make, cap, *callbacks):
    torch.manual_seed(0)
    module, train, held_out = make()
    start, predictions = _state(module), None
    trainer = quiet_trainer(*callbacks, precision="64-true")
    gc.collect()
    with cap:
        trainer.fit(module, train, held_out)
        logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
        if held_out is not None:
            predictions = torch.cat([rows.flatten() for rows in trainer.predict(module, held_out)])
    return _state(module) - start, logged, predictions


def _compare(make, headroom_mib):
    prepare_host()
    guard = MemGuard(summary=False)
    # The free run is first, so that the libraries have made their own allocations.
    update, logged, predictions = _run(make, nullcontext())
    with quick_collections():
        ours, our_logs, our_predictions = _run(make, host_cap(headroom_mib * MIB), guard)
    return Comparison(
        moved=float(update.abs().max()),
        state=float((ours - update).abs().max()),
        logged={name: abs(our_logs[name] - value) for name, value in logged.items()},
        predicted=None
        if predictions is None
        else float((our_predictions - predictions).abs().max()),
        events=list(guard.events),
    )


def compare(make, *, headroom_mib):
    """`make()` gives a module, its training loader, and one to validate and predict, or None."""
    found = run_isolated(_compare, make, headroom_mib, timeout=200)
    assert found.kinds["oom_recovered"], "the cap never struck"
    assert found.moved > 1e-3
    return found


def assert_same(found, tolerance=1e-10):
    for kind in ("inexact_split", "unverified_split", "amp_enabled", "notice"):
        assert not found.said(kind)
    assert found.state < tolerance
    assert found.logged
    assert found.logged == pytest.approx(dict.fromkeys(found.logged, 0), abs=100 * tolerance)
    assert (found.predicted or 0) < 100 * tolerance
