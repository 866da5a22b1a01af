"""The samples of a run, in bounded memory."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

INDEX_COLUMNS = ("step", "time", "epoch", "stage", "rank")
# The curves whose spikes survive thinning everywhere, and not only where they are highest.
_SPIKY = ("step_peak_", "host_rss_", "workers_pss_", "device_allocated_", "device_reserved_")


class SampleHistory:
    """Holds at most ``capacity`` rows, spread evenly over the run however long it gets.

    When it is full, it divides the run into equal stretches and keeps the highest rows of each.
    The first row, the last row and the extremes of every column always stay.
    """

    def __init__(self, capacity: int = 4096) -> None:
        self._rows: dict[int, Mapping[str, Any]] = {}
        self._capacity, self._count, self._stretch = capacity, 0, 1

    def add(self, row: Mapping[str, Any]) -> None:
        # A spawned process inherits rank 0's rows from its parent.
        if self._rows and self._rows[0]["rank"] != row["rank"]:
            self._rows, self._count, self._stretch = {}, 0, 1
        self._rows[self._count] = row
        self._count += 1
        if len(self._rows) >= self._capacity:
            self._thin()

    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        rows = list(self._rows.values())
        return pd.DataFrame(rows) if rows else pd.DataFrame(columns=INDEX_COLUMNS)

    def peaks(self) -> dict[str, float]:
        """The maximum of each measured column, over all rows that were ever added."""
        return {name: max(values.values()) for name, values in self._columns().items()}

    def _columns(self) -> dict[str, dict[int, float]]:
        columns: dict[str, dict[int, float]] = {}
        for number, row in list(self._rows.items()):
            for name in row.keys() - INDEX_COLUMNS:
                columns.setdefault(name, {})[number] = row[name]
        return columns

    def _thin(self) -> None:
        columns = self._columns()
        extremes = {pick(c, key=c.__getitem__) for c in columns.values() for pick in (min, max)}
        curves = [values for name, values in columns.items() if name.startswith(_SPIKY)]
        while True:
            kept = extremes.union([0, self._count - 1], *map(self._highest_of_stretches, curves))
            if len(kept) <= self._capacity * 3 // 4 or self._stretch > self._count:
                break
            self._stretch *= 2  # Each is then two earlier ones, so its highest row is still there.
        self._rows = {number: self._rows[number] for number in sorted(kept)}

    def _highest_of_stretches(self, curve: dict[int, float]) -> set[int]:
        rising = sorted(curve, key=curve.__getitem__)
        return set({(n // self._stretch, self._rows[n]["stage"]): n for n in rising}.values())
