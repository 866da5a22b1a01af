"""What all the callbacks share: their events, and how they find each other."""

import copy
import inspect
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import Self, override

from lightning_memguard._compat import exchange
from lightning_memguard._compat.namespaces import Callback
from lightning_memguard._compat.steps import logged_step
from lightning_memguard.callbacks import old_pickles
from lightning_memguard.events import Event, EventKind, EventLog, Sections, make_event
from lightning_memguard.reporting.console import is_news, show_line
from lightning_memguard.reporting.progress import follow_recovery
from lightning_memguard.reporting.tally import RecoveryTally
from lightning_memguard.user_text import headline

BUNDLE_KEY, BUNDLE_VERSION = "MemGuard", 1

# The Tuner takes a Trainer's callbacks away for its trials, while their threads go on.
_GUARDS_AT_SETUP = weakref.WeakKeyDictionary[Trainer, list[weakref.ref["GuardCallback"]]]()


def _weak_method(key: str) -> Any:
    """Lightning binds the module's ``log`` to each callback for good. This holds it weakly."""

    def keep(callback: object, method: Any) -> None:
        reference = weakref.WeakMethod(method) if inspect.ismethod(method) else lambda: method
        setattr(callback, key, reference)

    return property(lambda callback: getattr(callback, key, lambda: None)(), keep)


class GuardCallback(Callback):
    """A callback that reports events, and hears those of the others on its Trainer."""

    _keeps_all_events = False  # Whether `events` also holds those of the other callbacks.
    _verbose = True  # If any callback on a Trainer turns this off, no event is printed.
    _tally: RecoveryTally | None = None  # Of the latest Trainer, on a callback that recovers steps.
    _bundled: Sequence["GuardCallback"] = ()
    _for_parent: Sequence[str] = ("_events",)  # What the parent of `ddp_spawn` gets back.
    # Some libraries give their Trainer a deep copy, while the user can see only the original.
    _weak_originals: Sequence[weakref.ref[Any]] = ()
    log, log_dict = _weak_method("_weak_log"), _weak_method("_weak_log_dict")

    def __init__(self) -> None:
        self._events = EventLog()
        self._address = exchange.return_address(self)

    @property
    def events(self) -> list[Event]:
        """What happened, oldest first. After a fit, rank 0 holds the events of every rank.

        Of each kind on each rank, the first 250 and the latest 250 are kept.
        """
        return self._events.kept()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if not k.startswith("_weak_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_originals" in state:  # Only 0.2.0 had this.
            old_pickles.rebuild(self, state)
        else:
            vars(self).update(state, _address=exchange.return_address(self, state.get("_address")))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(twin), memo))
        twin._weak_originals = [weakref.ref(each) for each in self._with_originals()]
        return twin

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self in trainer.callbacks:  # type: ignore[attr-defined]
            exchange.report_errors(trainer, partial(self.on_exception, trainer, pl_module))
        guards = guards_of(trainer)
        _GUARDS_AT_SETUP[trainer] = [weakref.ref(guard) for guard in guards]
        if self._tally is not None:
            follow_recovery(trainer, self._tally, verbose=all(guard._verbose for guard in guards))

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A MemGuard gathers for all its members at once.
        if self in trainer.callbacks:  # type: ignore[attr-defined]
            self._gather(trainer)

    @override
    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Take up state that was saved alone if this callback is now bundled, or the reverse."""
        states = checkpoint.get("callbacks", {})
        bundle = states.get(BUNDLE_KEY, {})
        if self not in trainer.callbacks:  # type: ignore[attr-defined]
            self._load_from(states)
        elif self.state_key not in states and bundle.get("version") == BUNDLE_VERSION:
            self._load_from(bundle["members"])

    def _load_from(self, states: Mapping[str, dict[str, Any]]) -> None:
        if state := states.get(self.state_key):
            self.load_state_dict(copy.deepcopy(state))

    def _emit(
        self,
        trainer: Trainer,
        kind: EventKind,
        message: str,
        *,
        shown: str | None = None,
        breakdown: Sections | None = None,
    ) -> None:
        """Record an event, and print it, or ``shown`` if an exception carries the message."""
        event = make_event(kind, logged_step(trainer), message, trainer.global_rank, breakdown)
        guards = guards_of(trainer)
        prints = all(each._verbose for each in guards) and is_news(event, self._events.like(event))
        keepers = [self, *(guard for guard in guards if guard._keeps_all_events)]
        for log in {each._events for keeper in keepers for each in keeper._with_originals()}:
            log.add(event)
        for guard in guards:
            guard._on_event(trainer, event)
        if prints:  # Last, since a terminal can block.
            show_line(trainer, event.step, shown or message, kind)

    def _on_event(self, trainer: Trainer, event: Event) -> None:
        """Hear an event of any callback on the Trainer. It may come from another thread."""

    def _gauges(self) -> Mapping[str, float]:
        """Current values that ``MemoryMonitor`` logs beside memory, named without the prefix."""
        return {}

    def _route(self, *hooks: str) -> None:
        """Take note that a member has switched these hooks on or off."""

    def _with_originals(self) -> list[Self]:
        """This callback and those of which it is a deep copy. All of them get its records."""
        return [self, *(each for reference in self._weak_originals if (each := reference()))]

    def _gather(self, trainer: Trainer, facts: Any = None) -> dict[int, Any]:
        """Bring every rank's events to rank 0 and its parent. Returns the ``facts`` that came."""
        name, rank, members = type(self).__name__, trainer.global_rank, (self, *self._bundled)
        for member in members:
            exchange.send_to_parent(trainer, member._address, member, member._for_parent)
        logs = {type(member).__name__: member._events for member in members}
        try:
            ranks = exchange.gather_on_rank_zero(name, (logs, facts), rank, trainer.world_size)
        except Exception as error:  # The run itself has succeeded.
            self._emit(trainer, "notice", f"the ranks could not share events: {headline(error)}")
            return {rank: facts}
        for other, (their_logs, _) in ranks.items():
            for key in logs.keys() & their_logs.keys():
                logs[key].adopt(their_logs[key], other)
        silent = ", ".join(str(other) for other in range(trainer.world_size) if other not in ranks)
        if rank == 0 and silent:
            problem = f"rank {silent} did not send its events, so `events` is incomplete."
            self._emit(trainer, "notice", f"{problem} Give {name} to the Trainer on every rank.")
        return {other: their_facts for other, (_, their_facts) in ranks.items()}


def guards_of(trainer: Trainer) -> list[GuardCallback]:
    """Every callback of this package on the Trainer, bundled or alone."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if own := [callback for callback in callbacks if isinstance(callback, GuardCallback)]:
        return [member for callback in own for member in (callback, *callback._bundled)]
    return [guard for reference in _GUARDS_AT_SETUP.get(trainer, ()) if (guard := reference())]


def tally_of(trainer: Trainer) -> RecoveryTally:
    tallies = [guard._tally for guard in guards_of(trainer) if guard._tally is not None]
    return tallies[0] if tallies else RecoveryTally()
