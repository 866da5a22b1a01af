"""The ``lightning-memguard`` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

# What a shell reports for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-memguard",
        description="Find out why a PyTorch run is out of memory, and what to change.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, epilog: str | None = None) -> argparse.ArgumentParser:
        description = f"{purpose[0].upper()}{purpose[1:]}."
        return commands.add_parser(name, help=purpose, description=description, epilog=epilog)

    command("demo", "train a small model under a memory cap, without and with MemGuard")

    explain = command(
        "explain",
        "give the cause of each memory error in a log, and its remedies",
        "Exit status: 0 if a memory error was found, 1 if none was, 2 if the log is unreadable.",
    )
    explain.add_argument(
        "file", nargs="?", default="-", metavar="FILE", help="the log (default: -, standard input)"
    )
    explain.add_argument("--json", action="store_true", help="write JSON, for scripts")

    command("doctor", "show the memory that a run would have here, and what to change")

    report = command("report", "make one HTML page from a run's folder")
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
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # As in `| head`. Python would fail again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return status
