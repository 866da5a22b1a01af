"""What recovery has found out, as it is kept in a checkpoint."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_memguard.recovery.fallbacks.mixed_precision import Amp
from lightning_memguard.recovery.size_search import SizeSearch

VERSION = 1
RECOMPUTED = "train_recomputed"
# Two readings of one device's size can differ a little.
_LARGER = 1.05


@dataclass
class RecoveryState:
    """All that outlives a run.

    Attributes:
        plans: A plan for each stage, and one for training with recomputation.
        recompute: Whether recomputation has been switched on.
        amp: The mixed precision that has been switched on.
        scaler: The state of fp16's loss scaler.
        probe_rows: How many rows a probe may take, for the stages in which more did not fit.
        capacity_bytes: The size of the device on which the plans were made.
        recoveries: How many batches have run out of memory and been finished.
    """

    plans: dict[str, SizeSearch] = field(default_factory=dict)
    recompute: bool = False
    amp: Amp | None = None
    scaler: dict[str, Any] = field(default_factory=dict)
    probe_rows: dict[str, int] = field(default_factory=dict)
    capacity_bytes: int | None = None
    recoveries: int = 0

    def plan(self, name: str) -> SizeSearch:
        """The plan of a stage."""
        if name not in self.plans:
            self.plans[name] = SizeSearch()
        return self.plans[name]

    def forget_training_plans(self) -> dict[str, SizeSearch]:
        """Start training's plans anew, since a piece now needs less memory.

        Returns:
            The plans as they were.
        """
        before = dict(self.plans)
        self.plans.update({"train": SizeSearch(), RECOMPUTED: SizeSearch()})
        return before

    def forget_plans(self) -> None:
        """After giving up: whoever resumes has made room, and "nothing fits" would mislead."""
        self.plans.clear()
        self.probe_rows.clear()

    def move_to(self, capacity_bytes: int | None) -> None:
        """Forget what failed if the device has more room than the one that it failed on."""
        if (
            capacity_bytes
            and self.capacity_bytes
            and capacity_bytes > _LARGER * self.capacity_bytes
        ):
            self.plans = {name: SizeSearch(fits=plan.fits) for name, plan in self.plans.items()}
            self.probe_rows.clear()
        self.capacity_bytes = capacity_bytes

    def to_dict(self) -> dict[str, Any]:
        """Plain values. Empty if nothing has failed, so that checkpoints stay as they were."""
        if not (self.recoveries or self.amp) and all(
            plan.fails == math.inf for plan in self.plans.values()
        ):
            return {}
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RecoveryState":
        """Read what ``to_dict`` gave.

        Raises:
            ValueError: If a later release wrote it.
        """
        values = dict(stored)
        if values and (version := values.pop("version", None)) != VERSION:
            raise ValueError(
                f"the checkpoint's OOMRecovery state has version {version}, and this release reads "
                f"version {VERSION}: upgrade lightning-memguard"
            )
        plans = {name: SizeSearch(**plan) for name, plan in values.pop("plans", {}).items()}
        for plan in plans.values():
            plan.resume()
        return cls(plans=plans, **values)
