"""The public context manager, for Fabric and plain loops."""

import os
import warnings
from typing import Any

from lightning_memguard.offloading.offloader import Offloader


class offload_on_oom:
    """Carry forward and backward through an out-of-memory error, with the same result.

    When an operator cannot allocate, some of the activations that autograd has saved move to host
    memory, or to a file if the host is short, and that operator runs again. If that is not enough,
    the original error is raised.

    An object that is entered again remembers how much fitted, and offloads ahead of the failure.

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
        self._directory = None if offload_dir is None else os.fspath(offload_dir)
        self._step = Offloader()

    @property
    def offloaded_bytes(self) -> int:
        """The bytes of activations that the latest step moved out."""
        return self._step.offloaded_bytes

    def __enter__(self) -> "offload_on_oom":
        budget_bytes = self._step.next_budget_bytes
        self._step = Offloader(directory=self._directory, budget_bytes=budget_bytes).__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._step.__exit__(*error)
        if self._step.problem is not None:
            warnings.warn(
                f"Activations could not be offloaded: {self._step.problem}. "
                "Pass offload_dir, a folder on a disk with room.",
                RuntimeWarning,
                stacklevel=2,
            )
