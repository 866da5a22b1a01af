"""Watches the operators of one step, and makes room for any that runs out of memory."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_memguard._compat.dispatch import OperatorMode, never_compiled, resume_autocast
from lightning_memguard._compat.saved_tensors import Hooks, compiled_region_that_saves, installed
from lightning_memguard.diagnosis.classify import read_error
from lightning_memguard.offloading.activations import Saved, SavedActivations
from lightning_memguard.offloading.operators import rule_for, scratch_of
from lightning_memguard.offloading.room import room_on, set_aside
from lightning_memguard.offloading.store import Store

T = TypeVar("T")

# Keeping to the budget is tried before every operator, so it may not search for long.
_PATIENCE = 32
# A compiled region needs room for what it saves, and as much again for its temporaries.
_REGIONS_OF_ROOM = 2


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
        self._pid = os.getpid()
        self._is_exhausted = self._has_saved = False
        self._region: int | None = None
        self._bytes_before_region = 0
        self._spare: object = None
        self._mode: OperatorMode | None = None
        self._contexts: contextlib.ExitStack | None = None

    @property
    def offloaded_bytes(self) -> int:
        """The bytes of activations that were moved out."""
        return self._activations.offloaded_bytes

    def __enter__(self) -> "Offloader":
        if self._contexts is not None:
            raise RuntimeError("An Offloader serves one step. Make a new one for the next.")
        self._spare = set_aside()
        hooks = Hooks(self._pack, self._unpack, self._retrying)
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(installed(hooks))
            self._mode = contexts.enter_context(OperatorMode(self._run_operator))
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
        self._store = self._mode = self._spare = None
        if error is not None and read_error(error) is not None:
            self.next_budget_bytes = self._budget_after_error()

    @never_compiled
    def _pack(self, tensor: Tensor) -> Saved:
        self._is_exhausted, self._has_saved = False, True
        region = compiled_region_that_saves()
        if region is not None and region != self._region:
            self._activations.count()
            self._region, self._bytes_before_region = region, self._activations.saved_bytes
        saved = self._activations.pack(tensor)
        if region is not None:
            self._leave_room_for_next_region(tensor.device)
        if self.next_budget_bytes is not None:
            self._keep_to(self.next_budget_bytes)
        return saved

    @never_compiled
    def _unpack(self, saved: Saved) -> Tensor:
        tensor = self._activations.unpack(saved)
        if saved.disguise is not None and self._mode is not None:
            self._mode.disguise_next_alias(tensor, *saved.disguise)
        return tensor

    def _leave_room_for_next_region(self, device: torch.device) -> None:
        """Compiled kernels allocate unseen, so expect another region like the one that has run."""
        self._activations.count()
        earlier_bytes = self._bytes_before_region
        size = self._activations.saved_bytes - earlier_bytes
        # A region that holds most of the model is not followed by its like.
        if 0 < size <= earlier_bytes and (lack := _REGIONS_OF_ROOM * size - room_on(device)) > 0:
            budget = max(0, self._activations.resident_bytes - int(lack))
            self.next_budget_bytes = min(self._most_kept(), budget)

    def _run_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.next_budget_bytes is not None:
            self._keep_to(self.next_budget_bytes)
        rule = rule_for(operator)
        if rule.is_extension:
            resume_autocast()
        if rule.needs_room:
            for device, size in scratch_of(args, kwargs).items():
                if (lack := size - room_on(device)) > 0:
                    self._free(int(lack), on_host=device.type == "cpu")
        restore = None
        if rule.needs_snapshot:
            restore = self._retrying(functools.partial(rule.snapshot, args, kwargs))
        attempt = 0
        while True:
            try:
                return rule.call(*args, **kwargs)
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
        self._spare = None
        if (found := read_error(error)) is None:
            return False
        message, _ = found
        self.failures += attempt == 0
        if not (can_retry and message.format.retry_safe):
            return False
        activations = self._activations
        activations.count()
        # The error names one allocation. The operator may need more, or a larger gap.
        size = (message.sizes.requested or activations.resident_bytes // 16 or 1) << attempt
        moved = self._free(size, on_host=message.format.on_host or not activations.uses_device)
        # The failure may have been a passing one, so every call gets a second chance.
        self._is_exhausted = not moved and attempt > 0
        return not self._is_exhausted

    def _free(self, size: int, *, on_host: bool) -> int:
        """Move out what is lacking now, and from here on as much ahead. Returns the bytes moved."""
        self._activations.count()
        before = self.offloaded_bytes
        self._offload(size, on_host=on_host)
        if moved := self.offloaded_bytes - before:
            # Not what is in place now: late in backward that is little, whatever the budget.
            self.next_budget_bytes = max(0, self._most_kept() - moved)
        return moved

    def _most_kept(self) -> int:
        peak, budget = self._activations.peak_bytes, self.next_budget_bytes
        return peak if budget is None else min(peak, budget)

    def _keep_to(self, budget_bytes: int) -> None:
        activations = self._activations
        activations.count()
        if (excess := activations.resident_bytes - budget_bytes) > 0:
            self._offload(excess, on_host=not activations.uses_device, patience=_PATIENCE)

    def _offload(self, size: int, *, on_host: bool, patience: int | None = None) -> None:
        # A DataLoader worker that is forked during the step inherits the hooks, and the file.
        if self._store is None or self.problem is not None or os.getpid() != self._pid:
            return
        try:
            self._activations.offload(size, self._store, on_host=on_host, patience=patience)
        except OSError as error:
            self.problem = error.strerror or str(error)

    def _budget_after_error(self) -> int | None:
        self._activations.count()
        peak = self._activations.peak_bytes
        if self._is_exhausted or self.problem is not None or not (peak or self._has_saved):
            return self._given_budget_bytes
        budget = self._most_kept()
        # Each value costs a whole attempt, so the last few halvings are made at once.
        total = peak + self.offloaded_bytes
        return budget // 2 if budget > total // 4 else 0
