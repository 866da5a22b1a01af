"""``lightning-memguard report``: turns a run's files into one HTML page."""

import argparse
import sys

from lightning_memguard.reporting.page import write_report
from lightning_memguard.reporting.run_files import load_run


def run(args: argparse.Namespace) -> int:
    """Write the page and print its path."""
    try:
        path = write_report(load_run(args.folder), args.output)
    except (OSError, ValueError) as error:
        print(f"lightning-memguard report: {error}", file=sys.stderr)
        return 2
    print(path)
    return 0
