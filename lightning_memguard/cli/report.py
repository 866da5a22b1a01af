"""``lightning-memguard report``: turns a run's files into one HTML page."""

import argparse
import sys
import warnings
from pathlib import Path

from lightning_memguard.user_text import printable


def run(args: argparse.Namespace) -> int:
    """Write the page and print its path."""
    try:
        print(printable(str(_write(args.folder, args.output))))
        return 0
    # Under a memory limit, a library may fail to load.
    except (OSError, ValueError, ImportError) as error:
        problem = str(error)
    except MemoryError:
        problem = "not enough memory for this run's files. Run it where the memory limit is higher."
    _complain(problem)  # Only now has the traceback let go of the samples.
    return 2


def _write(folder: str, output: str | None) -> Path:
    from lightning_memguard.reporting.page import write_report
    from lightning_memguard.reporting.run_files import load_run

    with warnings.catch_warnings(record=True) as skipped:
        warnings.simplefilter("always", UserWarning)
        loaded = load_run(folder)
    for warning in skipped:
        _complain(warning.message)
    return write_report(loaded, output)


def _complain(problem: object) -> None:
    print(f"lightning-memguard report: {printable(str(problem))}", file=sys.stderr)
