"""The public context manager, for Fabric and plain loops."""

import contextlib
import functools
import gc
import os
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from lightning_memguard._compat.dispatch import tensors_in
from lightning_memguard.offloading.offloader import Offloader, Usage


class offload_on_oom:
    """Carry any tensor code through an out-of-memory error, with the same result.

    When an operator cannot allocate, idle tensors move to slower memory, where they stay usable:
    pinned host memory on CUDA, and a mapped file on a CPU. If that is not enough, the operator
    writes its results there. Tensors come back at the end of a block once memory is free again.
    If there is no slower memory either, the original error is raised, and a warning says why.

    Args:
        offload_dir: The folder of the file. The default is the system's temporary folder.

    Example::

        for batch in loader:
            with offload_on_oom():
                fabric.backward(model(batch))
                optimizer.step()
                optimizer.zero_grad()
    """

    def __init__(self, offload_dir: str | os.PathLike[str] | None = None) -> None:
        self._offloader = _shared_offloader(None if offload_dir is None else os.fspath(offload_dir))
        self._usage = Usage()
        self._watches: list[contextlib.AbstractContextManager[Usage]] = []

    @property
    def offloaded_bytes(self) -> int:
        """The bytes that the latest block placed in slower memory."""
        return self._usage.offloaded_bytes

    def __enter__(self) -> "offload_on_oom":
        self._watches.append(self._offloader.watch())
        self._usage = self._watches[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._watches.pop().__exit__(*error)
        self._offloader.bring_back()
        if self._usage.problem is not None:
            message = f"Tensors could not be offloaded: {self._usage.problem}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def _shared_offloader(directory: str | None) -> Offloader:
    """One for all blocks, so that a later one can bring back what an earlier one has moved."""
    return Offloader(directory=directory, long_lived=_training_state)


def _training_state() -> Iterator[Tensor]:
    """The weights, gradients and optimizer state of this process."""
    # `isinstance` would ask each object for its class, which runs code in proxies.
    found = [one for one in gc.get_objects() if issubclass(type(one), Parameter | Optimizer)]
    weights = [one for one in found if isinstance(one, Parameter)]
    yield from weights
    yield from (weight.grad for weight in weights if weight.is_leaf and weight.grad is not None)
    yield from tensors_in([vars(one).get("state") for one in found if isinstance(one, Optimizer)])
