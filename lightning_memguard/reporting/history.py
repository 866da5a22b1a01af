"""The samples of a run, in bounded memory."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

INDEX_COLUMNS = ("step", "time", "epoch", "stage", "rank")
# The curves whose spikes survive thinning everywhere, and not only where they are highest.
_SPIKY_COLUMNS = (
    "step_peak_mib",
    "host_rss_mib",
    "workers_pss_mib",
    "device_allocated_mib",
    "device_reserved_mib",
)


class SampleHistory:
    """Holds at most ``capacity`` rows, spread evenly over the run however long it gets.

    When it is full, it divides the run into equal stretches and keeps the highest rows of each.
    The first row, the last row and the extremes of every column always stay.
    """

    def __init__(self, capacity: int = 4096) -> None:
        self._capacity = capacity
        self._rows: dict[int, Mapping[str, Any]] = {}
        self._count = 0
        self._stretch = 1

    def add(self, row: Mapping[str, Any]) -> None:
        """Append a row. It leaves out what is unknown."""
        self._rows[self._count] = row
        self._count += 1
        if len(self._rows) >= self._capacity:
            self._thin()

    def keep_rank(self, rank: int) -> None:
        """Forget another rank's rows, which a spawned process inherits from its parent."""
        if self._rows and self._rows[0]["rank"] != rank:
            self._rows, self._count, self._stretch = {}, 0, 1

    def frame(self) -> "pd.DataFrame":
        """A copy of the rows, oldest first."""
        import pandas as pd

        rows = list(self._rows.values())
        return pd.DataFrame(rows) if rows else pd.DataFrame(columns=INDEX_COLUMNS)

    def peaks(self) -> dict[str, float]:
        """The maximum of each measured column, over all rows that were ever added."""
        return {name: max(values.values()) for name, values in self._columns().items()}

    def _columns(self) -> dict[str, dict[int, float]]:
        columns: dict[str, dict[int, float]] = {}
        for number, row in list(self._rows.items()):
            for name, value in row.items():
                if name not in INDEX_COLUMNS:
                    columns.setdefault(name, {})[number] = value
        return columns

    def _thin(self) -> None:
        columns = self._columns()
        extremes = {0, self._count - 1} | {
            pick(values, key=values.__getitem__)
            for values in columns.values()
            for pick in (min, max)
        }
        curves = [columns[name] for name in _SPIKY_COLUMNS if name in columns]
        while True:
            kept = extremes.union(*map(self._highest_of_stretches, curves))
            if len(kept) <= self._capacity * 3 // 4 or self._stretch > self._count:
                break
            # Each stretch is then two earlier ones, so its highest row is still there.
            self._stretch *= 2
        self._rows = {number: self._rows[number] for number in sorted(kept)}

    def _highest_of_stretches(self, curve: dict[int, float]) -> set[int]:
        highest: dict[tuple[int, str], int] = {}
        for number, value in curve.items():
            stretch = number // self._stretch, self._rows[number]["stage"]
            if value > curve[highest.setdefault(stretch, number)]:
                highest[stretch] = number
        return set(highest.values())
