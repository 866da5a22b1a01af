"""What all the callbacks share: their events, and how they find each other."""

from collections.abc import Iterator, Mapping

from lightning.pytorch import Trainer

from lightning_memguard._compat.namespaces import Callback
from lightning_memguard._compat.steps import logged_step
from lightning_memguard.events import Event, EventKind
from lightning_memguard.reporting.console import print_event


class GuardCallback(Callback):
    """A callback that reports events, and hears those of the others on its Trainer."""

    def __init__(self) -> None:
        self._events: list[Event] = []

    @property
    def events(self) -> list[Event]:
        """What happened, oldest first."""
        return list(self._events)

    def _emit(self, trainer: Trainer, kind: EventKind, message: str) -> None:
        """Record an event and tell the user. The message gets its ``step N:`` here."""
        step = logged_step(trainer)
        event = Event(kind, step, f"step {step}: {message}", trainer.global_rank)
        is_new = all(earlier.kind != kind for earlier in self._events)
        self._events.append(event)
        if is_new:
            print_event(trainer, event)
        for guard in guards_of(trainer):
            guard._on_event(trainer, event)

    def _on_event(self, trainer: Trainer, event: Event) -> None:
        """Hear an event of any callback on the Trainer. It may come from another thread."""

    def _gauges(self) -> Mapping[str, float]:
        """Current values that ``MemoryMonitor`` logs beside memory, named without the prefix."""
        return {}

    def _members(self) -> Iterator["GuardCallback"]:
        """This callback and those that it bundles."""
        yield self


def guards_of(trainer: Trainer) -> Iterator[GuardCallback]:
    """Every callback of this package on the Trainer, bundled or alone."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, GuardCallback):
            yield from callback._members()
