"""What all the callbacks share: their events, and how they find each other."""

import copy
import functools
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import Self, override

from lightning_memguard._compat.namespaces import Callback
from lightning_memguard._compat.spawn import ReturnAddress, report_errors_here, send_to_parent
from lightning_memguard._compat.steps import logged_step
from lightning_memguard._compat.store import gather_on_rank_zero
from lightning_memguard.events import Event, EventKind, EventLog, FatalEvent, Sections
from lightning_memguard.reporting.console import is_news, print_event

BUNDLE_KEY = "MemGuard"
BUNDLE_VERSION = 1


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
        # Lightning attaches the module's methods, which would bring the whole model along.
        state = {key: value for key, value in vars(self).items() if key not in ("log", "log_dict")}
        return {**state, "_originals": _Originals(*self._originals.references, owner=self)}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self in trainer.callbacks:  # type: ignore[attr-defined]
            report_errors_here(trainer, functools.partial(self.on_exception, trainer, pl_module))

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
        """Record an event and tell the user.

        Args:
            trainer: The Trainer.
            kind: The event's kind.
            message: Its message, which gets its ``step N:`` here.
            shown: What to print in its place, if the message reaches the user another way.
            breakdown: What held the memory, for the report.
        """
        step = logged_step(trainer)
        fields = kind, step, f"step {step}: {message}", trainer.global_rank
        event = FatalEvent(*fields, breakdown=breakdown) if breakdown else Event(*fields)
        guards = list(guards_of(trainer))
        tell = all(guard._verbose for guard in guards) and is_news(event, self._events.like(event))
        # Recorded before it is printed, since a terminal can block.
        keepers = [self, *(guard for guard in guards if guard._keeps_all_events)]
        for log in {each._events for keeper in keepers for each in keeper._with_originals()}:
            log.add(event)
        for guard in guards:
            guard._on_event(trainer, event)
        if tell:
            event = event if shown is None else replace(event, message=f"step {step}: {shown}")
            print_event(event, name_rank=trainer.world_size > 1, has_bar=has_bar(trainer))

    def _on_event(self, trainer: Trainer, event: Event) -> None:
        """Hear an event of any callback on the Trainer. It may come from another thread."""

    def _gauges(self) -> Mapping[str, float]:
        """Current values that ``MemoryMonitor`` logs beside memory, named without the prefix."""
        return {}

    def _members(self) -> Iterator["GuardCallback"]:
        """This callback and those that it bundles."""
        yield self

    def _with_originals(self) -> list[Self]:
        """This callback and those of which it is a deep copy. All of them get its records."""
        originals = (reference() for reference in self._originals.references)
        return [self, *(original for original in originals if original is not None)]

    def _gather(self, trainer: Trainer, facts: Any = None) -> dict[int, Any]:
        """After a successful run, bring every rank's events to rank 0 and on to its parent.

        Returns:
            Each rank's ``facts``. Ranks other than 0 get only their own.
        """
        members, rank = list(self._members()), trainer.global_rank
        for member in members:
            send_to_parent(trainer, member._address, member._results)
        logs = {type(member).__name__: member._events for member in members}
        try:
            ranks = gather_on_rank_zero(
                type(self).__name__, (logs, facts), rank, trainer.world_size
            )
        except Exception as error:  # The run itself has succeeded.
            self._emit(trainer, "notice", f"the ranks could not share their events: {error!r}")
            return {rank: facts}
        for other, (their_logs, _) in ranks.items():
            for name in logs.keys() & their_logs.keys():
                logs[name].adopt(their_logs[name], other)
        if rank == 0 and (silent := sorted(set(range(trainer.world_size)) - ranks.keys())):
            self._emit(
                trainer,
                "notice",
                f"no word came from rank {', '.join(map(str, silent))}, so `events` is incomplete. "
                f"Give {type(self).__name__} to the Trainer on every rank.",
            )
        return {other: their_facts for other, (_, their_facts) in ranks.items()}

    def _results(self) -> dict[str, Any]:
        """The attributes that the parent process gets back under ``ddp_spawn``."""
        return {"_events": self._events}

    def _receive(self, results: dict[str, Any]) -> None:
        vars(self).update(results)


def guards_of(trainer: Trainer) -> Iterator[GuardCallback]:
    """Every callback of this package on the Trainer, bundled or alone."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, GuardCallback):
            yield from callback._members()


def has_bar(trainer: Trainer) -> bool:
    """Whether the Trainer draws a progress bar."""
    return trainer.progress_bar_callback is not None
