"""The steps that ``DistributedDataParallel.forward`` takes around the module, one by one."""

import traceback
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_memguard._compat.namespaces import lightning_module

_NAMES = (
    *("_pre_forward", "_post_forward", "_sync_buffers"),
    *("_check_sync_bufs_pre_fwd", "_check_reducer_finalized"),
)


def unsupported_feature(wrapper: DistributedDataParallel) -> str | None:
    """What keeps these functions from doing all that the wrapper would."""
    if missing := [name for name in _NAMES if not hasattr(wrapper, name)]:
        return f"a torch whose DDP has no {missing[0]}"
    features = {
        "mixed_precision": "DDP's own mixed precision",
        "_delay_all_reduce_params": "DDP's delayed all-reduce",
        "_use_python_reducer": "DDP's Python reducer",
        "buffer_hook": "a DDP buffer hook",
    }
    return next((text for name, text in features.items() if getattr(wrapper, name, None)), None)


def broadcast_buffers(wrapper: Any) -> None:
    """Do now the broadcast that the next forward pass would start with."""
    if wrapper.require_forward_param_sync and wrapper._check_sync_bufs_pre_fwd():
        # The forward pass would rebuild the buckets first, which is a collective too.
        if torch.is_grad_enabled():
            wrapper.reducer._rebuild_buckets()
        wrapper._sync_buffers()
        wrapper.require_forward_param_sync = False


def begin_forward(wrapper: Any) -> None:
    """Do what the wrapper does before it calls the module. It needs some input to move."""
    wrapper._pre_forward(0)


def arm_reducer(trainer: Trainer, outputs: list[Tensor]) -> None:
    """Do what the wrapper does after the module has returned ``outputs``."""
    lightning_module(trainer, "overrides.distributed").prepare_for_backward(
        trainer.strategy.model, outputs
    )


def check_reduced(wrapper: Any) -> None:
    """Raise DDP's own error if the reducer still waits for a gradient."""
    wrapper._check_reducer_finalized()


def is_recording_static_graph(wrapper: Any) -> bool:
    """Whether this is the step in which ``static_graph`` learns the graph."""
    return bool(wrapper.static_graph and not wrapper._static_graph_delay_allreduce_enqueued)


def is_in_own_collective() -> bool:
    """Whether the wrapper itself is the caller, as when it lays out its buckets at step two."""
    own = DistributedDataParallel._pre_forward.__code__
    return any(frame.f_code is own for frame, _ in traceback.walk_stack(None))
