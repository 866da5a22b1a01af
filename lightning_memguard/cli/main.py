"""The ``lightning-memguard`` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from lightning_memguard.user_text import printable

_COMMANDS = {
    "demo": "Train small models under a memory cap, without and with MemGuard.",
    "explain": "Give the cause of each memory error in a log, and its remedies.",
    "doctor": "Show the memory that a run would have here, and what to change.",
    "report": "Make one HTML page from a run's folder.",
}


def _parser() -> argparse.ArgumentParser:
    purpose = "Find out why a PyTorch run is out of memory, and what to change."
    parser = argparse.ArgumentParser("lightning-memguard", description=purpose)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in _COMMANDS.items():
        commands.add_parser(name, help=purpose, description=purpose)
    explain, report = commands.choices["explain"], commands.choices["report"]
    explain.epilog = "Exit status: 0 if a memory error was found, 1 if none was, 2 if unreadable."
    explain.add_argument("file", nargs="?", default="-", help="the log; - is standard input")
    explain.add_argument("--json", action="store_true", help="write JSON, for scripts")
    report.add_argument("folder", type=Path, metavar="DIR", help="the run's log folder")
    report.add_argument("-o", "--output", type=Path, metavar="FILE", help="where to write the page")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        # Only the chosen command is imported: torch alone takes seconds.
        status: int = import_module(f"lightning_memguard.cli.{args.command}").run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130  # What a shell reports for SIGINT.
    except BrokenPipeError:
        # As in `| head`. Python would fail again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # And for SIGPIPE.
    # Under a memory limit, a library may fail to load.
    except (OSError, ValueError, ImportError) as error:
        problem = str(error)
    except MemoryError:
        problem = "not enough memory. Run it where the memory limit is higher."
    print(f"lightning-memguard {args.command}: {printable(problem)}", file=sys.stderr)
    return 2
