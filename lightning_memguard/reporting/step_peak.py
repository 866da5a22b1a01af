"""Measures the memory that one step needs, without resetting the peak of torch or the kernel."""

import contextlib
import threading
from collections.abc import Mapping

import torch

from lightning_memguard.probes.allocator import device_memory
from lightning_memguard.probes.process import memory_ulimits, rss_bytes
from lightning_memguard.probes.sampler import high_water_marks
from lightning_memguard.units import KIB, MIB

_HOST, _DEVICE = ("host_rss_mib", "host_peak_mib"), ("device_allocated_mib", "device_peak_mib")


class StepPeak:
    """The highest of a step's readings of allocated device memory, or on a CPU of RSS.

    A thread reads while ``is_measuring``, and sleeps otherwise. It can miss a short spike, unless
    that raises the lifetime peak, which is then the step's.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_measuring = self._is_closed = False
        self._device, self._on_host = device, device.type == "cpu"
        self._used_column, self._peak_column = _HOST if self._on_host else _DEVICE
        self._highest_mib = self._lifetime_peak_mib = 0.0
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="memguard-step-peak", daemon=True)
        # glibc reserves 64 MiB of address space for each thread that allocates.
        if "-v" not in memory_ulimits():
            usual_size = threading.stack_size(256 * KIB)  # The usual takes 8 MiB of `ulimit -d`.
            try:
                self._thread.start()
            finally:
                threading.stack_size(usual_size)

    def begin(self) -> None:
        self._lifetime_peak_mib = high_water_marks(self._device).get(self._peak_column, 0)
        self._highest_mib, self.is_measuring = 0, True
        self._wake.set()

    def read(self) -> None:
        memory = device_memory(self._device)
        used_bytes = rss_bytes() if self._on_host else memory.allocated_bytes if memory else 0
        self._highest_mib = max(self._highest_mib, used_bytes / MIB)

    def end(self, sample: Mapping[str, float]) -> dict[str, float]:
        """The step's column, given the sample that follows the step."""
        self.is_measuring = False
        used, peak = sample.get(self._used_column, 0), sample.get(self._peak_column, 0)
        highest = max(self._highest_mib, used, peak if peak > self._lifetime_peak_mib else 0)
        return {"step_peak_mib": highest} if highest else {}

    def close(self) -> None:
        self.is_measuring, self._is_closed = False, True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(timeout=1)

    def _poll(self) -> None:
        # A reading holds the GIL, and an allocator's statistics take longer to read than RSS.
        interval_s = 0.002 if self._on_host else 0.01
        while not self._is_closed:
            # The step may be out of memory. The training thread reports a probe that is broken.
            with contextlib.suppress(Exception):
                if self._wake.wait(interval_s if self.is_measuring else None):
                    self._wake.clear()
                elif self.is_measuring:
                    self.read()
