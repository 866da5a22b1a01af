"""Tracks the storages that autograd has saved, moves them out, and brings them back."""

import threading
import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from lightning_memguard._compat.dispatch import is_ordinary, never_compiled, without_modes
from lightning_memguard._compat.graphs import plain_tensors
from lightning_memguard._compat.saved_tensors import is_parameter_view, storage_key, tensors_on
from lightning_memguard._compat.tensors import version
from lightning_memguard.offloading.store import Store, Stored

_DEVICE_TYPES = frozenset({"cpu", "cuda", "xpu", "mps"})


class _Activation:
    """One storage, however many views of it were saved. It is resident if it has no ``copy``.

    The views are aliases that nobody else sees. While the storage is out they are empty, but keep
    their version counters.
    """

    __slots__ = ("copy", "is_on_host", "key", "layouts", "size", "storage", "views")

    def __init__(self, storage: torch.UntypedStorage, is_on_host: bool) -> None:
        self.storage: torch.UntypedStorage | None = storage
        self.key, self.size, self.is_on_host = storage_key(storage), storage.nbytes(), is_on_host
        self.views: dict[int, Tensor] = {}
        self.copy: Stored | None = None
        self.layouts: dict[int, tuple[Any, ...]] = {}

    def is_held_by_autograd_alone(self) -> bool:
        """Moving a storage that something else holds, as a buffer or the batch, frees nothing."""
        storage = self.storage
        if storage is None or tensors_on(storage) > len(self.views):
            return False
        # FSDP and its like resize storages by hand.
        return storage.nbytes() == self.size > 0


class Saved:
    """What autograd holds in place of a tensor.

    Attributes:
        owner: Who may move ``tensor``, if it is an alias that can move.
        original: The tensor itself, if it is a leaf such as a buffer.
        disguise: The tensor's class and Python attributes, if it has any of its own.
    """

    __slots__ = ("disguise", "original", "owner", "tensor", "version")

    def __init__(self, tensor: Tensor, owner: "SavedActivations | None" = None) -> None:
        self.tensor, self.owner = tensor, owner
        self.original: weakref.ref[Tensor] | None = None
        self.disguise: tuple[type, dict[str, Any]] | None = None
        self.version: int = version(tensor)

    @never_compiled
    def __del__(self) -> None:
        if self.owner is not None:
            self.owner.release(id(self.tensor))


class SavedActivations:
    """Autograd's ``pack`` and ``unpack`` hooks, and the storages that have passed through them.

    A step that fits never needs the sizes, so they include only what ``count`` has seen.

    Attributes:
        resident_bytes: The saved storages that are in place, whoever else holds them.
        saved_bytes: All that were saved so far.
        peak_bytes: The most that were in place at once.
        offloaded_bytes: All that were moved out so far.
        uses_device: Whether any was on an accelerator.
    """

    def __init__(self) -> None:
        self.resident_bytes = self.saved_bytes = self.peak_bytes = self.offloaded_bytes = 0
        self.uses_device = False
        # By the identity of the alias.
        self._uncounted: dict[int, Tensor] = {}
        self._counted: dict[int, _Activation] = {}
        # By the storage. Oldest first, which is the one that backward needs last.
        self._resident: OrderedDict[int, _Activation] = OrderedDict()
        # Backward runs on one thread a device.
        self._lock = threading.RLock()

    def pack(self, tensor: Tensor) -> Saved:
        """Take over a tensor that autograd saves."""
        kind = type(tensor)
        with plain_tensors():
            is_leaf = tensor.is_leaf
            # A node's own output would hold the node in a cycle, so all but leaves are detached.
            if kind is not Tensor and not is_ordinary(kind):
                return Saved(tensor if is_leaf else tensor.detach())
            if is_leaf and (tensor.requires_grad or issubclass(kind, Parameter)):
                saved = Saved(tensor)
            else:
                with without_modes():
                    saved = Saved(tensor.detach())
                if is_leaf:
                    saved.original = weakref.ref(tensor)
                if not is_parameter_view(tensor):
                    saved.owner, self._uncounted[id(saved.tensor)] = self, saved.tensor
        if tensor.__dict__ or (kind is not Tensor and kind is not Parameter):
            saved.disguise = kind, tensor.__dict__
        return saved

    def unpack(self, saved: Saved) -> Tensor:
        """Give a saved tensor back, loading it if it was moved out."""
        # Hooks switch autograd's own check off.
        if (now := version(saved.tensor)) != saved.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {saved.tensor.dtype} tensor is at version {now}; expected "
                f"version {saved.version} instead. Hint: enable anomaly detection to find the "
                "operation, with torch.autograd.set_detect_anomaly(True)."
            )
        # As autograd does, show a buffer whose `data` was assigned since.
        if saved.original is not None and (original := saved.original()) is not None:
            return original
        if saved.owner is None:
            return saved.tensor
        with self._lock:
            activation = self._counted.get(id(saved.tensor))
            if activation is not None and activation.copy is not None:
                self._load(activation, activation.copy)
            # One more view, which keeps the storage in place while it is in use.
            with without_modes():
                return saved.tensor.detach()

    def release(self, key: int) -> None:
        """Forget an alias that autograd has dropped."""
        self._uncounted.pop(key, None)
        if key in self._counted:
            with self._lock:
                activation = self._counted.pop(key)
                del activation.views[key]
                if not activation.views:
                    self._dismiss(activation)

    def count(self) -> None:
        """Bring the sizes up to date."""
        if not self._uncounted:
            return
        with self._lock:
            for key, view in self._uncounted.copy().items():
                if _can_move(view):
                    self._add(view)
                # The garbage collector may have released it meanwhile.
                if self._uncounted.pop(key, None) is None:
                    self.release(key)

    def _add(self, view: Tensor) -> None:
        storage = view.untyped_storage()
        if (activation := self._resident.get(storage_key(storage))) is None:
            activation = _Activation(storage, view.is_cpu)
            self.saved_bytes += activation.size
        activation.views[id(view)] = view
        self._counted[id(view)] = activation
        self._admit(activation)

    def offload(self, size: int, store: Store, *, on_host: bool, patience: int | None) -> None:
        """Move out at least ``size`` bytes, if autograd alone holds as many.

        Args:
            size: The bytes to free.
            store: Where they go.
            on_host: Whether to free the host's memory or the device's.
            patience: How many storages that cannot move to pass over, if not all.
        """
        with self._lock, without_modes():
            goal = self.offloaded_bytes + size
            patience = min(patience or len(self._resident), len(self._resident))
            while self._resident and patience and self.offloaded_bytes < goal:
                activation = self._resident[next(iter(self._resident))]
                self._resident.move_to_end(activation.key)
                if activation.is_on_host == on_host and activation.is_held_by_autograd_alone():
                    self._move_out(activation, store)
                else:
                    patience -= 1

    def _move_out(self, activation: _Activation, store: Store) -> None:
        storage, views = activation.storage, list(activation.views.values())
        assert storage is not None
        device = storage.device
        if device.type in ("cuda", "xpu"):
            # A kernel on another stream may still be writing it.
            torch.get_device_module(device).synchronize(device)
        layouts = {id(view): (view.storage_offset(), view.shape, view.stride()) for view in views}
        blanks = [view.new_empty(0) for view in views]
        copy = store.put(torch.empty(0, dtype=torch.uint8, device=device).set_(storage))
        activation.storage, activation.copy, activation.layouts = None, copy, layouts
        self._dismiss(activation)
        for view, blank in zip(views, blanks, strict=True):
            view.data = blank
        self.offloaded_bytes += activation.size

    def _load(self, activation: _Activation, copy: Stored) -> None:
        storage = copy.load().untyped_storage()
        with without_modes():
            for view in list(activation.views.values()):
                view.data = view.new_empty(0).set_(storage, *activation.layouts[id(view)])
        activation.storage, activation.key, activation.copy = storage, storage_key(storage), None
        self._admit(activation)

    def _admit(self, activation: _Activation) -> None:
        if activation.key not in self._resident:
            self._resident[activation.key] = activation
            self.resident_bytes += activation.size
            self.peak_bytes = max(self.peak_bytes, self.resident_bytes)
            self.uses_device = self.uses_device or not activation.is_on_host

    def _dismiss(self, activation: _Activation) -> None:
        if self._resident.get(activation.key) is activation:
            del self._resident[activation.key]
            self.resident_bytes -= activation.size


def _can_move(tensor: Tensor) -> bool:
    """Whether a tensor is no more than a storage and strides, in memory that torch owns."""
    return (
        tensor.layout is torch.strided
        and tensor.device.type in _DEVICE_TYPES
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and tensor.untyped_storage().resizable()
    )
