"""What recovery hands over when it gives up. Nothing here refers to a tensor."""

from dataclasses import dataclass

from lightning_memguard.memory.breakdown import Allocation


@dataclass(frozen=True)
class StepMemory:
    """The layer in which a step failed, and the step's own tensors."""

    layer: str
    allocations: tuple[Allocation, ...]


@dataclass(frozen=True)
class FailureContext:
    """What recovery knows about the error that ends a run.

    Attributes:
        stage: ``train``, ``validate``, ``test`` or ``predict``. Empty during set-up.
        phase: ``forward`` or ``backward``, if recovery gave up on a step.
        shapes: The last batch's shape against the usual one.
        attempts: What was tried and why nothing else was, a sentence each.
        failed_operator: The name of the operator that could not be served, and the shape, dtype
            and bytes of its result.
        step_memory: What ``measure_step`` gave for the last attempt.
        offloaded_bytes: What that attempt had moved to slower memory.
        in_update: Whether the optimizer may have changed some of the weights.
        not_retried: Why this stage's steps are not retried, if they are not.
        leak: The message of a leak that has been found.
        has_longer_rows: Whether the step's rows are larger than those of all recent batches.
    """

    stage: str = ""
    phase: str | None = None
    batch_index: int | None = None
    shapes: str = ""
    attempts: tuple[str, ...] = ()
    failed_operator: tuple[str, tuple[int, ...] | None, object, int | None] | None = None
    step_memory: StepMemory | None = None
    offloaded_bytes: int = 0
    in_update: bool = False
    not_retried: str | None = None
    leak: str | None = None
    has_longer_rows: bool = False
