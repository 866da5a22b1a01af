"""``python -m lightning_memguard``."""

import sys

from lightning_memguard.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
