"""What recovery has found out about one step, over the batches so far."""

from collections import deque
from dataclasses import dataclass, field

from lightning_memguard.recovery.checks.schedule import CheckSchedule
from lightning_memguard.recovery.plan import Plan
from lightning_memguard.recovery.reductions.outcomes import Rules
from lightning_memguard.recovery.result import Caveat


@dataclass
class StepProfile:
    """The engine and the attempts write it. Fallbacks only read it.

    Attributes:
        rules: How the values of the step's micro-batches merge.
        schedule: Which splits need a check.
        split_caveat: Why the latest split was not exact, or could not be shown to be.
        split_plan: The plan under which that was found.
        inexact_size: The size of the micro-batches for which a check has said so.
        stores_tensors: Whether the step rebinds tensors on the module, such as attention maps.
        must_run_once: Whether a second run of a batch has turned out to differ, or to fail.
        dropped: The fallbacks that have raised an error of their own, with the reason.
        seconds_per_element: The latest timings of each combination of fallbacks.
        shapes: The cost and the largest tensor's shape of the latest batches.
    """

    rules: Rules = field(default_factory=Rules)
    schedule: CheckSchedule = field(default_factory=CheckSchedule)
    split_caveat: Caveat | None = None
    split_plan: Plan = field(default_factory=Plan)
    inexact_size: float | None = None
    stores_tensors: bool = False
    must_run_once: bool = False
    dropped: dict[str, str] = field(default_factory=dict)
    seconds_per_element: dict[frozenset[str], deque[float]] = field(default_factory=dict)
    shapes: deque[tuple[int, tuple[int, ...]]] = field(default_factory=lambda: deque(maxlen=101))

    def new_epoch(self) -> None:
        """Forget the verdicts, since steps often change with the epoch."""
        self.schedule, self.split_caveat = CheckSchedule(), None
        self.dropped.clear()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the latest batch's largest tensor."""
        return self.shapes[-1][1] if self.shapes else ()

    def describe_shapes(self) -> str:
        """The latest batch against the median, such as ``16 x 2048; the usual is 16 x 310``."""
        if not self.shape:
            return ""
        *earlier, (_, shape) = self.shapes
        text = " x ".join(map(str, shape))
        if not earlier:
            return f"a batch of {text}"
        usual = sorted(earlier)[len(earlier) // 2][1]
        if usual == shape:
            return f"a batch of {text}, as usual"
        return f"a batch of {text}; the usual is {' x '.join(map(str, usual))}"
