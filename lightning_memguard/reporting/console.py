"""Prints events to the terminal."""

import sys

from lightning.pytorch import Trainer

from lightning_memguard.events import Event


def print_event(trainer: Trainer, event: Event) -> None:
    """Show one event."""
    print(f"[memguard] {event.message}", file=sys.stderr)
