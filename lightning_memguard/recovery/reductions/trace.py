"""Watches the torch functions that one forward pass calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_memguard._compat.eager import NeedsCompileError
from lightning_memguard._compat.modes import is_higher_order
from lightning_memguard.recovery.reductions.denominators import Denominators, flat
from lightning_memguard.recovery.reductions.outcomes import Fingerprint

_EXITS = frozenset({"tolist", "numpy", "__array__"})
_NOTABLE = _EXITS | {"batch_norm", "backward", "register_hook", "embedding", "embedding_bag"}
# Whether these are called depends on autocast and on `no_grad`, and not on the data.
_BOOKKEEPING = frozenset(
    {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "detach", "clone"}
    | {"__get__", "empty", "view_as", "requires_grad_", "__deepcopy__"}
)


class ForwardTrace(TorchFunctionMode):
    """Cheap enough for every micro-batch.

    Args:
        is_forced_eager: Whether ``torch.compile`` is off, so that an operator that needs it raises.

    Attributes:
        denominators: What each reduction divides by.
        batch_norm: The tensors of the first BatchNorm that has used its batch's statistics.
        has_hook: Whether the pass has put a hook on a tensor's gradient.
        has_run_backward: Whether it has started a backward pass of its own.
        scales_by_frequency: Whether an embedding divides its gradient by counts over the batch.
    """

    def __init__(self, *, is_forced_eager: bool) -> None:
        super().__init__()
        self._is_forced_eager = is_forced_eager
        self.denominators = Denominators()
        self.batch_norm: set[int] | None = None
        self.has_hook = self.has_run_backward = self.scales_by_frequency = False
        self._path: list[object] = []
        self._functions: set[str] = set()
        self._read: set[int] = set()
        self._detached: set[int] = set()
        self._leaves_torch = self._cuts_graph = False

    def has_read(self, tensor: Tensor) -> bool:
        """Whether a tensor that is older than the trace was used, if only for its shape."""
        return id(tensor) in self._read

    def fingerprint(self, parameters: Sequence[Tensor], *more: object) -> Fingerprint:
        """The way that the pass has taken."""
        read = tuple(map(self._read.__contains__, map(id, parameters)))
        path = hash((tuple(self._path), read, more))
        functions = frozenset(self._functions - _BOOKKEEPING)
        return Fingerprint(path, functions, self._leaves_torch, self._cuts_graph)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if self._is_forced_eager and is_higher_order(func):
            raise NeedsCompileError(func.name())
        result = func(*args, **kwargs)
        name, path, read = getattr(func, "__name__", ""), self._path, self._read
        path.append(name)
        takes_detached = False
        for argument in flat((*args, *kwargs.values())):
            kind = type(argument)
            if kind is bool or kind is str:
                path.append(argument)
            elif kind is float or kind is int:
                path.append(argument == 0)  # As when a term's weight starts to rise.
                takes_detached |= bool(self.denominators.terms(argument))  # From `.item()`.
            else:
                read.add(id(argument))
                takes_detached |= id(argument) in self._detached and isinstance(argument, Tensor)
        if isinstance(result, Tensor):
            self._follow_detached(name, args, result, takes_detached=takes_detached)
        if isinstance(result, Tensor | tuple) and name != "size":
            self._functions.add(name)
        if name in _NOTABLE:
            self._note(name, args, kwargs)
        if args and isinstance(result, Tensor | float | int):
            self.denominators.note(name, args, kwargs, result)
        return result

    def _follow_detached(
        self, name: str, args: Sequence[Any], result: Tensor, *, takes_detached: bool
    ) -> None:
        # The id may have been another tensor's.
        self._detached.discard(id(result))
        if result.requires_grad:
            self._cuts_graph |= takes_detached
        elif result.is_floating_point() and not (name.startswith("new_") or name.endswith("_like")):
            source = args[0] if args else None
            if takes_detached or (isinstance(source, Tensor) and source.requires_grad):
                self._detached.add(id(result))

    def _note(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if name == "batch_norm":
            if self.batch_norm is None and kwargs.get("training", len(args) > 5 and args[5]):
                tensors = (*args[1:], *kwargs.values())
                self.batch_norm = {id(each) for each in tensors if isinstance(each, Tensor)}
        elif name == "backward":
            self.has_run_backward |= kwargs.get("inputs") is None
        elif name == "register_hook":
            self.has_hook = True
        elif name.startswith("embedding"):
            self.scales_by_frequency |= bool(kwargs.get("scale_grad_by_freq"))
        else:
            self._leaves_torch = True
