"""Undoes a dry run: a ``Snapshot``, and what whole fits change beyond what one step does."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from lightning_memguard._compat.dry_run import GradientHooks, drop_new_hooks, hooks_of
from lightning_memguard.offloading.spill_file import SpillFile
from lightning_memguard.snapshot.objects import Snapshot
from lightning_memguard.snapshot.randomness import RandomState
from lightning_memguard.snapshot.user_code import is_library_module
from lightning_memguard.snapshot.values import GENERATORS, save


class OneShotIteratorError(ValueError):
    """A dry run needed an item from an iterator that cannot be rewound."""


@contextmanager
def restored_afterwards(*roots: object) -> Iterator[None]:
    """Undo what the block does to all that the roots lead to, except for tensors' values."""
    snapshot = _snapshot(roots)
    with ExitStack() as undo:
        undo.callback(snapshot.restore)
        for value in snapshot.objects:
            if isinstance(value, Tensor) and value.is_leaf:
                state = type(value), value.data, value.grad, value.requires_grad, hooks_of(value)
                undo.callback(_put_back, value, *state)
                value.grad = None  # The dry run must neither count it nor add to it.
            elif isinstance(value, io.IOBase):
                with suppress(OSError, ValueError):  # It is closed, or has no position.
                    if not value.writable():
                        undo.callback(_seek, value, value.tell())
            elif isinstance(value, nn.Module):
                # A lazy layer changes its class, and a snapshot ignores what Lightning sets.
                undo.callback(object.__setattr__, value, "__class__", type(value))
                undo.callback(save(vars(value)).restore)
                for name, tensor in _scripted_tensors(value).items():
                    undo.callback(setattr, value, name, tensor)
            if not isinstance(value, type) and _attributes(value) in snapshot:
                _protect_iterators(value)
        yield


@contextmanager
def values_restored(model: nn.Module) -> Iterator[None]:
    """Undo the block's edits of a model's tensors and arrays, other than those of its datasets."""
    reached = _snapshot([model]).objects
    data = _snapshot([each for each in reached if isinstance(each, Dataset | DataLoader)], model)
    file = SpillFile()
    with ExitStack() as undo:
        undo.callback(file.trim)
        for value in (
            each for each in reached if each not in data or isinstance(each, nn.Parameter)
        ):
            if isinstance(value, Tensor) and _has_values(value):
                undo.callback(_overwrite, value.data, _copy(value.data, file))
            elif type(value) is np.ndarray and value.flags.writeable:
                undo.callback(save(value).restore)
        yield


@contextmanager
def global_state_restored(device: torch.device) -> Iterator[None]:
    """Undo the block's draws from global generators, and its changes to the environment."""
    with ExitStack() as undo:
        undo.callback(_set_environment, dict(os.environ))
        undo.callback(RandomState(device).restore)
        for name, module in list(sys.modules.items()):
            if type(module) is ModuleType and not is_library_module(name):
                found = [each for each in vars(module).values() if isinstance(each, GENERATORS)]
                undo.callback(_snapshot(found).restore)
        yield


def _snapshot(roots: Iterable[object], *skipped: object) -> Snapshot:
    """A snapshot that also enters loaders, optimizers, closures, lazy layers and tensors."""
    snapshot, done = Snapshot({}, skipped=skipped, largest_kept=-1, longest_entered=10_000), 0
    pending = list(roots)
    # The weights come first, since a snapshot stops at some number of objects.
    pending[:0] = [w for each in pending if isinstance(each, nn.Module) for w in each.parameters()]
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
    if isinstance(value, nn.Module | DataLoader | Optimizer) or _is_users_iterator(value):
        return vars(value), *_scripted_tensors(value).values()
    return ()


def _attributes(value: object) -> dict[str, Any]:
    with suppress(AttributeError):
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    return {}


def _scripted_tensors(value: object) -> dict[str, Tensor]:
    """A TorchScript module keeps them in C++, where no attribute shows them."""
    if not isinstance(value, torch.jit.ScriptModule):
        return {}
    return dict([*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)])


def _is_users_iterator(value: object) -> bool:
    """Whether it is an iterator whose position is in its attributes, which can be put back."""
    is_known = isinstance(value, Dataset) or not is_library_module(type(value).__module__)
    return isinstance(value, Iterator) and is_known and bool(_attributes(value))


def _protect_iterators(owner: object) -> None:
    for name, value in list(vars(owner).items()):
        is_file = isinstance(value, io.IOBase)
        if is_file and (value.closed or value.writable() or value.seekable()):
            continue
        is_safe = isinstance(value, _Untouchable) or _is_users_iterator(value)
        if isinstance(value, Iterator) and not is_safe:
            vars(owner)[name] = _Untouchable(f"{type(owner).__name__}.{name}")


class _Untouchable:
    """Stands in for an iterator, so that the dry run cannot take an item from the real one."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __iter__(self) -> "_Untouchable":
        return self

    def __next__(self) -> NoReturn:
        raise OneShotIteratorError(
            f"{self._name} is a one-shot iterator: what preflight took from it would be missing "
            "in the fit. Make the iterator anew in __iter__, or in a hook such as on_fit_start."
        )


def _has_values(tensor: Tensor) -> bool:
    """An expanded tensor cannot be written to, by the dry run or here."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or not tensor.is_leaf:
        return False
    return tensor.layout != torch.strided or tensor.is_nested or 0 not in tensor.stride()


def _copy(tensor: Tensor, file: SpillFile) -> Tensor:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
    if is_plain and not tensor.is_quantized and not tensor.is_nested and tensor.nbytes:
        with suppress(OSError):  # The disk is full, so host memory has to do.
            mapped = torch.empty(0, dtype=tensor.dtype, device="cpu")
            return mapped.set_(file.allocate(tensor.nbytes)).view(tensor.shape).copy_(tensor)
    return tensor.to("cpu", copy=True)


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.copy_(values)


def _put_back(
    tensor: Tensor,
    cls: type,
    data: Tensor,
    grad: Tensor | None,
    requires_grad: bool,
    hooks: GradientHooks,
) -> None:
    with torch.inference_mode(data.is_inference()), torch.no_grad():
        # An in-place operator with an input that needs gradients has made it a node of a graph.
        if not tensor.is_leaf:
            tensor.detach_()
        tensor.grad = None
        tensor.data = data
        tensor.requires_grad, tensor.grad, tensor.__class__ = requires_grad, grad, cls
    drop_new_hooks(tensor, hooks)


def _seek(file: io.IOBase, position: int) -> None:
    if not file.closed:
        file.seek(position)


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
