"""Expandable segments, on torch's real allocator."""

import sys

import pytest
import torch

from lightning_memguard._compat import allocator_settings as settings
from lightning_memguard.probes.sampler import column_readers
from lightning_memguard.units import MIB
from tests.support import mock_cuda
from tests.support.isolation import run_on_mock_cuda

CUDA = torch.device("cuda", 0)
OWN = "roundup_power2_divisions:[256:1,>:4],garbage_collection_threshold:0.9"


def block(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device=CUDA)


def state():
    """Whether they are on, may be switched on, and are what the allocator really makes."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        _held = block(32)
    (is_expandable,) = (
        segment["is_expandable"]
        for segment in torch.cuda.memory_snapshot()
        if segment["stream"] == stream.cuda_stream and segment["segment_type"] == "large"
    )
    on, allowed = settings.has_expandable_segments(), settings.can_enable_expandable_segments()
    return on, allowed, is_expandable


def on_and_off_keep_the_other_settings(has_getter):
    if not has_getter:
        vars(torch._C).pop("_accelerator_getAllocatorSettings", None)
    for own in ("", OWN):
        settings.set_allocator_settings(own and f"{own}, ")
        assert state() == (False, True, False)
        settings.enable_expandable_segments(CUDA)
        assert torch.cuda.memory_reserved() == 0
        assert state() == (True, False, True)
        assert own in settings.allocator_settings()
        settings.disable_expandable_segments()
        assert state() == (False, True, False)
        assert settings.allocator_settings() == own


@pytest.mark.parametrize("has_getter", [True, False])
def test_on_and_off_keep_the_other_settings(has_getter):
    run_on_mock_cuda(on_and_off_keep_the_other_settings, has_getter)


def a_driver_without_them_is_found_although_every_stream_has_cached_blocks():
    mock_cuda.card().has_virtual_memory = 0
    held = []
    for _ in range(32):
        with torch.cuda.stream(torch.cuda.Stream()):
            held.append(block(0.1))
    with pytest.raises(RuntimeError, match="not supported"):
        settings.enable_expandable_segments(CUDA)
    assert state() == (False, False, False)


def a_full_card_proves_nothing():
    with mock_cuda.headroom(0), pytest.raises(torch.OutOfMemoryError):
        settings.enable_expandable_segments(CUDA)
    assert state() == (False, True, False)


def the_gauge_of_fragmentation_is_left_out_under_them():
    read = column_readers(CUDA)["the device's allocator"]
    _held = block(5)
    assert read()["device_fragmentation_pct"] == 75
    del _held
    settings.enable_expandable_segments(CUDA)
    _held = block(5)
    assert torch.cuda.memory_reserved() == 20 * MIB
    assert torch.cuda.memory_stats()["inactive_split_bytes.all.current"] == 0
    assert read()["device_fragmentation_pct"] is None


@pytest.mark.parametrize(
    "check",
    [
        a_driver_without_them_is_found_although_every_stream_has_cached_blocks,
        a_full_card_proves_nothing,
        the_gauge_of_fragmentation_is_left_out_under_them,
    ],
)
def test_expandable_segments(check):
    run_on_mock_cuda(check)


@pytest.mark.parametrize(
    ("platform", "given", "expected"),
    [
        ("linux", "max_split_size_mb:128", (False, True)),
        ("linux", "expandable_segments: True", (True, False)),
        ("linux", "expandable_segments:False", (False, False)),
        ("linux", "backend:cudaMallocAsync", (False, False)),
        ("win32", "", (False, False)),
        ("win32", "expandable_segments:True", (False, False)),
    ],
)
def test_the_environment_and_the_platform_decide(monkeypatch, platform, given, expected):
    monkeypatch.setattr(torch._C, "_accelerator_getAllocatorSettings", str, raising=False)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", given)
    monkeypatch.setattr(sys, "platform", platform)
    found = settings.has_expandable_segments(), settings.can_enable_expandable_segments()
    assert found == expected
