"""Fragmentation and thrash, on the messages and counters that CUDA's allocator gives."""

import itertools

import pytest
import torch

from lightning_memguard import OOMRecovery
from lightning_memguard.probes.allocator import DeviceMemory
from lightning_memguard.recovery.fallbacks import expandable_segments as fragmentation
from lightning_memguard.trainer import allocator_pressure
from tests.support.steps import OOM_TEXT, Limit, Net, assert_exact, fit, loader, messages


class Fragmented(Limit):
    def __init__(self, settings):
        super().__init__(3)
        self.settings = settings

    def fail(self, *_):
        if "expandable_segments:True" not in self.settings[-1]:
            raise torch.OutOfMemoryError(OOM_TEXT.replace("110.00 MiB", "3.00 GiB"))


@pytest.fixture
def settings(monkeypatch):
    history = ["max_split_size_mb:128"]
    monkeypatch.setattr(fragmentation, "allocator_settings", lambda: history[-1])
    monkeypatch.setattr(fragmentation, "set_allocator_settings", history.append)
    return history


def test_expandable_segments_come_before_halving_and_keep_the_user_s_settings(settings):
    limit = Fragmented(settings)
    guard, *_ = assert_exact(Net, limit)
    assert settings[1:] == ["max_split_size_mb:128,expandable_segments:True"]
    assert limit.passes == [11] * 5
    assert "expandable segments" in guard.events[0].message


def test_a_trailing_comma_in_the_user_s_settings_is_dropped(settings):
    settings[0] += ","
    assert_exact(Net, Fragmented(settings))
    assert settings[1:] == ["max_split_size_mb:128,expandable_segments:True"]


def test_they_are_switched_off_again_where_the_driver_lacks_them(settings, monkeypatch):
    def empty(*args, real=torch.empty, **kwargs):
        if "expandable_segments:True" in settings[-1]:
            raise RuntimeError("CUDA driver error: operation not supported")
        return real(*args, **kwargs)

    monkeypatch.setattr(torch, "empty", empty)
    guard, *_ = assert_exact(Net, Fragmented(settings))
    assert settings[2:] == ["max_split_size_mb:128,expandable_segments:False"]
    assert "micro-batches" in guard.events[0].message


def test_a_user_who_has_switched_them_off_is_obeyed(settings):
    settings[0] = "expandable_segments:False"
    assert_exact(Net, Fragmented(settings))
    assert len(settings) == 1


def test_nothing_is_set_when_unused_memory_would_not_have_covered_the_request(settings):
    assert_exact(Net, Limit(3))
    assert len(settings) == 1


@pytest.mark.parametrize(
    ("retries", "warnings"), [(itertools.count(), 1), (itertools.repeat(7), 0)]
)
def test_rising_retries_are_reported_once(retries, warnings, monkeypatch):
    monkeypatch.setattr(
        allocator_pressure,
        "device_memory",
        lambda _: DeviceMemory(2**30, 2**31, retries=next(retries)),
    )
    guard = OOMRecovery()
    fit(Net(), loader(130, 2), guard)
    assert len(messages(guard, "allocator_pressure")) == warnings
