"""What all the callbacks share: their events, and how they find each other."""

import copy
import functools
import inspect
import weakref
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import Self, override

from lightning_memguard._compat.namespaces import Callback
from lightning_memguard._compat.spawn import ReturnAddress, report_errors_here, send_to_parent
from lightning_memguard._compat.steps import logged_step
from lightning_memguard._compat.store import gather_on_rank_zero
from lightning_memguard.events import Event, EventKind, EventLog, FatalEvent, Sections
from lightning_memguard.reporting.console import is_news, print_event
from lightning_memguard.reporting.progress import follow_recovery
from lightning_memguard.reporting.tally import RecoveryTally, merged
from lightning_memguard.user_text import headline, shareable

BUNDLE_KEY = "MemGuard"
BUNDLE_VERSION = 1

# The Tuner takes a Trainer's callbacks away for its trials, while their threads go on.
_GUARDS_AT_SETUP: "weakref.WeakKeyDictionary[Trainer, list[weakref.ref[GuardCallback]]]" = (
    weakref.WeakKeyDictionary()
)


class _ModuleMethod:
    """Lightning binds the module's ``log`` to each callback for good. This holds it weakly."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, callback: object, method: Any) -> None:
        reference = weakref.WeakMethod(method) if inspect.ismethod(method) else lambda: method
        vars(callback)[self._name] = reference

    def __get__(self, callback: object, owner: type) -> Any:
        reference = getattr(callback, "__dict__", {}).get(self._name)
        return reference() if reference else None


class _Originals:
    """Weak references to the callbacks of which a callback is a deep copy.

    Some libraries give their Trainer a copy of the user's callbacks. The copy is independent, but
    it also adds what it records to its originals, which are all that the user can look at.
    """

    def __init__(self, *references: weakref.ref[Any], owner: object = None) -> None:
        self.references = references
        self._owner = () if owner is None else (weakref.ref(owner),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Originals":
        return _Originals(*(each for each in self.references if each() is not None), *self._owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Originals, ()


class GuardCallback(Callback):
    """A callback that reports events, and hears those of the others on its Trainer."""

    # Whether `events` also holds those of the other callbacks.
    _keeps_all_events = False
    # If any callback on a Trainer turns this off, no event is printed.
    _verbose = True
    _originals = _Originals()
    # How the steps of the latest Trainer ran, on a callback that recovers them.
    _tally: RecoveryTally | None = None
    log, log_dict = _ModuleMethod(), _ModuleMethod()

    def __init__(self) -> None:
        self._events = EventLog()
        self._address = ReturnAddress(self._receive)

    @property
    def events(self) -> list[Event]:
        """What happened, oldest first. After a fit, rank 0 holds the events of every rank.

        Of each kind on each rank, the first 250 and the latest 250 are kept.
        """
        return self._events.kept()

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key not in ("log", "log_dict")}
        return {**state, "_originals": _Originals(*self._originals.references, owner=self)}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self in trainer.callbacks:  # type: ignore[attr-defined]
            report_errors_here(trainer, functools.partial(self.on_exception, trainer, pl_module))
        guards = guards_of(trainer)
        _GUARDS_AT_SETUP[trainer] = [weakref.ref(guard) for guard in guards]
        if self._tally is not None:
            follow_recovery(trainer, self._tally, verbose=all(guard._verbose for guard in guards))

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A bundle gathers for all its members at once.
        if any(callback is self for callback in trainer.callbacks):  # type: ignore[attr-defined]
            self._gather(trainer)

    @override
    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Take up the state that this callback had as a member of a ``MemGuard``."""
        states = checkpoint.get("callbacks", {})
        bundle = states.get(BUNDLE_KEY, {})
        if self.state_key not in states and bundle.get("version") == BUNDLE_VERSION:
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
        """Record an event and print it.

        Args:
            message: It gets its ``step N:`` here. Its private parts stay out of shared files.
            shown: What to print in its place, if the message reaches the user in an error.
            breakdown: What held the memory, for the report.
        """
        step = logged_step(trainer)
        fields = kind, step, f"step {step}: {message}", trainer.global_rank
        event = Event(*fields)
        if breakdown:
            sections = {
                shareable(title): [(shareable(name), size) for name, size in rows]
                for title, rows in breakdown.items()
            }
            event = FatalEvent(*fields, breakdown=sections)
        guards = guards_of(trainer)
        prints = all(each._verbose for each in guards) and is_news(event, self._events.like(event))
        # Recorded before it is printed, since a terminal can block.
        keepers = [self, *(guard for guard in guards if guard._keeps_all_events)]
        for log in {each._events for keeper in keepers for each in keeper._with_originals()}:
            log.add(event)
        for guard in guards:
            guard._on_event(trainer, event)
        if prints:
            print_event(trainer, kind, f"step {step}: {shown or message}")

    def _on_event(self, trainer: Trainer, event: Event) -> None:
        """Hear an event of any callback on the Trainer. It may come from another thread."""

    def _gauges(self) -> Mapping[str, float]:
        """Current values that ``MemoryMonitor`` logs beside memory, named without the prefix."""
        return {}

    def _route(self, *names: str) -> None:
        """Take note that a member has switched these hooks on or off."""

    def _members(self) -> tuple["GuardCallback", ...]:
        """This callback and those that it bundles."""
        return (self,)

    def _with_originals(self) -> list[Self]:
        """This callback and those of which it is a deep copy. All of them get its records."""
        originals = (reference() for reference in self._originals.references)
        return [self, *(original for original in originals if original is not None)]

    def _gather(self, trainer: Trainer, facts: Any = None) -> dict[int, Any]:
        """After a successful run, bring every rank's events to rank 0 and on to its parent.

        Returns:
            Each rank's ``facts``. Ranks other than 0 get only their own.
        """
        members, rank = self._members(), trainer.global_rank
        for member in members:
            send_to_parent(trainer, member._address, member._results)
        logs = {type(member).__name__: member._events for member in members}
        try:
            ranks = gather_on_rank_zero(
                type(self).__name__, (logs, facts), rank, trainer.world_size
            )
        except Exception as error:  # The run itself has succeeded.
            self._emit(trainer, "notice", f"the ranks could not share events: {headline(error)}")
            return {rank: facts}
        for other, (their_logs, _) in ranks.items():
            for name in logs.keys() & their_logs.keys():
                logs[name].adopt(their_logs[name], other)
        if rank == 0 and (silent := sorted(set(range(trainer.world_size)) - ranks.keys())):
            self._emit(
                trainer,
                "notice",
                f"rank {', '.join(map(str, silent))} did not send its events, so `events` is "
                f"incomplete. Give {type(self).__name__} to the Trainer on every rank.",
            )
        return {other: their_facts for other, (_, their_facts) in ranks.items()}

    def _results(self) -> dict[str, Any]:
        """The attributes that the parent process gets back under ``ddp_spawn``."""
        return {"_events": self._events}

    def _receive(self, results: dict[str, Any]) -> None:
        vars(self).update(results)


def guards_of(trainer: Trainer) -> list[GuardCallback]:
    """Every callback of this package on the Trainer, bundled or alone."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    own = [callback for callback in callbacks if isinstance(callback, GuardCallback)]
    if own:
        return [member for callback in own for member in callback._members()]
    return [guard for reference in _GUARDS_AT_SETUP.get(trainer, ()) if (guard := reference())]


def tally_of(trainer: Trainer) -> RecoveryTally:
    """A copy of the tally of the Trainer's steps."""
    return merged(guard._tally for guard in guards_of(trainer) if guard._tally is not None)
