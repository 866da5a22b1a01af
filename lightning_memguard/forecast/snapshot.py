"""Records the state of a model and its data, and puts it back after a dry run.

A deep copy would not do: hooks and wrapped methods would go on pointing at the original.
"""

import io
import operator
import os
import random
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_memguard._compat.dry_run import Hooks, drop_new_hooks, hooks_of
from lightning_memguard.forecast.copies import Copies
from lightning_memguard.leaks import objects

# A longer container is put back as it was, but what it holds is not looked into.
_MOST_ENTRIES = 10_000
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# An object that holds one of these is shared with other threads, and must not be wound back.
_THREAD_TOOLS = (
    *(threading.Thread, threading.Condition, threading.Event),
    *(type(threading.Lock()), type(threading.RLock())),
)
_NOT_ENTERED = ("Trainer", "Logger")


class OneShotIteratorError(ValueError):
    """A dry run needed an item from an iterator that cannot be rewound."""


@contextmanager
def restored_afterwards(
    model: nn.Module | None, data: object = None, copies: Copies | None = None
) -> Iterator[None]:
    """Undo what the block does to a model and to its data, and to all that they refer to.

    Args:
        model: The model.
        data: Loaders and the like. The elements of their tensors are not copied.
        copies: Keeps the elements of the model's tensors and arrays. Without it, only which
            tensor is where is put back.
    """
    with ExitStack() as undo:
        recorder = _Recorder(undo)
        recorder.record(model, copies)
        recorder.record(data, None)
        yield


@contextmanager
def global_state_restored(device: torch.device) -> Iterator[None]:
    """Undo the block's draws from global generators, and its changes to the environment."""
    found = [
        value
        for name, variables in objects.loaded_modules().items()
        if not objects.is_installed(name, variables)
        for value in list(variables.values())
        if issubclass(type(value), _GENERATORS)
    ]
    with ExitStack() as undo:
        undo.callback(_set_environment, dict(os.environ))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for generator in (torch.default_generator, *found):
            undo.callback(_rewinder(generator))
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


class _Recorder:
    """Walks objects, and leaves on a stack what puts each of them back."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._seen: dict[int, object] = {}

    def record(self, root: object, copies: Copies | None) -> None:
        pending = deque([(root, copies)])
        while pending:
            value, copies = pending.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                copies = None if isinstance(value, Dataset | DataLoader) else copies
                pending.extend((part, copies) for part in self._record(value, copies))

    def _record(self, value: Any, copies: Copies | None) -> list[Any]:
        """Record one object, and return those that it refers to."""
        if isinstance(value, Tensor):
            return self._tensor(value, copies)
        if isinstance(value, np.ndarray):
            if copies and value.flags.writeable and not isinstance(value, np.memmap):
                self._undo.callback(np.copyto, value, value.copy())
            return []
        if isinstance(value, _GENERATORS):
            self._undo.callback(_rewinder(value))
            return []
        if isinstance(value, io.IOBase):
            with suppress(OSError, ValueError):  # It is closed, or has no position.
                if not value.writable():
                    self._undo.callback(_seek, value, value.tell())
            return []
        if isinstance(value, FunctionType | MethodType | partial | CellType):
            return self._callable(value)
        parts = self._container(value) if objects.container_type(value) else []
        if _has_own_state(value):
            parts += self._attributes(value)
        if isinstance(value, torch.jit.ScriptModule):
            # It keeps its tensors in C++, where no attribute shows them.
            own = (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False))
            for name, tensor in own:
                self._undo.callback(setattr, value, name, tensor)
                parts.append(tensor)
        return parts

    def _tensor(self, tensor: Tensor, copies: Copies | None) -> list[Any]:
        if not tensor.is_leaf:
            return []
        if nn.parameter.is_lazy(tensor):
            self._undo.callback(_make_lazy_again, tensor, type(tensor), tensor.data)
            return []
        copy = copies.keep(tensor) if copies and not tensor.is_meta else None
        hooks = hooks_of(tensor)
        self._undo.callback(
            _put_back, tensor, tensor.data, copy, tensor.grad, tensor.requires_grad, hooks
        )
        # The dry run must neither count this gradient nor add to it.
        tensor.grad = None
        return [vars(tensor), *hooks]

    def _callable(self, value: Any) -> list[Any]:
        if isinstance(value, MethodType):
            return [value.__self__]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, FunctionType):
            module = sys.modules.get(value.__module__)
            if module and objects.is_installed(value.__module__, vars(module)):
                return []
            return list(value.__closure__ or ())
        try:
            content = value.cell_contents
        except ValueError:  # The variable is not assigned yet.
            return []
        self._undo.callback(setattr, value, "cell_contents", content)
        return [content]

    def _container(self, container: Any) -> list[Any]:
        base = OrderedDict if isinstance(container, OrderedDict) else None
        base = base or objects.container_type(container)
        content = _content(container, base)
        if base not in (tuple, frozenset):
            self._undo.callback(_refill, container, base, content)
        return list(content) if base.__len__(container) <= _MOST_ENTRIES else []

    def _attributes(self, owner: Any) -> list[Any]:
        attributes = vars(owner)
        # A lazy layer changes its class in its first call.
        self._undo.callback(_set_class, owner, type(owner))
        self._seen[id(attributes)] = attributes
        parts = self._container(attributes)
        for name, value in list(attributes.items()):
            if isinstance(value, Iterator) and not _can_rewind(value):
                attributes[name] = _Untouchable(f"{type(owner).__name__}.{name}")
        return parts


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


def _has_own_state(value: object) -> bool:
    """Whether an object's attributes are the state of the model or of its data."""
    if isinstance(value, nn.Module | Dataset | DataLoader | SimpleNamespace):
        return True
    if isinstance(value, type | ModuleType):
        return False
    classes = objects.ancestors(type(value))
    if not any("__dict__" in objects.class_attributes(cls) for cls in classes):
        return False
    return (
        objects.home(type(value)).partition(".")[0] not in sys.stdlib_module_names
        and not any(cls.__name__ in _NOT_ENTERED for cls in classes)
        and not any(isinstance(part, _THREAD_TOOLS) for part in vars(value).values())
    )


def _can_rewind(iterator: object) -> bool:
    if isinstance(iterator, io.IOBase):
        return iterator.closed or iterator.writable() or iterator.seekable()
    return isinstance(iterator, _Untouchable) or _has_own_state(iterator)


def _rewinder(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):
        return lambda: None
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def _seek(file: io.IOBase, position: int) -> None:
    if not file.closed:
        file.seek(position)


def _set_class(owner: object, cls: type) -> None:
    if type(owner) is not cls:
        owner.__class__ = cls


def _content(container: Any, base: Any) -> list[Any]:
    """A container's items; for a dict, keys and values by turns."""
    if issubclass(base, dict):
        return list(chain.from_iterable(base.items(container)))
    return list(base.__iter__(container))


def _refill(container: Any, base: Any, content: list[Any]) -> None:
    now = _content(container, base)
    if len(now) == len(content) and all(map(operator.is_, now, content)):
        return
    base.clear(container)
    if issubclass(base, dict):
        for key, item in zip(content[::2], content[1::2], strict=True):
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, content)


def _put_back(
    tensor: Tensor,
    data: Tensor,
    copy: Callable[[], Tensor] | None,
    grad: Tensor | None,
    requires_grad: bool,
    hooks: Hooks,
) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        # An expanded tensor cannot be written to, by the dry run or here.
        if copy is not None and (data.layout != torch.strided or 0 not in data.stride()):
            data.copy_(copy())
        # An in-place operator with an input that needs gradients has made it a node of a graph.
        if not tensor.is_leaf:
            tensor.detach_()
        tensor.grad = None
        tensor.data = data
        tensor.requires_grad_(requires_grad)
        tensor.grad = grad
    drop_new_hooks(tensor, hooks)


def _make_lazy_again(tensor: Tensor, cls: type, data: Tensor) -> None:
    tensor.grad = None
    tensor.data = data
    _set_class(tensor, cls)


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
