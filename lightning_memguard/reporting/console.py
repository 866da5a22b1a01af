"""Prints to the terminal, clear of the progress bar."""

import contextlib
import sys
from collections.abc import Sequence

from rich.console import Console, RenderableType
from rich.text import Text
from tqdm import tqdm  # type: ignore[import-untyped]

from lightning_memguard.events import Event
from lightning_memguard.reporting.effect import RECOVERIES
from lightning_memguard.user_text import printable

# These can happen on every step, and a repeat tells nothing new.
_TOLD_ONCE = {"oom_recovered", "allocator_pressure"}
# A repeat of these is a new incident, even in the same words.
_ALWAYS_TOLD = {"oom_fatal", "batch_skipped", "leak", "stall"}
_COLOURS = {**dict.fromkeys(RECOVERIES, "green"), "notice": "cyan", "oom_fatal": "red"}
_ERASE_LINE = "\r\x1b[2K"


def is_news(event: Event, earlier: Sequence[Event]) -> bool:
    """Whether to print an event, given the earlier ones of its kind."""
    if event.kind in _ALWAYS_TOLD or not earlier:
        return True
    return event.kind not in _TOLD_ONCE and all(_words(event) != _words(old) for old in earlier)


def _words(event: Event) -> str:
    return event.message.removeprefix(f"step {event.step}: ")


def print_event(event: Event, *, name_rank: bool, has_bar: bool) -> None:
    """Show one event, unwrapped so that its paths and commands can be copied."""
    label = f"[memguard, rank {event.rank}]" if name_rank else "[memguard]"
    style = f"bold {_COLOURS.get(event.kind, 'yellow')}"
    text = Text.assemble((label, style), " ", printable(event.message))
    show(text, rank=event.rank, has_bar=has_bar)


def show(content: RenderableType, *, rank: int, has_bar: bool) -> None:
    """Write to standard error, from any thread. A closed terminal never ends a run."""
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
        console = Console(stderr=True, force_jupyter=False)
        with console.capture() as capture:
            console.print(content, soft_wrap=isinstance(content, Text))
        text = capture.get()
        if has_bar and rank == 0:
            stack.enter_context(tqdm.external_write_mode(file=sys.stderr))
        elif has_bar and console.is_terminal:
            # Rank 0 draws the bar, in another process. Clear its line, and leave blank ones for
            # Rich's bar to erase when it next moves up to redraw itself.
            text = f"{_ERASE_LINE}{text}\n\n"
        # Not through the console: Rich's bar replaces sys.stderr with a file that prints above it.
        print(text, end="", file=sys.stderr, flush=True)
