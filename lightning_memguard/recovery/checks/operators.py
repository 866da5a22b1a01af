"""Records the operators of a pass, with their shapes and what flows between them."""

import inspect
import traceback
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self, override

from lightning_memguard._compat.modes import (
    Operation,
    OperationFilter,
    is_higher_order,
    named_arguments,
)
from lightning_memguard._compat.tensors import base_of, identity_of, reserve_identity
from lightning_memguard.containers import leaves
from lightning_memguard.recovery.reductions.denominators import flat

READS = frozenset({"_local_scalar_dense", "equal"})
# The relative error by which a row's result may depend on the size of its batch.
HALF_TOLERANCE = 2e-2
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5}
_BOOKKEEPERS = ("torchmetrics", "lightning.", "pytorch_lightning", "lightning_memguard.recovery")


class Value(NamedTuple):
    """A tensor at one point of the pass. An operator that edits it makes a new value."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Call(NamedTuple):
    """One operator.

    Attributes:
        name: Such as ``cumsum``.
        inputs: Its tensor arguments, the main one first.
        outputs: Its results.
        dims: The dimensions of the main input that it works along or indexes.
        number: Its second argument, if that is a Python integer.
    """

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    dims: tuple[int, ...]
    number: int | None


class OperatorTrace(OperationFilter):
    """It holds no tensor.

    Attributes:
        calls: The operators, in order.
        results: The numbers of the values that matter: in training the loss and the module's
            state, and in evaluation all that is returned or logged as well.
        tolerance: The rounding of the coarsest floating type in the pass.
    """

    def __init__(self) -> None:
        super().__init__()
        self.restarted()

    def restarted(self) -> Self:
        """Forget any earlier pass."""
        self.calls: list[Call] = []
        self.results: set[int] = set()
        self.tolerance = _TOLERANCES[torch.float64]
        self._numbers: dict[int, int] = {}
        self._reserved: list[object] = []
        self._is_done = False
        return self

    def note_results(self, values: dict[str, Any]) -> None:
        """Take the pass's values, and record no more."""
        kept = {key: values[key] for key in ("loss", "state")} if "loss" in values else values
        tensors = (leaf for _, leaf in leaves(kept) if isinstance(leaf, Tensor))
        self.results = {self._value(tensor).number for tensor in tensors}
        self._is_done = True

    @override
    def handle(
        self, name: str, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if self._is_done:
            return operation(*args, **kwargs)
        tensors = _tensors((*args, *kwargs.values()))
        name = name.removeprefix("aten::")
        # An edit through a view, such as `x[0] = y`, is an edit of its base too.
        bases = [base_of(tensors[0])] if name.endswith("_") and tensors else []
        inputs = tuple(map(self._value, [*tensors, *_tensors(bases)]))
        result = operation(*args, **kwargs)
        outputs = tuple(map(self._new_value, _tensors((result, *bases))))
        if name not in READS or _is_called_by_user():
            dims = () if is_higher_order(operation) else _dims(name, operation, args, kwargs)
            number = args[1] if len(args) > 1 and type(args[1]) is int else None
            self.calls.append(Call(name.rstrip("_"), inputs, outputs, dims, number))
        for output in outputs:
            if output.dtype.is_floating_point and output.shape:
                self.tolerance = max(self.tolerance, _TOLERANCES.get(output.dtype, HALF_TOLERANCE))
        return result

    def _value(self, tensor: Tensor) -> Value:
        shape = () if tensor.is_nested else tuple(tensor.shape)
        return Value(self._numbers.get(identity_of(tensor), 0), shape, tensor.dtype)

    def _new_value(self, tensor: Tensor) -> Value:
        self._reserved.append(reserve_identity(tensor))
        self._numbers[identity_of(tensor)] = len(self._reserved)
        return self._value(tensor)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in flat(list(values)) if isinstance(value, Tensor)]


def _dims(
    name: str, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[int, ...]:
    named = named_arguments(operation, args, kwargs)
    if "indices" in named and isinstance(named["indices"], list | tuple):
        return tuple(dim for dim, index in enumerate(named["indices"]) if index is not None)
    if "batch_norm" in name:
        return (0,) if named.get("training", "no_training" not in name) else ()
    if "scaled_dot_product" in name:
        return (-2,)
    dims = named.get("dim", named.get("dims", named.get("dimension")))
    if name == "roll" and not dims:
        return (0,)  # It then rolls the flattened tensor.
    return tuple(dims) if isinstance(dims, list | tuple) else () if dims is None else (dims,)


def _is_called_by_user() -> bool:
    """Metrics, loggers and recovery itself read totals too, and do not steer the step by them."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        is_mode = frame.f_code.co_name.startswith(("__torch_", "handle", "_is_called_by"))
        if not is_mode and not module.startswith("torch."):
            return not module.startswith(_BOOKKEEPERS)
    return True
