"""Peaks between two samples, and the limits that they are held against."""

import resource
import sys
import time

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_memguard import HostGuard, MemGuard, MemoryMonitor, load_run
from lightning_memguard.probes import allocator, sampler
from lightning_memguard.probes.process import peak_rss_bytes, status_bytes
from lightning_memguard.reporting import recorder
from lightning_memguard.units import MIB
from tests.callbacks.models import Model, loader
from tests.support.isolation import run_isolated, run_on_mock_cuda
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def fit_with_a_spike(hook):
    def spike(trainer, *_):
        if trainer.global_step >= 2:
            np.ones(150 * MIB, np.uint8)

    monitor = MemoryMonitor()
    trainer = quiet_trainer(monitor, LambdaCallback(**{hook: spike}))
    trainer.fit(Model(), loader(3))
    stored = load_run(monitor._folder).samples
    return monitor._history.peaks(), stored, peak_rss_bytes() / MIB


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_end"])
def test_the_peak_is_the_kernels_and_stays_for_other_readers(hook):
    peaks, stored, kernel_mib = run_isolated(fit_with_a_spike, hook)
    assert kernel_mib > stored.host_rss_mib.max() + 140
    for peak in (peaks["host_peak_mib"], stored.host_peak_mib.max()):
        assert peak == pytest.approx(kernel_mib, abs=2)


def test_the_device_peak_is_read_once_more_at_the_end(monkeypatch):
    def set_peak(mib):
        memory = allocator.DeviceMemory(MIB, MIB, peak_bytes=mib * MIB)
        return lambda *_: monkeypatch.setattr(allocator, "device_memory", lambda device: memory)

    monitor = MemoryMonitor()
    peaks = LambdaCallback(setup=lambda *_, **__: set_peak(500)(), on_train_end=set_peak(900))
    trainer = quiet_trainer(peaks, monitor)
    readers = {"device": lambda: sampler._device(torch.device("cuda"))}
    monkeypatch.setattr(recorder, "column_readers", lambda device: readers)
    trainer.fit(Model(), loader(2))
    assert list(monitor.history().device_peak_mib) == [500, 500, 900]


def fit_under_a_ulimit(name, field):
    quiet_trainer().fit(Model(), loader(1))
    limit = status_bytes(field) + 200 * MIB
    resource.setrlimit(getattr(resource, name), (limit, resource.RLIM_INFINITY))
    guard = MemGuard(recovery=False, stall=False, host=HostGuard(limit="900GiB"))
    quiet_trainer(guard).fit(Model(), loader(3))
    resource.setrlimit(getattr(resource, name), (resource.RLIM_INFINITY,) * 2)
    return limit / MIB, guard.history(), guard.events


@pytest.mark.parametrize(("name", "field"), [("RLIMIT_DATA", "VmData"), ("RLIMIT_AS", "VmSize")])
def test_a_ulimit_is_the_hosts_limit(name, field):
    limit_mib, history, events = run_isolated(fit_under_a_ulimit, name, field)
    assert set(history.host_limit_mib) == {limit_mib}
    assert list(history.host_available_mib) == pytest.approx([200] * len(history), abs=30)
    assert events == []


def step_peaks(stage, interval, accumulate):
    """Step 2 takes 160 MiB for a moment, and step 5 takes 80."""

    class Spiky(Model):
        def spike(self, index):
            if mib := {2: 160, 5: 80}.get(index):
                held = np.ones(mib * MIB, np.uint8)
                time.sleep(0.1)
                del held

        def training_step(self, batch, index):
            self.spike(None if index % accumulate else index // accumulate)
            return super().training_step(batch, index)

        def predict_step(self, batch, batch_idx):
            self.spike(batch_idx)

    guard = MemGuard(recovery=False, verbose=False)
    trainer = quiet_trainer(guard, log_every_n_steps=interval, accumulate_grad_batches=accumulate)
    getattr(trainer, stage)(Spiky(), loader(9 * accumulate))
    rows = guard.history().dropna(subset="step_peak_mib")
    return list(rows.step_peak_mib - rows.host_rss_mib), peak_rss_bytes() / MIB - rows.host_rss_mib


@pytest.mark.parametrize(
    ("stage", "interval", "accumulate", "expected"),
    [
        ("fit", 1, 1, [0, 0, 160, 0, 0, 80, 0, 0, 0]),
        ("fit", 3, 2, [0, 160, 80, 0]),
        ("fit", 2, 1, [0, 0, 0, 80, 0]),
        ("predict", 3, 1, [160, 80, 0]),
    ],
)
def test_each_sampled_step_has_its_own_peak(stage, interval, accumulate, expected):
    needed, lifetime = run_isolated(step_peaks, stage, interval, accumulate)
    assert needed == pytest.approx(expected, abs=15)
    assert lifetime.min() > 145


def step_peaks_on_a_device():
    class Activations(Model):
        def training_step(self, batch, index):
            rows = {1: 64, 3: 32}.get(index, 1) * MIB // 16
            return self.net(batch.new_ones(rows, 4))[0].sum()

    monitor = MemoryMonitor()
    quiet_trainer(monitor, log_every_n_steps=1).fit(Activations(), loader(5))
    return (
        monitor.history().step_peak_mib.dropna().tolist(),
        torch.cuda.max_memory_allocated() / MIB,
    )


def test_a_device_step_has_its_own_peak_and_torch_keeps_its():
    peaks, lifetime = run_on_mock_cuda(step_peaks_on_a_device)
    assert peaks[1] == lifetime >= 128
    assert max(peaks[2], peaks[4]) < 32 < 64 <= peaks[3] < 128
