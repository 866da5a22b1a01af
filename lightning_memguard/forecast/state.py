"""Undoes dry runs: a ``Snapshot``, and what whole fits change beyond what one step does."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from lightning_memguard._compat.dispatch import is_dense
from lightning_memguard._compat.dry_run import hooks_of
from lightning_memguard.offloading.spill_file import SpillFile
from lightning_memguard.snapshot.generators import as_generator
from lightning_memguard.snapshot.objects import Snapshot
from lightning_memguard.snapshot.randomness import RandomState
from lightning_memguard.snapshot.user_code import is_library_module
from lightning_memguard.snapshot.values import save


class OneShotIterator(Iterator[Any]):
    """Stands in for an iterator that cannot be rewound, so that no item is taken from it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __next__(self) -> NoReturn:
        raise ValueError(
            f"{self._name} is a one-shot iterator: what preflight took from it would be missing "
            "in the fit. Use a DataLoader, or make the iterator anew in __iter__ or on_fit_start."
        )


def save_objects(undo: ExitStack, *roots: object) -> None:
    """Have ``undo`` put back all that the roots lead to, except for tensors' values."""
    snapshot = _snapshot(roots)
    undo.callback(snapshot.restore)
    for value in snapshot.objects:
        if isinstance(value, Tensor) and value.is_leaf:
            _save_leaf(undo, value)
        elif isinstance(value, io.IOBase):
            with suppress(OSError, ValueError):  # It is closed, or has no position.
                if not value.writable():
                    undo.callback(lambda f, at: f.closed or f.seek(at), value, value.tell())
        elif isinstance(value, nn.Module):
            # A lazy layer changes its class, and a snapshot ignores what Lightning sets.
            undo.callback(object.__setattr__, value, "__class__", type(value))
            undo.callback(save(vars(value)).restore)
        if isinstance(value, torch.jit.ScriptModule):  # It keeps its tensors in C++.
            for item in (*value.named_parameters("", False), *value.named_buffers("", False)):
                undo.callback(setattr, value, *item)
        if not isinstance(value, type) and (attributes := _attributes(value)) in snapshot:
            for name in [name for name, each in attributes.items() if _is_one_shot(each)]:
                attributes[name] = OneShotIterator(f"{type(value).__name__}.{name}")


def save_values(undo: ExitStack, model: nn.Module) -> None:
    """Have ``undo`` put back a model's tensors and arrays, other than those of its datasets."""
    reached, file = _snapshot([model]).objects, SpillFile()
    data = _snapshot([each for each in reached if isinstance(each, Dataset | DataLoader)], model)
    undo.callback(file.trim)
    for value in (each for each in reached if each not in data or isinstance(each, nn.Parameter)):
        if isinstance(value, Tensor) and _has_values(value):
            overwrite = torch.inference_mode(value.is_inference())(value.data.copy_)
            undo.callback(overwrite, _copy(value.data, file))
        elif type(value) is np.ndarray and value.flags.writeable:
            undo.callback(save(value).restore)


def save_globals(undo: ExitStack, device: torch.device) -> None:
    """Have ``undo`` put back the global generators, the environment and this process's rank."""
    environment = dict(os.environ)
    undo.callback(os.environ.update, environment)
    undo.callback(lambda: [os.environ.pop(name) for name in os.environ.keys() - environment])
    undo.callback(setattr, rank_zero_only, "rank", rank_zero_only.rank)  # type: ignore[attr-defined]
    undo.callback(RandomState(device).restore)
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and not is_library_module(name):
            for generator in filter(None, map(as_generator, list(vars(module).values()))):
                undo.callback(generator.set, generator.get())


def _snapshot(roots: Iterable[object], *skipped: object) -> Snapshot:
    """A snapshot that also enters loaders, optimizers, closures, lazy layers and tensors."""
    snapshot, done = Snapshot({}, skipped=skipped, largest_kept=-1, longest_entered=10_000), 0
    # Weights and buffers come first, since a snapshot stops at some number of objects.
    models = [each for each in roots if isinstance(each, nn.Module)]
    pending = [*(w for each in models for w in (*each.parameters(), *each.buffers())), *roots]
    while pending:
        for value in pending:
            snapshot.add("", value)
        reached = snapshot.objects
        pending, done = [part for each in reached[done:] for part in _parts(each)], len(reached)
    return snapshot


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, FunctionType):
        return () if is_library_module(value.__module__) else value.__closure__ or ()
    if isinstance(value, Tensor):
        return vars(value), *filter(None, hooks_of(value))
    is_entered = isinstance(value, nn.Module | DataLoader | Optimizer) or _is_users_iterator(value)
    return [vars(value)] if is_entered else ()


def _attributes(value: object) -> dict[str, Any]:
    with suppress(AttributeError):  # `vars` would run a proxy's own code.
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    return {}


def _is_users_iterator(value: object) -> bool:
    """Whether it is an iterator whose position is in its attributes, which can be put back."""
    is_known = isinstance(value, Dataset) or not is_library_module(type(value).__module__)
    return isinstance(value, Iterator) and is_known and bool(_attributes(value))


def _is_one_shot(value: object) -> bool:
    if isinstance(value, io.IOBase):
        return not (value.closed or value.writable() or value.seekable())
    return isinstance(value, Iterator) and not _is_users_iterator(value)


def _has_values(tensor: Tensor) -> bool:
    """An expanded tensor cannot be written to, by the dry run or here."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or not tensor.is_leaf:
        return False
    return tensor.layout != torch.strided or tensor.is_nested or 0 not in tensor.stride()


def _copy(tensor: Tensor, file: SpillFile) -> Tensor:
    if type(tensor) is Tensor and is_dense(tensor) and tensor.nbytes:
        with suppress(OSError):  # The disk is full, so host memory has to do.
            mapped = torch.empty(0, dtype=tensor.dtype, device="cpu")
            return mapped.set_(file.allocate(tensor.nbytes)).view(tensor.shape).copy_(tensor)
    return tensor.to("cpu", copy=True)


def _save_leaf(undo: ExitStack, tensor: Tensor) -> None:
    data, hooks = tensor.data, hooks_of(tensor)
    state = tensor.requires_grad, tensor.grad, type(tensor)
    tensor.grad = None  # The dry run must neither count it nor add to it.

    @undo.callback
    def restore() -> None:
        with torch.inference_mode(data.is_inference()), torch.no_grad():
            # An in-place operator with an input that needs gradients has put it in a graph.
            if not tensor.is_leaf:
                tensor.detach_()
            tensor.grad, tensor.data = None, data
            tensor.requires_grad, tensor.grad, tensor.__class__ = state
        for before, table in zip(hooks, hooks_of(tensor), strict=True):
            if before is None and table is not None:
                table.clear()
