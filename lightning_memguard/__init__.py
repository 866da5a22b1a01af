"""PyTorch Lightning callbacks that survive out-of-memory steps, name leaks and explain hangs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_memguard.callbacks.host_guard import HostGuard
    from lightning_memguard.callbacks.leak_detector import LeakDetector
    from lightning_memguard.callbacks.memguard import MemGuard
    from lightning_memguard.callbacks.memory_monitor import MemoryMonitor
    from lightning_memguard.callbacks.oom_recovery import OOMRecovery
    from lightning_memguard.callbacks.stall_watchdog import StallWatchdog
    from lightning_memguard.diagnosis.explain import Diagnosis, explain
    from lightning_memguard.events import Event
    from lightning_memguard.forecast.api import preflight
    from lightning_memguard.offloading.context import offload_on_oom
    from lightning_memguard.reporting.run_files import load_run

__all__ = [
    "Diagnosis",
    "Event",
    "HostGuard",
    "LeakDetector",
    "MemGuard",
    "MemoryMonitor",
    "OOMRecovery",
    "StallWatchdog",
    "explain",
    "load_run",
    "offload_on_oom",
    "preflight",
]

# Loaded on first use, so that `explain` starts without torch.
_HOMES = {
    "Diagnosis": "diagnosis.explain",
    "Event": "events",
    "HostGuard": "callbacks.host_guard",
    "LeakDetector": "callbacks.leak_detector",
    "MemGuard": "callbacks.memguard",
    "MemoryMonitor": "callbacks.memory_monitor",
    "OOMRecovery": "callbacks.oom_recovery",
    "StallWatchdog": "callbacks.stall_watchdog",
    "explain": "diagnosis.explain",
    "load_run": "reporting.run_files",
    "offload_on_oom": "offloading.context",
    "preflight": "forecast.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        home = import_module(f"{__name__}.{_HOMES[name]}")
    except AttributeError as error:  # Python would say "cannot import name", and hide the cause.
        raise ImportError(f"{name} could not be loaded: {error}") from error
    return getattr(home, name)


def __dir__() -> list[str]:
    return list(__all__)
