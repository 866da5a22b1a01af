"""Measures the memory that one step needs, without resetting the peak of torch or the kernel."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lightning_memguard.probes.allocator import device_memory
from lightning_memguard.probes.process import memory_ulimits, peak_rss_bytes, rss_bytes
from lightning_memguard.units import KIB, MIB

_HOST, _DEVICE = ("host_rss_mib", "host_peak_mib"), ("device_allocated_mib", "device_peak_mib")
# A reading holds the GIL, and an allocator's statistics take longer to read than RSS.
_HOST_INTERVAL_S, _DEVICE_INTERVAL_S = 0.002, 0.01
# The default stack would take 8 MiB of a run's `ulimit -d`.
_STACK_BYTES = 256 * KIB


class StepPeak:
    """The highest of a step's readings of allocated device memory, or on a CPU of RSS.

    A thread reads from ``begin`` to ``end``, and sleeps otherwise. It can miss a short spike,
    unless that raises the lifetime peak, which is then the step's.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_measuring = False
        self._device = device
        self._highest = self._lifetime_peak = 0
        self._is_closed = False
        self._wake = threading.Event()
        self._on_host = device.type == "cpu"
        # glibc reserves 64 MiB of address space for each thread that allocates.
        self._thread = None if "-v" in memory_ulimits() else _start_thread(self._poll)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy has no thread, and gets a new one with its next run.

    def begin(self) -> None:
        self._highest, self._lifetime_peak = 0, self._peak_bytes()
        self.is_measuring = True
        self._wake.set()

    def read(self) -> None:
        used_bytes = self._used_bytes()
        if used_bytes > self._highest:
            self._highest = used_bytes

    def end(self, sample: Mapping[str, float]) -> dict[str, float]:
        """The step's column, if one was being measured, given the sample that follows it."""
        if not self.is_measuring:
            return {}
        self.is_measuring = False
        used, peak = (sample.get(name, 0) for name in (_HOST if self._on_host else _DEVICE))
        highest = max(self._highest / MIB, used, peak if peak > self._lifetime_peak / MIB else 0)
        return {"step_peak_mib": highest} if highest else {}

    def close(self) -> None:
        self.is_measuring, self._is_closed = False, True
        self._wake.set()
        if self._thread is not None:
            self._thread.join(timeout=1)

    def _poll(self) -> None:
        interval_s = _HOST_INTERVAL_S if self._on_host else _DEVICE_INTERVAL_S
        while not self._is_closed:
            # The step may be out of memory. The training thread reports a probe that is broken.
            with contextlib.suppress(Exception):
                if self._wake.wait(interval_s if self.is_measuring else None):
                    self._wake.clear()
                elif self.is_measuring:
                    self.read()

    def _used_bytes(self) -> int:
        if self._on_host:
            return rss_bytes()
        memory = device_memory(self._device)
        return memory.allocated_bytes if memory else 0

    def _peak_bytes(self) -> int:
        if self._on_host:
            return peak_rss_bytes() or 0
        memory = device_memory(self._device)
        return (memory and memory.peak_bytes) or 0


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="memguard-step-peak", daemon=True)
    usual_size = threading.stack_size(_STACK_BYTES)
    try:
        thread.start()
    finally:
        threading.stack_size(usual_size)
    return thread
