"""Watches the operators of one step, and makes room for any that runs out of memory."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, TypeVar

from torch import Tensor

from lightning_memguard._compat.dispatch import OperatorMode, never_compiled
from lightning_memguard._compat.saved_tensors import Hooks, installed
from lightning_memguard.diagnosis.classify import read_error
from lightning_memguard.diagnosis.messages import Message
from lightning_memguard.recovery.offloading.activations import SavedActivations
from lightning_memguard.recovery.offloading.operators import rule_for
from lightning_memguard.recovery.offloading.store import Store

T = TypeVar("T")

# Keeping to the budget is tried before every operator, so it may not search for long.
_PATIENCE = 32


class Offloader:
    """A context manager around the forward and backward passes of one step. Use it once.

    A compiled region saves its activations only when it ends. Those of earlier regions can make
    room for it, but a model that is compiled as one graph gains nothing.

    Args:
        directory: Where activations go when host memory is short. The default is the system's
            temporary folder.
        budget_bytes: Keep at most this many bytes of saved activations in place, without waiting
            for a failure. Those that something else holds count, but cannot move.
        host_limit_bytes: A limit on host memory beside the machine's and the cgroup's.

    Attributes:
        failures: How many operators ran out of memory.
        next_budget_bytes: The budget for the next such step. After an error that no retry could
            reach it is lower than this step's, and if lowering cannot help it is the one given.
        problem: Why activations could not be stored, in words for the user.
    """

    def __init__(
        self,
        *,
        directory: str | os.PathLike[str] | None = None,
        budget_bytes: int | None = None,
        host_limit_bytes: int | None = None,
    ) -> None:
        self.failures = 0
        self.next_budget_bytes = budget_bytes
        self.problem: str | None = None
        self._given_budget_bytes = budget_bytes
        self._activations = SavedActivations()
        self._store: Store | None = Store(directory, host_limit_bytes=host_limit_bytes)
        self._is_exhausted = False
        self._contexts: contextlib.ExitStack | None = None

    @property
    def offloaded_bytes(self) -> int:
        """The bytes of activations that were moved out."""
        return self._activations.offloaded_bytes

    def __enter__(self) -> "Offloader":
        if self._contexts is not None:
            raise RuntimeError("An Offloader serves one step. Make a new one for the next.")
        hooks = Hooks(self._pack, self._activations.unpack, self._retrying)
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(installed(hooks))
            contexts.enter_context(OperatorMode(self._run_operator))
            self._contexts = contexts.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._contexts is not None
        self._contexts.close()
        # The graph may outlive the context. The file closes with the last activation in it.
        self._store = None
        if error is not None and read_error(error) is not None:
            self.next_budget_bytes = self._budget_after_error()

    @never_compiled
    def _pack(self, tensor: Tensor) -> object:
        self._is_exhausted = False
        saved = self._activations.pack(tensor)
        self._keep_to_budget()
        return saved

    def _run_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._keep_to_budget()
        rule = rule_for(operator)
        restore = None
        if rule.needs_snapshot:
            restore = self._retrying(functools.partial(rule.snapshot, args, kwargs))
        attempt = 0
        while True:
            try:
                return operator(*args, **kwargs)
            except (RuntimeError, MemoryError) as error:
                if not self._make_room(error, attempt, rule.can_retry(args, kwargs)):
                    raise
            attempt += 1
            if restore is not None:
                restore()

    def _retrying(self, allocate: Callable[[], T]) -> T:
        attempt = 0
        while True:
            try:
                return allocate()
            except (RuntimeError, MemoryError) as error:
                if not self._make_room(error, attempt, can_retry=True):
                    raise
            attempt += 1

    def _make_room(self, error: BaseException, attempt: int, can_retry: bool) -> bool:
        """Answer a failed call. Returns whether to call again."""
        if (found := read_error(error)) is None:
            return False
        message: Message = found[0]
        self.failures += attempt == 0
        if not (can_retry and message.format.retry_safe):
            return False
        activations, before = self._activations, self.offloaded_bytes
        # The error names one allocation. The operator may need more, or a larger gap.
        size = (message.sizes.requested or activations.resident_bytes // 16 or 1) << attempt
        self._offload(size, on_host=message.format.on_host or not activations.uses_device)
        if self.offloaded_bytes == before:
            # The failure may have been a passing one, so every call gets a second chance.
            self._is_exhausted = attempt > 0
            return not self._is_exhausted
        # What is in place now is what fits, so from here on room is made ahead of the failure.
        budget = self.next_budget_bytes
        resident = activations.resident_bytes
        self.next_budget_bytes = resident if budget is None else min(budget, resident)
        return True

    def _keep_to_budget(self) -> None:
        budget, activations = self.next_budget_bytes, self._activations
        if budget is not None and (excess := activations.resident_bytes - budget) > 0:
            self._offload(excess, on_host=not activations.uses_device, patience=_PATIENCE)

    def _offload(self, size: int, *, on_host: bool, patience: int | None = None) -> None:
        if self._store is None or self.problem is not None:
            return
        try:
            self._activations.offload(size, self._store, on_host=on_host, patience=patience)
        except OSError as error:
            self.problem = error.strerror or str(error)

    def _budget_after_error(self) -> int | None:
        peak = self._activations.peak_bytes
        if self._is_exhausted or self.problem is not None or not peak:
            return self._given_budget_bytes
        budget = peak if self.next_budget_bytes is None else min(peak, self.next_budget_bytes)
        # Each value costs a whole attempt, so the last few halvings are made at once.
        total = peak + self.offloaded_bytes
        return budget // 2 if budget > total // 4 else 0
