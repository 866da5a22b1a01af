"""What recovery keeps in a checkpoint."""

import math
from dataclasses import dataclass, field
from typing import Any

from lightning_memguard.recovery.plan import Amp
from lightning_memguard.recovery.sizes import SizeSearch

VERSION = 3
# The stored keys. Renaming a field must not rename its key.
_KEYS = (
    *("recompute", "offload", "amp", "loss_scale"),
    *("capacity_bytes", "recoveries", "skipped_batches", "synced_logs"),
)
_SEARCH_KEYS = ("fits", "fails", "wait", "backoff", "searching")
# Two readings of one device's size can differ a little.
_LARGER = 1.05


@dataclass
class RecoveryState:
    """All that outlives a run.

    Attributes:
        searches: What fits, by the stage and ``Plan.key``.
        recompute: Whether activation checkpointing has been used.
        offload: Whether a step has needed overflow memory.
        amp: The mixed precision that has been switched on.
        loss_scale: The factor on the loss in fp16.
        capacity_bytes: The size of the device on which the searches were made.
        recoveries: How many batches have run out of memory and been finished.
        skipped_batches: How many have been left out.
        synced_logs: The type, reduction and last value of each log that a training step sends
            to the other ranks, so that a rank that skips its batch can send them too.
    """

    searches: dict[str, SizeSearch] = field(default_factory=dict)
    recompute: bool = False
    offload: bool = False
    amp: Amp | None = None
    loss_scale: float = 2.0**16
    capacity_bytes: int | None = None
    recoveries: int = 0
    skipped_batches: int = 0
    synced_logs: list[tuple[str, str, float]] | None = None

    def search(self, key: str) -> SizeSearch:
        """What is known to fit, for a stage's name followed by ``Plan.key``."""
        if key not in self.searches:
            self.searches[key] = SizeSearch()
        return self.searches[key]

    def forget_sizes(self) -> None:
        """After giving up: whoever resumes has freed memory, and "nothing fits" would mislead."""
        self.searches.clear()

    def move_to(self, capacity_bytes: int | None) -> None:
        """Forget what failed if the device has more memory than the one that it failed on."""
        if (
            capacity_bytes
            and self.capacity_bytes
            and capacity_bytes > _LARGER * self.capacity_bytes
        ):
            self.searches = {key: SizeSearch(old.fits) for key, old in self.searches.items()}
        self.capacity_bytes = capacity_bytes

    def to_dict(self) -> dict[str, Any]:
        """Plain values. Empty if nothing has failed, so that checkpoints stay as they were."""
        has_acted = self.recoveries or self.amp or self.offload or self.skipped_batches
        has_failed = any(search.fails < math.inf for search in self.searches.values())
        if not (has_acted or has_failed or self.synced_logs is not None):
            return {}
        plans = {
            name: {key: getattr(search, key) for key in _SEARCH_KEYS}
            for name, search in self.searches.items()
            # Whether overflow memory can be had depends on the machine that resumes.
            if "+offload" not in name
        }
        return {"version": VERSION, "plans": plans, **{key: getattr(self, key) for key in _KEYS}}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RecoveryState":
        """Read what ``to_dict`` gave, in this release or an earlier one.

        Raises:
            ValueError: If a later release wrote it.
        """
        if not stored:
            return cls()
        if stored.get("version") == 1:
            stored = _from_version_1(stored)
        if stored.get("version") == 2:
            stored = _from_version_2(stored)
        if (version := stored.get("version")) != VERSION:
            raise ValueError(
                f"the checkpoint's OOMRecovery state has version {version}, and this release reads "
                f"versions up to {VERSION}: upgrade lightning-memguard"
            )
        searches = {name: SizeSearch(**values) for name, values in stored["plans"].items()}
        for search in searches.values():
            search.resume()
        return cls(searches, **{key: stored[key] for key in _KEYS if key in stored})


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had two fixed names for training's plans, and a whole ``GradScaler``."""
    amp = "+mixed precision" if stored.get("amp") else ""
    names = {"train": f"train{amp}", "train_recomputed": f"train+activation checkpointing{amp}"}
    migrated = {**stored, "version": 2}
    migrated["plans"] = {names.get(name, name): plan for name, plan in stored["plans"].items()}
    if "scale" in stored.get("scaler", {}):
        migrated["loss_scale"] = float(stored["scaler"]["scale"])
    return migrated


def _from_version_2(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 2 joined the fallbacks' display names. What failed with offloading now fits."""
    keys = {
        "": "",
        "activation checkpointing": "+recompute",
        "mixed precision": "+amp",
        "activation checkpointing+mixed precision": "+recompute+amp",
    }
    plans = {}
    for name, plan in stored["plans"].items():
        stage, _, fallbacks = name.partition("+")
        if fallbacks in keys and not stage.endswith(" check"):
            plans[stage + keys[fallbacks]] = plan
    return {**stored, "version": 3, "plans": plans}
