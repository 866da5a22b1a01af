"""Says which of a split batch's outputs, logs and state differ from the whole batch's."""

from lightning_memguard.containers import Path, format_path
from lightning_memguard.recovery.reductions.merging import Merge
from lightning_memguard.recovery.reductions.outcomes import LOSS, Rules
from lightning_memguard.recovery.result import Caveat, Level
from lightning_memguard.recovery.rollback.changes import Change, Changes
from lightning_memguard.recovery.step import Stage

_METRIC_REMEDY = "A torchmetrics object that is given each row's values would be exact."


def check_merged_values(
    stage: Stage, merge: Merge, rules: Rules, changes: Changes, mixing: str | None
) -> list[Caveat]:
    """State can steer later steps, so it counts as training does. A logged value cannot."""
    paths = {*rules.unexplained, *merge.ragged} - {LOSS}
    state = {path for path in paths if path[0] == "state" and path[1] in changes}
    steering = sorted({path[1] for path in state if changes[path[1]].role != "mean"})
    caveats = []
    if steering:
        reason = f"the step updates {steering[0]} from all its rows"
        caveats.append(Caveat(Level.INEXACT, reason))
    names = {_mean_name(path, changes[path[1]]) for path in state}
    names |= {_name(path) for path in paths if path[0] != "state"}
    if listed := ", ".join(sorted(filter(None, names))):
        reason = f"{listed} cannot be computed from the micro-batches"
        if merge.ragged:
            reason += ", so it is now a list of rows or of their values"
        elif mixing:
            reason += f": {mixing}"
        level = Level.ESTIMATE if stage == "train" else Level.INEXACT
        caveats.append(Caveat(level, reason, _METRIC_REMEDY))
    return caveats


def _name(path: Path) -> str | None:
    if path[0] == "output":
        return format_path("the step's output", path[1:])
    return f"the logged {path[1][0].partition('.')[2]!r}" if path[2] == "value" else None


def _mean_name(path: Path, change: Change) -> str | None:
    is_value = change.role == "mean" and path[1].endswith("mean_value")
    return f"the mean in {change.owner.rstrip('.')}" if is_value else None
