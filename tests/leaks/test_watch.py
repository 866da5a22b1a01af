"""The decisions, on plain values: a list that gains a MiB a batch, unless a test says otherwise."""

import random
from types import MappingProxyType, SimpleNamespace

import pytest

from lightning_memguard.diagnosis.advice import leaks as advice
from lightning_memguard.leaks import watch
from lightning_memguard.leaks.holders import HeapSnapshot
from lightning_memguard.leaks.messages import describe_leak
from lightning_memguard.leaks.sizing import Held
from lightning_memguard.leaks.tracker import LeakTracker
from lightning_memguard.units import MIB


@pytest.fixture(autouse=True)
def _no_garbage(monkeypatch):
    """These runs have none, and a collection takes longer than all their batches."""
    monkeypatch.setattr(watch, "gc", SimpleNamespace(collect=lambda: 0))


class Run:
    ending = flushed = False
    amounts = MappingProxyType({})

    def __init__(self, curve=lambda batch: batch, *, resource="host", limit=10**6, epoch=10**9):
        self.curve, self.resource, self.limit, self.epoch = curve, resource, limit * MIB, epoch
        self.released, self.named, self.snapshots, self.checks = False, True, 0, 0

    def read(self, resource):
        resident = resource == "free_heap" and self.resource == "host"
        return self.curve(self.batch) * MIB if resource == self.resource or resident else 0

    def headroom(self, resource):
        return self.limit, self.limit - self.read(resource)

    def take_snapshot(self, earlier):
        self.snapshots += 1
        amounts = {self.resource: self.read(self.resource), **self.amounts}
        return HeapSnapshot({("Lit", ".outputs"): Held(amounts)} if self.named else {})

    def batches_to_epoch_end(self):
        return self.epoch_start + self.epoch - self.batch

    def records_operators(self):
        return False

    def is_cleared_each_epoch(self, holder):
        return self.released

    def is_cleared_in_steps(self, holder):
        return self.flushed

    def leaks(self, batches):
        tracker, found, self.batch = LeakTracker(32 * MIB, 350), {}, 1
        while self.batch < batches and self.read(self.resource) < self.limit:
            self.step, self.checks = self.batch // 2, self.checks + 1
            self.epoch_start = (self.batch - 1) // self.epoch * self.epoch
            self.previous_epoch_start = max(0, self.epoch_start - self.epoch)
            found.update((self.batch, leak) for leak in tracker.check(self, []))
            self.batch = min(self.batch + tracker.gap, self.epoch_start + self.epoch + 1)
        return found


@pytest.mark.parametrize("resource", ["host", "device", "shared"])
def test_a_steady_leak_is_reported_once(resource):
    run = Run(resource=resource)
    ((batch, leak),) = run.leaks(20_000).items()
    assert batch <= 400
    assert (leak.resource, leak.culprit, run.snapshots) == (resource, "Lit.outputs", 2)


def test_the_headline_counts_in_logged_steps():
    (leak,) = Run(limit=10_360).leaks(400).values()
    text = describe_leak(leak, training=True).splitlines()[0]
    assert "by 2 MiB a step since step 0" in text
    assert text.endswith("the limit of 10.1 GiB is 5,000 steps away.")


def test_it_repeats_when_much_faster():
    first, second = Run(lambda batch: batch + 9 * max(0, batch - 2000)).leaks(2800).values()
    assert second.growth.rate > 4 * first.growth.rate


def test_it_repeats_when_much_nearer():
    leaks = list(Run(limit=5000).leaks(9000).values())
    assert 2 <= len(leaks) <= 4
    assert 100 < leaks[1].batches_left < leaks[0].batches_left / 10


@pytest.mark.parametrize("onset", [0, 1000])
def test_a_fast_leak_is_reported_before_the_limit(onset):
    leaks = Run(lambda batch: 20 * max(0, batch - onset), limit=2500).leaks(9000)
    assert next(iter(leaks.values())).batches_left > 10


@pytest.mark.parametrize("epoch", [100, 340, 360, 400, 1000])
def test_outputs_cleared_each_epoch_cost_few_snapshots_and_no_event(epoch):
    run = Run(lambda batch: (batch - 1) % epoch, epoch=epoch)
    run.released = True
    assert run.leaks(20 * epoch) == {}
    assert run.snapshots <= 4


def test_cleared_outputs_are_reported_if_they_will_not_fit():
    run = Run(epoch=5000, limit=4000)
    run.released = True
    (leak,) = run.leaks(400).values()
    assert leak.cause.endswith(advice.cleared_holder_cure("other", {}, "host"))


@pytest.mark.parametrize(
    ("resource", "amounts", "fix"),
    [
        ("device", {"nodes": 900}, "detach()"),
        ("shared", {"tensors": 300}, "clone()"),
        ("host", {"unviewed": 1000 * MIB}, "clone()"),
        ("host", {"tensors": 300}, "running result"),
    ],
)
def test_the_fix_fits_what_is_held_although_a_hook_clears_it(resource, amounts, fix):
    run = Run(resource=resource, epoch=5000, limit=4000)
    run.released, run.amounts = True, amounts
    (leak,) = run.leaks(400).values()
    assert leak.cause.endswith(advice.cleared_holder_cure("other", amounts, resource))
    assert fix in leak.cause


@pytest.mark.parametrize(
    ("holder", "graphs_a_batch", "culprit"),
    [
        (None, 0.1, "compile"),
        (("linecache", ".cache"), 0.1, "compile"),
        (("Lit", ".outputs"), 0.1, "Lit.outputs"),
        (None, 0.005, "host"),
    ],
)
def test_recompilation_is_blamed_after_the_users_objects(holder, graphs_a_batch, culprit):
    class Compiling(Run):
        def take_snapshot(self, earlier):
            held = {holder: Held({"host": self.read("host")})} if holder else {}
            lengths = {("linecache", ".cache"): self.batch}
            return HeapSnapshot(held, lengths, compiled_graphs=int(graphs_a_batch * self.batch))

    (leak,) = Compiling().leaks(400).values()
    assert leak.culprit == culprit


def test_more_child_processes_explain_descriptors_that_no_object_holds():
    class Forking(Run):
        def read(self, resource):
            return {"children": 0.1, "descriptors": 0.6}.get(resource, 0) * self.batch

    run = Forking(resource="descriptors")
    run.named = False
    assert [(leak.resource, leak.culprit) for leak in run.leaks(900).values()] == [
        ("children", "children")
    ]


def test_clearing_that_does_not_happen_is_an_excuse_for_one_epoch():
    run = Run(epoch=1000)
    run.released = True
    ((batch, leak),) = run.leaks(3000).items()
    assert 1000 < batch < 1100
    assert leak.cause.endswith(advice.holder_cure("other", {}))


@pytest.mark.parametrize(("limit", "events"), [(10**6, 0), (1500, 1)])
def test_shared_memory_of_other_processes_matters_only_near_the_limit(limit, events):
    run = Run(resource="shared", limit=limit)
    run.named = False
    assert len(run.leaks(1000)) == events


@pytest.mark.parametrize("period", [15, 17, 47, 63, 65, 71, 73, 95, 97, 300])
def test_a_buffer_that_is_emptied_every_few_steps_is_no_leak(period):
    assert Run(lambda batch: 4 * (batch % period)).leaks(6000) == {}


def test_a_buffer_that_the_step_empties_may_take_half_the_headroom():
    run = Run(limit=4000)
    run.flushed = True
    assert 1700 < next(iter(run.leaks(2100))) < 2000


def test_swings_of_70_mib_are_no_leak():
    rng = random.Random(0)
    swings = [70 * rng.random() for _ in range(50_000)]
    run = Run(swings.__getitem__)
    assert run.leaks(49_000) == {}
    assert run.snapshots <= 2


def test_a_healthy_run_is_read_rarely_and_never_searched():
    run = Run(lambda batch: 700)
    assert run.leaks(64_000) == {}
    assert run.snapshots == 0
    assert run.checks < 1100
