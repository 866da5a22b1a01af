"""``lightning-memguard report``: turns a run's files into one HTML page."""

import argparse
import sys
import warnings

from lightning_memguard.reporting.page import write_report
from lightning_memguard.reporting.run_files import load_run
from lightning_memguard.user_text import printable


def run(args: argparse.Namespace) -> int:
    with warnings.catch_warnings(record=True) as skipped:
        warnings.simplefilter("always", UserWarning)
        loaded = load_run(args.folder)
    for warning in skipped:
        print(printable(str(warning.message)), file=sys.stderr)
    print(printable(str(write_report(loaded, args.output))))
    return 0
