"""What Lightning's loggers get of the samples and the events."""

import textwrap
from collections.abc import Mapping
from typing import Any

from lightning_memguard.events import Event

_EVENTS_KEY, _EVENTS_OF_A_KIND = "memory/events", 20
# TensorBoard takes 0.1 ms a key, so the other columns are sent when they change, and now and then.
_ALWAYS_SENT = frozenset({"host_rss_mib", "device_allocated_mib", "device_reserved_mib"})
_RESEND_EVERY = 10


class Outbox:
    """Holds events and values that are measured once, until the training thread sends them."""

    def __init__(self) -> None:
        self.held: dict[str, float] = {}
        self._sent: dict[str, float] = {}
        self._events: list[Event] = []
        self._samples = self._events_taken = 0

    def metrics(self, values: Mapping[str, float], *, in_full: bool) -> dict[str, float]:
        """The keys and values to log for a sample."""
        in_full = in_full or self._samples % _RESEND_EVERY == 0
        self._samples += 1
        chosen, self.held = self.held, {}
        for name, value in values.items():
            if in_full or name in _ALWAYS_SENT or self._sent.get(name) != value:
                chosen[name] = self._sent[name] = value
        return {f"memory/{name}": float(value) for name, value in chosen.items()}

    def add_event(self, event: Event) -> None:
        """Queue an event, from any thread. A kind that keeps coming is left to the run files."""
        if sum(each.kind == event.kind for each in self._events) < _EVENTS_OF_A_KIND:
            self._events.append(event)

    def take_events(self) -> tuple[list[Event], list[Event]]:
        """The events that were taken before, and the new ones."""
        events, taken = self._events.copy(), self._events_taken
        self._events_taken = len(events)
        return events[:taken], events[taken:]


def log_events(logger: Any, earlier: list[Event], new: list[Event]) -> None:
    """Write events as text, if this logger takes text."""
    # By name, because each of Lightning's two namespaces has its own classes.
    kinds = {kind.__name__ for kind in type(logger).__mro__}
    if "TensorBoardLogger" in kinds:
        for event in new:
            text = textwrap.indent(event.shareable_message, "    ")  # A code block in Markdown.
            logger.experiment.add_text(f"{_EVENTS_KEY}/{event.kind}", text, event.step)
    elif "WandbLogger" in kinds:  # It shows only the latest table of a key.
        rows = [[event.step, event.kind, event.shareable_message] for event in earlier + new]
        logger.log_text(_EVENTS_KEY, ["step", "kind", "message"], rows, step=new[-1].step)
