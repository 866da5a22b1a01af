import dataclasses
import functools
import random
import signal
import sys
import time

import lightning.pytorch as pl
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from lightning_memguard import HostGuard, explain
from lightning_memguard.diagnosis.advice.host import FEWER_WORKERS
from lightning_memguard.host import loaders
from lightning_memguard.host import watch as host_watch
from lightning_memguard.probes import host
from lightning_memguard.probes.prefetch import Prefetch
from lightning_memguard.probes.process import SharedMemory
from lightning_memguard.probes.workers import worker_memory, worker_pids
from lightning_memguard.trainer import checkpoint
from lightning_memguard.units import MIB
from tests.host.data import Rows, Stream, end_by
from tests.host.tools import Model, Validated, kinds, of_kind, set_cgroup
from tests.support.isolation import run_isolated
from tests.support.trainers import quiet_trainer

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks workers"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


def set_private_memory(monkeypatch, bytes_of):
    def measured(*, fresh):
        memory = worker_memory(fresh=fresh)
        return memory and dataclasses.replace(memory, private_bytes=bytes_of(memory.pids))

    monkeypatch.setattr(host, "worker_memory", measured)


@pytest.fixture
def _heavy_workers(monkeypatch):
    set_private_memory(monkeypatch, lambda pids: 4000 * MIB * len(pids))


class Lazy:
    """Draws each index as it is asked for, from the generator that dropout uses."""

    def __len__(self):
        return 12

    def __iter__(self):
        return (torch.randint(12, ()).item() for _ in range(12))


class Eager(Lazy):
    def __iter__(self):
        return iter(torch.randperm(12).tolist())


def fit(guard, make_loader, **options):
    class Reloading(Model):
        def train_dataloader(self):
            return make_loader()

    pl.seed_everything(0, verbose=False)
    model = Reloading()
    quiet_trainer(*filter(None, [guard]), max_epochs=3, **options).fit(model)
    return model, (torch.rand(()).item(), random.random(), np.random.rand())


@pytest.mark.usefixtures("_heavy_workers")
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("loading", "options"),
    [
        ({"shuffle": True, "batch_size": 2}, {}),
        ({"sampler": Lazy()}, {"limit_train_batches": 5}),
        ({"sampler": Eager(), "batch_size": None}, {"reload_dataloaders_every_n_epochs": 2}),
    ],
    ids=["shuffled", "lazy-unfinished", "eager-reloaded"],
)
def test_fewer_workers_keep_samples_order_and_random_numbers(loading, options, persistent):
    make = functools.partial(
        DataLoader, Rows(12), num_workers=2, persistent_workers=persistent, **loading
    )
    guard = HostGuard(limit="1MiB", reduce_workers=True)
    expected, expected_draws = fit(None, make, **options)
    model, draws = fit(guard, make, **options)
    assert [set(model.column(1, epoch=epoch)) for epoch in range(3)] == [{2}, {1}, {1}]
    assert model.column(0) == expected.column(0)
    assert draws == expected_draws
    assert torch.equal(model.layer.weight, expected.layer.weight)
    assert len(set(model.column(3))) == len(model.column(3)), "augmentation repeats itself"
    assert kinds(guard) == ["host_pressure", "workers_reduced"]
    assert "augmentation" in guard.events[1].message


@pytest.mark.usefixtures("_heavy_workers")
@pytest.mark.parametrize(("persistent", "prefetch"), [(False, [4, 2, 1]), (True, [4, 4, 4])])
def test_by_default_only_the_prefetch_is_lowered_and_no_sample_changes(
    persistent, prefetch, monkeypatch
):
    def make():
        options = {"num_workers": 2, "prefetch_factor": 4, "persistent_workers": persistent}
        return DataLoader(Rows(12), sampler=Lazy(), **options)

    def note(trainer, *_):
        seen[trainer.current_epoch] = trainer.train_dataloader.prefetch_factor

    monkeypatch.setattr(loaders, "prefetches", lambda *_: [Prefetch(1000 * MIB, 4, 2, 4)])
    guard, seen = HostGuard(limit="1MiB"), {}
    guard.on_train_batch_start = note
    expected, expected_draws = fit(None, make, limit_train_batches=3)
    model, draws = fit(guard, make, limit_train_batches=3)
    assert list(seen.values()) == prefetch
    assert (model.seen, draws) == (expected.seen, expected_draws)


@pytest.mark.parametrize(
    ("workers", "persistent", "joining"),
    [([3], True, 3), ([3], False, 3), ([1], True, 0), ([2, 2], True, 4), ([2, 2], False, 0)],
)
def test_validation_s_workers_are_announced_if_they_would_pass_the_limit(
    workers, persistent, joining, monkeypatch
):
    monkeypatch.setattr(host_watch, "worker_pids", lambda: [1])
    monkeypatch.setattr(host, "_workers_bytes", lambda _: 200 * MIB)
    set_cgroup(monkeypatch, 450)
    validation = [
        DataLoader(Rows(1), num_workers=n, persistent_workers=persistent) for n in workers
    ]
    guard = HostGuard()
    trainer = quiet_trainer(guard, max_steps=2)
    trainer.fit(Validated(), DataLoader(Rows(), num_workers=1), validation)
    assert [(event.kind, event.step) for event in guard.events] == [("host_pressure", 0)][:joining]
    assert all(f"start {joining} workers" in event.message for event in guard.events)


@pytest.mark.usefixtures("_heavy_workers")
@pytest.mark.parametrize("fails", [False, True])
def test_loaders_are_halved_while_pressure_lasts_and_then_restored(fails):
    def each(model):
        if fails and model.current_epoch == 2 and model.trainer.validating:
            raise ZeroDivisionError

    train = DataLoader(Rows(4), num_workers=4, persistent_workers=True)
    val = DataLoader(Rows(2), num_workers=2)
    before, others = [dict(vars(train)), dict(vars(val))], worker_pids()
    guard = HostGuard(limit="1MiB", reduce_workers=True)
    model, trainer = Validated(each), quiet_trainer(guard, max_epochs=3)
    if fails:
        with pytest.raises(ZeroDivisionError):
            trainer.fit(model, train, val)
    else:
        trainer.fit(model, train, val)
        assert set(worker_pids()) <= set(others)
    assert model.column(1)[::4] == [4, 2, 1]
    assert model.column(1, "validate")[::2] == [2, 1, 1]
    assert [vars(train), vars(val)] == before


def hold_ballast(worker_id):
    global ballast
    ballast = np.ones(100 * MIB, np.uint8)


def fit_with_real_ballast():
    guard, model = HostGuard(limit=host.rss_bytes() + 150 * MIB, reduce_workers=True), Model()
    loader = DataLoader(Rows(), num_workers=2, worker_init_fn=hold_ballast)
    model.each = lambda _: time.sleep(0.03)
    quiet_trainer(guard, max_epochs=2).fit(model, loader)
    return kinds(guard), model.column(1)


def test_the_workers_real_memory_counts_against_the_limit():
    events, counts = run_isolated(fit_with_real_ballast)
    assert events == ["host_pressure", "workers_reduced"]
    assert counts == [2] * 8 + [1] * 8


class OwnLoader(DataLoader):
    def __iter__(self):
        return super().__iter__()


@pytest.mark.usefixtures("_heavy_workers")
@pytest.mark.parametrize(
    ("loader", "options", "words"),
    [
        (DataLoader(Stream(), num_workers=2), {"reduce_workers": True}, "IterableDataset"),
        (OwnLoader(Rows(), num_workers=2), {"reduce_workers": True}, "OwnLoader"),
        (DataLoader(Rows(), num_workers=2), {}, FEWER_WORKERS),
    ],
)
def test_some_loaders_only_get_advice(loader, options, words):
    guard, model = HostGuard(limit="1MiB", **options), Model()
    quiet_trainer(guard, max_epochs=2).fit(model, loader)
    (event,) = guard.events
    assert words in event.message
    assert model.column(1) == [2] * 16


def test_light_workers_are_left_alone(monkeypatch):
    set_private_memory(monkeypatch, lambda pids: MIB)
    monkeypatch.setattr(host, "resident_bytes", lambda pids: worker_memory().resident_bytes)
    guard = HostGuard(limit="1MiB", reduce_workers=True)
    quiet_trainer(guard, max_epochs=2).fit(Model(), DataLoader(Rows(), num_workers=2))
    assert kinds(guard) == ["host_pressure"]


@pytest.mark.parametrize(
    ("total_mib", "workers", "nested", "warns"),
    [(4, 2, False, True), (4, 2, True, True), (6, 2, False, False), (1, 0, False, False)],
)
def test_shared_memory_is_checked_at_the_first_batch(
    total_mib, workers, nested, warns, monkeypatch
):
    monkeypatch.setattr(host, "shared_memory", lambda: SharedMemory(0, total_mib * MIB))

    class Wide(Model):
        def training_step(self, batch, batch_idx):
            return self.layer.weight.sum()

    rows = TensorDataset(torch.zeros(1, MIB // 8).expand(16, -1))
    loader, guard = DataLoader(rows, batch_size=2, num_workers=workers), HostGuard()
    quiet_trainer(guard).fit(Wide(), {"a": DataLoader(Rows()), "b": loader} if nested else loader)
    warnings = of_kind(guard, "shared_memory_low")
    assert [(event.step, "5 MiB" in event.message) for event in warnings] == [(0, True)] * warns


@pytest.mark.parametrize(
    ("number", "used_mib", "context", "words", "cause"),
    [
        (9, 850, "fork", "signal: Killed. The likely cause is the kernel's OOM", "host_memory"),
        (9, 100, "fork", "memory was not short", "host_memory"),
        (getattr(signal, "SIGBUS", 7), 100, "fork", "shared memory ran out", "shared_memory"),
        (9, 850, "forkserver", "signal: Killed", "host_memory"),
    ],
)
def test_a_worker_that_dies_in_the_first_batch(
    number, used_mib, context, words, cause, monkeypatch
):
    # Without its SIGCHLD handler, torch looks for dead workers every 5 seconds.
    monkeypatch.setattr(_MultiProcessingDataLoaderIter._try_get_data, "__defaults__", (0.05,))
    set_cgroup(monkeypatch, used_mib)
    rows, guard = Rows(at=0, call=functools.partial(end_by, number)), HostGuard()
    with pytest.raises(RuntimeError, match="DataLoader worker") as caught:
        quiet_trainer(guard).fit(
            Model(), DataLoader(rows, num_workers=1, multiprocessing_context=context)
        )
    assert words in str(caught.value)
    assert "Last readings" in str(caught.value)
    assert kinds(guard) == ["worker_died"]
    assert explain(caught.value).cause == cause


@pytest.mark.parametrize("during", ["step", "probe", "checkpoint"])
def test_a_death_is_explained_wherever_the_signal_handler_raises(during, monkeypatch):
    # torch installs the handler once, and an earlier Trainer has taken it away.
    monkeypatch.setattr(signal_handling, "_SIGCHLD_handler_set", False)
    others = set(worker_pids())

    def kill_and_wait(*_):
        set_cgroup(monkeypatch, 100, oom_kills=1)
        (pid,) = set(worker_pids()) - others
        psutil.Process(pid).kill()
        time.sleep(60)

    def each(model):
        if during == "step":
            kill_and_wait()
        elif during == "probe":
            monkeypatch.setattr(host, "job_memory", kill_and_wait)
        else:
            monkeypatch.setattr(checkpoint, "save_checkpoint", kill_and_wait)

    set_cgroup(monkeypatch, 100)
    guard = HostGuard(limit="1MiB")
    with pytest.raises(RuntimeError, match="cgroup counted a kill"):
        quiet_trainer(guard).fit(Model(each), DataLoader(Rows(), num_workers=1))
    assert kinds(guard) == ["worker_died"]


def lose_a_worker_in_a_launched_rank():
    _MultiProcessingDataLoaderIter._try_get_data.__defaults__ = (0.05,)
    rows = Rows(at=0, call=functools.partial(end_by, 9))
    loader = DataLoader(rows, num_workers=1, multiprocessing_context="fork")
    with pytest.raises(torch.multiprocessing.ProcessRaisedException) as caught:
        quiet_trainer(HostGuard(), strategy="ddp_fork", devices=1).fit(Model(), loader)
    return str(caught.value)


def test_a_death_is_explained_in_a_launched_rank():
    assert "Last readings" in run_isolated(lose_a_worker_in_a_launched_rank)


def test_other_errors_are_left_as_they_are():
    def fail(_):
        raise RuntimeError("the DataLoader worker is innocent")

    guard = HostGuard()
    with pytest.raises(RuntimeError, match=r"innocent$"):
        quiet_trainer(guard).fit(Model(fail), DataLoader(Rows()))
    assert of_kind(guard, "worker_died") == []
