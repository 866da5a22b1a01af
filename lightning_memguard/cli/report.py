"""``lightning-memguard report``: turns a run's files into one HTML page."""

import argparse
import sys
import warnings

from lightning_memguard.reporting.page import write_report
from lightning_memguard.reporting.run_files import load_run
from lightning_memguard.user_text import printable


def run(args: argparse.Namespace) -> int:
    """Write the page and print its path."""
    try:
        with warnings.catch_warnings(record=True) as skipped:
            warnings.simplefilter("always", UserWarning)
            loaded = load_run(args.folder)
        for warning in skipped:
            _complain(warning.message)
        path = write_report(loaded, args.output)
    except (OSError, ValueError) as error:
        _complain(error)
        return 2
    print(path)
    return 0


def _complain(problem: object) -> None:
    print(f"lightning-memguard report: {printable(str(problem))}", file=sys.stderr)
