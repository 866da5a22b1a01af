"""The public context manager, for Fabric and plain loops."""

import contextlib
import functools
import gc
import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_memguard._compat.dispatch import tensors_in
from lightning_memguard.offloading.offloader import Offloader, Usage
from lightning_memguard.probes.budget import Budgeted
from lightning_memguard.user_text import printable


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
        directory = None if offload_dir is None else os.fspath(offload_dir)
        self._offloader = _shared_offloader(directory, os.getpid())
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
            warnings.warn(printable(message), RuntimeWarning, stacklevel=2)


@functools.cache
def _shared_offloader(directory: str | None, pid: int) -> Offloader:
    """One for a process's blocks, so that a later one can bring back what an earlier one moved."""
    find_owners = Budgeted(_find_owners, share=0.01, burst_s=0)
    return Offloader(directory=directory, long_lived=lambda: _training_state(find_owners))


def _find_owners() -> list["weakref.ref[Module | Optimizer]"]:
    # `isinstance` would ask each object for its class, which runs code in proxies.
    kinds = Module, Optimizer
    return [weakref.ref(one) for one in gc.get_objects() if issubclass(type(one), kinds)]


def _training_state(find_owners: Callable[[], list[Any]]) -> list[Tensor]:
    """The weights, gradients and optimizer state of this process."""
    owners = [owner for ref in find_owners() if (owner := ref()) is not None]
    weights = tensors_in([vars(owner).get("_parameters") for owner in owners])
    states = [vars(owner).get("state") for owner in owners if isinstance(owner, Optimizer)]
    return weights + tensors_in([[weight.grad for weight in weights if weight.is_leaf], states])
