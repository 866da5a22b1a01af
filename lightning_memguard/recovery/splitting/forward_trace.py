"""Watches the torch functions that one forward pass calls. It is cheap enough for every pass."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_memguard._compat.operators import is_higher_order, with_lost_arguments
from lightning_memguard.recovery.result import Caveat, Level, Refusal
from lightning_memguard.recovery.splitting.denominators import CONVERSIONS, Denominators, flat
from lightning_memguard.snapshot.user_code import is_library_file

HOOK_CAVEAT = Caveat(
    Level.UNVERIFIED,
    "a hook on a gradient would see each micro-batch's gradient by itself",
    "To clip gradients, use gradient_clip_val.",
)
_OWN_BACKWARD = Caveat(Level.DIFFERENT, "the step calls backward itself, and not autograd.grad")
_READS_GRADIENT = Caveat(Level.DIFFERENT, "the step reads a .grad")
_BY_FREQUENCY = Caveat(Level.DIFFERENT, "an embedding has scale_grad_by_freq")
_EXITS = frozenset({"tolist", "numpy", "__array__"})
_COPIES = frozenset({"detach", "clone"})
_HOOKS = frozenset({"register_hook", "retain_grad"})
_ATTENTION = "multi_head_attention_forward"
_NOTABLE = _EXITS | _HOOKS | {"batch_norm", "backward", "embedding", "embedding_bag", _ATTENTION}
_GRAD = Tensor.grad


class ForwardTrace(TorchFunctionMode):
    """Use one for each pass.

    Args:
        on_caveat: Gets what speaks against a split, before the function runs. It may raise.

    Attributes:
        path: The functions' names in order, with their flags.
        floats: The Python floats that they were given.
        read: The identities of the tensors that were used, if only for their shape.
        stand_ins: Tensors that stand for a result that is not known yet, by identity, each with a
            token. Conversions of them are added.
        misuses_stand_in: Whether one was used in any other way.
        leaves_torch: Whether tensors went to NumPy or to lists, where they cannot be followed.
        evaluates_padding: Whether attention in evaluation mode has had a padding mask.
        batch_norm: The tensors of the first BatchNorm that has used its batch's statistics.
    """

    def __init__(self, on_caveat: Callable[[Caveat], None]) -> None:
        super().__init__()
        self._on_caveat = on_caveat
        self.denominators = Denominators()
        self.path: list[object] = []
        self.floats: list[float] = []
        self.read: set[int] = set()
        self.stand_ins: dict[int, tuple[Tensor, object]] = {}
        self.misuses_stand_in = self.leaves_torch = self.evaluates_padding = False
        self.batch_norm: set[int] | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name, path, read = getattr(func, "__name__", ""), self.path, self.read
        if name == "__get__":
            if func.__self__ is _GRAD:
                self._on_caveat(_READS_GRADIENT)
        elif name in _NOTABLE:
            self._note(name, args, kwargs)
        elif name == "l1_loss":
            kwargs = with_lost_arguments(func, kwargs)
        elif is_higher_order(func):
            raise Refusal(f"{func.name()} needs torch.compile, which micro-batches run without")
        result = func(*args, **kwargs)
        path.append(name)
        for argument in flat((*args, *kwargs.values())):
            kind = type(argument)
            if kind is bool or kind is str:
                path.append(argument)
            elif kind is float or kind is int:
                path.append(argument == 0)  # As when a term's weight starts to rise.
                if kind is float:
                    self.floats.append(argument)
            else:
                read.add(id(argument))
                if id(argument) in self.stand_ins:
                    self._follow_stand_in(name, argument, result)
        if args and isinstance(result, Tensor | float):
            self.denominators.note(name, args, kwargs, result)
        return result

    def _follow_stand_in(self, name: str, argument: Tensor, result: Any) -> None:
        """``self.log`` converts it as it will the real value. The user's code may only copy it."""
        is_library = is_library_file(sys._getframe(2).f_code.co_filename)
        if name in (CONVERSIONS if is_library else _COPIES) and isinstance(result, Tensor):
            self.stand_ins[id(result)] = result, self.stand_ins[id(argument)][1]
        elif not (is_library and name in ("__get__", "numel", "dim", "is_floating_point")):
            self.misuses_stand_in = True

    def _note(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if name in _EXITS:
            self.leaves_torch = True
        elif name == "batch_norm":
            if self.batch_norm is None and kwargs.get("training", len(args) > 5 and args[5]):
                tensors = (*args[1:], *kwargs.values())
                self.batch_norm = {id(each) for each in tensors if isinstance(each, Tensor)}
        elif name in _HOOKS:
            self._on_caveat(HOOK_CAVEAT)
        elif name == _ATTENTION:
            is_padded = kwargs.get("key_padding_mask") is not None
            self.evaluates_padding |= is_padded and not kwargs.get("training")
        elif name == "backward" and kwargs.get("inputs") is None:
            self._on_caveat(_OWN_BACKWARD)
        elif kwargs.get("scale_grad_by_freq"):
            self._on_caveat(_BY_FREQUENCY)
