"""A callback that passes Lightning's hooks on to other callbacks."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_memguard._compat.namespaces import Callback
from lightning_memguard.callbacks.base import BUNDLE_KEY, BUNDLE_VERSION, GuardCallback
from lightning_memguard.user_text import headline

_HOOKS = ["teardown", *(name for name in dir(Callback) if name.startswith("on_"))]
_EVERY_STEP = [
    name for name in _HOOKS if "_batch_" in name or name.startswith(("on_before_", "on_after_"))
]


class Bundle(GuardCallback):
    """Forwards each hook to the members that override it, and nests their state.

    A member that is done with a per-step hook may set it to ``None`` on itself, as it could under
    Lightning, and restore it in ``setup``.
    """

    _keeps_all_events = True
    # No property, since Lightning reads it before every hook.
    state_key = BUNDLE_KEY

    def __init__(self, members: Sequence[GuardCallback]) -> None:
        super().__init__()
        self._bundled = tuple(members)
        self._routes: dict[str, tuple[GuardCallback, ...]] = {}
        self._route(*_HOOKS)

    @override
    def _route(self, *names: str) -> None:
        for name in names:
            self._routes[name] = tuple(each for each in self._bundled if _listens(each, name))
            if vars(self).get(name, True) is None:
                delattr(self, name)
            # Lightning skips a hook that is not callable, and with it the profiler's bookkeeping,
            # which costs more than most of the members' hooks do.
            is_unused = not self._routes[name] and not _overrides(self, Bundle, name)
            if is_unused and name in _EVERY_STEP:
                setattr(self, name, None)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        for member in self._bundled:
            member.setup(trainer, pl_module, stage=stage)
        self._route(*_HOOKS)

    @override
    def state_dict(self) -> dict[str, Any]:
        states = {member.state_key: member.state_dict() for member in self._bundled}
        return {
            "version": BUNDLE_VERSION,
            "members": {key: state for key, state in states.items() if state},
        }

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("version") != BUNDLE_VERSION:
            warnings.warn(
                f"The checkpoint's MemGuard state has version {state_dict.get('version')!r}, and "
                f"this release reads version {BUNDLE_VERSION}. The run resumes without it: with "
                "whole batches, no recomputation and the Trainer's own precision.",
                stacklevel=1,
            )
            return
        for member in self._bundled:
            member._load_from(state_dict["members"])

    @override
    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Also hand each member the state that it had as a callback on its own."""
        for member in self._routes["on_load_checkpoint"]:
            member.on_load_checkpoint(trainer, pl_module, checkpoint)
        for member in self._bundled:
            member._load_from(checkpoint.get("callbacks", {}))

    @override
    def _members(self) -> tuple[GuardCallback, ...]:
        return self, *self._bundled

    def _clean_up(
        self, members: Sequence[GuardCallback], name: str, trainer: Trainer, *args: Any
    ) -> None:
        """Call a closing hook of each member. One that fails stops no other, and hides no error."""
        for member in members:
            try:
                getattr(member, name)(trainer, *args)
            except Exception as error:
                hook = f"{type(member).__name__}.{name}"
                self._emit(trainer, "notice", f"{hook} failed: {headline(error)}")


def _overrides(callback: GuardCallback, base: type, name: str) -> bool:
    return name in vars(callback) or getattr(type(callback), name) is not getattr(base, name)


def _listens(member: GuardCallback, name: str) -> bool:
    return getattr(member, name) is not None and _overrides(member, GuardCallback, name)


def _forwarder(name: str) -> Callable[..., None]:
    def forward(self: Bundle, *args: Any, **kwargs: Any) -> None:
        for member in self._routes[name]:
            if hook := getattr(member, name):
                hook(*args, **kwargs)
            else:
                self._route(name)

    forward.__name__ = name
    return forward


for _name in _HOOKS:
    if _name not in vars(Bundle):
        setattr(Bundle, _name, _forwarder(_name))
