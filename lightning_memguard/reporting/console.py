"""Prints to the terminal, clear of the progress bar."""

import contextlib
import sys
from collections.abc import Sequence

from lightning.pytorch import Trainer
from rich.console import Console
from rich.text import Text
from tqdm import tqdm  # type: ignore[import-untyped]

from lightning_memguard.events import RECOVERIES, Event
from lightning_memguard.user_text import printable

# These can happen on every step, and a repeat says nothing new.
_PRINTED_ONCE = {"oom_recovered", "allocator_pressure"}
# A repeat of these is a new incident, even in the same words.
_ALWAYS_PRINTED = {"oom_fatal", "batch_skipped", "leak", "stall"}
_COLOURS = {**dict.fromkeys(RECOVERIES, "green"), "notice": "cyan", "oom_fatal": "red"}


def is_news(event: Event, earlier: Sequence[Event]) -> bool:
    """Whether to print an event, given the earlier ones of its kind."""
    if event.kind in _ALWAYS_PRINTED or not earlier:
        return True
    texts = (each.message.removeprefix(f"step {each.step}: ") for each in (event, *earlier))
    return event.kind not in _PRINTED_ONCE and next(texts) not in texts


def show_line(trainer: Trainer, step: int, message: str, kind: str = "") -> None:
    label = f"[memguard, rank {trainer.global_rank}]" if trainer.world_size > 1 else "[memguard]"
    line = f" step {step}: {printable(message)}"
    show(trainer, Text.assemble((label, f"bold {_COLOURS.get(kind, 'yellow')}"), line))


def show(trainer: Trainer, content: Text) -> None:
    """Write to standard error, from any thread. A closed terminal never ends a run."""
    has_bar = trainer.progress_bar_callback is not None
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
        console = Console(stderr=True, force_jupyter=False)
        with console.capture() as capture:
            console.print(content, soft_wrap=True)  # So that paths and commands can be copied.
        text = capture.get()
        if has_bar and trainer.is_global_zero:
            stack.enter_context(tqdm.external_write_mode(file=sys.stderr))
        elif has_bar and console.is_terminal:
            # Rank 0 draws the bar. Erase its line, and leave blank ones for Rich's bar to erase.
            text = f"\r\x1b[2K{text}\n\n"
        # Not through the console: Rich's bar replaces sys.stderr with a file that prints above it.
        print(text, end="", file=sys.stderr, flush=True)
