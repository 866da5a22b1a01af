"""Decides which calls are worth watching. A call that runs only once cannot be watched later."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from lightning_memguard.offloading.offloader import Usage
from lightning_memguard.probes.free_memory import free_bytes, own_limits
from lightning_memguard.units import MIB

# Watching costs about this much an operator. It may take this share of a healthy run's time in
# each place, after a first allowance, and so few operators a call are not counted at all.
_OPERATOR_S, _TIME_SHARE, _ALLOWANCE_S, _UNCOUNTED_OPERATORS = 30e-6, 0.01, 0.25, 4
# For the allocator's rounding and fragmentation, and the workspaces of libraries.
_NEED_FACTOR, _MARGIN_BYTES = 2, 32 * MIB


@dataclass
class CallHistory:
    """What the watched calls of one function have shown.

    Attributes:
        is_steady: Whether each call needs about as much as the last. A hook's next call can need
            anything, so hooks are also watched whenever that is cheap.
        need_bytes: All that the latest one allocated.
        proven_bytes: The least free memory with which one has needed no help.
        seconds: How long the latest such call took.
        paid_at: When the time that watching has cost will be within its share again.
    """

    is_steady: bool = False
    need_bytes: float = math.inf
    proven_bytes: float = math.inf
    seconds: float | None = None
    paid_at: float = field(default=-math.inf)


class WatchPolicy:
    """Watches a call if an allocation can fail at all, unless memory is known to suffice for it.

    Args:
        device: Where the run's tensors are.
        is_short: Whether a step has run out of memory.
    """

    def __init__(self, device: torch.device, is_short: Callable[[], object]) -> None:
        self._device, self._is_short = device, is_short
        self._has_helped = False
        self._limits: tuple[float, ...] = ()
        self._free_bytes, self._next_reading = math.inf, 0.0

    def can_fail(self) -> bool:
        """False on a CPU without a ulimit, where the system kills the process instead."""
        limits = own_limits(self._device)
        if limits != self._limits:
            self._limits, self._next_reading = limits, 0.0
        return bool(limits or self._device.type != "cpu" or self._has_helped or self._is_short())

    def should_watch(self, history: CallHistory) -> bool:
        """Ask it just before a call, if ``can_fail``."""
        now, has_failed = time.monotonic(), self._has_helped or self._is_short()
        wanted = _NEED_FACTOR * history.need_bytes + _MARGIN_BYTES
        if has_failed or now >= self._next_reading or self._free_bytes < wanted:
            self._free_bytes = free_bytes(self._device)
            self._next_reading = now + (time.monotonic() - now) / _TIME_SHARE
        if has_failed:
            return not (history.is_steady and wanted <= self._free_bytes < math.inf)
        if not history.is_steady and now >= history.paid_at:
            return True
        return history.need_bytes == math.inf or self._free_bytes < min(
            wanted, history.proven_bytes
        )

    def record(self, history: CallHistory, usage: Usage, seconds: float) -> None:
        """Learn from a watched call."""
        history.need_bytes = usage.allocated_bytes
        if usage.failures or usage.offloaded_bytes:
            self._has_helped = True
        elif not usage.overflow_bytes:
            history.proven_bytes = min(history.proven_bytes, self._free_bytes)
            history.seconds = seconds
        cost_s = max(0, usage.operators - _UNCOUNTED_OPERATORS) * _OPERATOR_S
        earliest = time.monotonic() - _ALLOWANCE_S / _TIME_SHARE
        history.paid_at = max(history.paid_at, earliest) + cost_s / _TIME_SHARE
