"""Decides which advice is worth showing, and in which order."""

from collections.abc import Iterable
from typing import NamedTuple

# What would free less of the memory than this is not why it ran out.
_LEAST_SHARE = 0.1


class Advice(NamedTuple):
    """One change that the user could make.

    Attributes:
        text: The line to paste, if there is one, and why.
        frees_bytes: About how much memory it would free.
        is_at_site: Whether it is about the work that failed, rather than what was there before.
    """

    text: str
    frees_bytes: float
    is_at_site: bool = False


def best_first(candidates: Iterable[Advice], needed_bytes: float) -> list[str]:
    """The advice that frees enough to matter.

    Advice about the work that failed leads, unless other advice frees over twice as much.
    ``needed_bytes`` is the memory in use, with the request that failed.
    """
    least = max(1, _LEAST_SHARE * needed_bytes)
    kept = (each for each in candidates if each.frees_bytes >= least)
    ranked = sorted(kept, key=lambda each: -each.frees_bytes * (2 if each.is_at_site else 1))
    return list(dict.fromkeys(each.text for each in ranked))
