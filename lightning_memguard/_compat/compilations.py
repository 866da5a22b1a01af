"""Reads how much ``torch.compile`` has compiled."""

import sys


def compiled_graphs() -> int:
    """The graphs that this process has compiled so far, recompilations included."""
    # Importing Dynamo takes seconds, and a process that has not imported it has compiled nothing.
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters.get("stats", {}).get("unique_graphs", 0)) if utils else 0
