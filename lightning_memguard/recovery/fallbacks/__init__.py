"""Ways to need less memory. After each failure, the first one here that has a plan gets its turn.

To add one, write a ``Fallback`` in a file of its own and put it in this list.
"""

from lightning_memguard.recovery.fallbacks.activation_checkpointing import ActivationCheckpointing
from lightning_memguard.recovery.fallbacks.expandable_segments import ExpandableSegments
from lightning_memguard.recovery.fallbacks.fallback import Fallback
from lightning_memguard.recovery.fallbacks.last_state import LastState
from lightning_memguard.recovery.fallbacks.micro_batches import (
    AdaptedMicroBatches,
    InexactMicroBatches,
    MicroBatches,
)
from lightning_memguard.recovery.fallbacks.mixed_precision import MixedPrecision
from lightning_memguard.recovery.fallbacks.offloading import FasterOffloading, Offloading
from lightning_memguard.recovery.fallbacks.parked_gradients import ParkedGradients
from lightning_memguard.recovery.fallbacks.retry import ConfirmFailure, WaitAndRetry
from lightning_memguard.recovery.fallbacks.skip import Skip
from lightning_memguard.recovery.fallbacks.uncompiled import Uncompiled

FALLBACKS: list[type[Fallback]] = [
    # These end on the same weights, and the cheaper come first.
    ExpandableSegments,
    MicroBatches,
    AdaptedMicroBatches,
    ParkedGradients,
    FasterOffloading,
    ActivationCheckpointing,
    Offloading,
    Uncompiled,
    WaitAndRetry,
    # These change the result, and say so.
    InexactMicroBatches,
    ConfirmFailure,
    LastState,
    MixedPrecision,
    Skip,
]
