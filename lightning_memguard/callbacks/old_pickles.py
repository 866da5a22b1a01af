"""Opens callbacks that 0.2.0 pickled, as ``save_hyperparameters`` does into a checkpoint.

They keep their options and events. What recovery has learned is in the checkpoint's own state.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

# What those pickles name, and the package no longer has.
_REMOVED_MODULES = {
    "_compat.spawn": "ReturnAddress",
    "recovery.size_search": "SizeSearch",
    "reporting.effect": "TrainingEffect",
    "reporting.ranks": "RankFacts",
}
_REMOVED_CLASSES = {
    "callbacks.base": "_Originals",
    "callbacks.event_relay": "_UserFunction",
    "events": "_Ends",
    "leaks.messages": "Headroom",
    "reporting.history": "History",
    "reporting.recorder": "Recorder",
}
_MEMBERS = {
    "monitor": "MemoryMonitor",
    "recovery": "OOMRecovery",
    "leaks": "LeakDetector",
    "host": "HostGuard",
    "stall": "StallWatchdog",
}


class _Removed:
    """Takes the arguments and the attributes of any removed class."""

    def __init__(self, *_: object) -> None:
        pass


def restore_names() -> None:
    """Let ``pickle`` find all that it looks up before a callback gets its state."""
    for module in _REMOVED_MODULES:
        sys.modules[f"lightning_memguard.{module}"] = ModuleType(f"lightning_memguard.{module}")
    for module, name in (_REMOVED_MODULES | _REMOVED_CLASSES).items():
        setattr(import_module(f"lightning_memguard.{module}"), name, _Removed)
    import_module("lightning_memguard.callbacks.base").GuardCallback._receive = None


def _own_class(callback: object) -> type[Any]:
    """The callback's class, or for a user's subclass, ours that it extends."""
    return next(c for c in type(callback).__mro__ if c.__module__.startswith(f"{__package__}."))


def _bundle_options(state: dict[str, Any]) -> dict[str, Any]:
    members = {_own_class(member).__name__: member for member in state["_bundled"]}
    return {
        **{option: members.get(name, False) for option, name in _MEMBERS.items()},
        "summary": state["_prints_summary"],
        "on_event": state["_relay"] and state["_relay"]._function,
        "verbose": state["_verbose"],
    }


_OPTIONS: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "MemGuard": _bundle_options,
    "EventRelay": lambda state: {"function": state["_function"].call},
    "MemoryMonitor": lambda state: {"run_files": state["_run_files"]},
    "OOMRecovery": lambda state: {
        name: value for name, value in vars(state["_options"]).items() if name != "host_limit_bytes"
    },
    "LeakDetector": lambda s: {"min_growth": s["_min_growth"], "patience": s["_patience"]},
    "HostGuard": lambda state: {
        "limit": state["_limit_bytes"],
        "stop": state["_stop"],
        "reduce_workers": state["_reduce_workers"],
    },
    "StallWatchdog": lambda state: {"timeout": state["_timeout_s"], "abort": state["_abort"]},
}


def rebuild(callback: Any, state: dict[str, Any]) -> None:
    """Initialize an empty callback from the state that 0.2.0 pickled."""
    own = _own_class(callback)
    if type(callback) is not own:  # A subclass keeps its attributes. Hooks are routed anew.
        kept = (k for k, v in state.items() if not (hasattr(own, k) or isinstance(v, _Removed)))
        vars(callback).update({key: state[key] for key in kept})
    own.__init__(callback, **_OPTIONS[own.__name__](state))
    for ends in state["_events"]._groups.values():
        for event in (*ends.first, *ends.latest):
            callback._events.add(event)
