"""Records the operators of a dry run, and takes chance out of it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_memguard._compat.dispatch import Schema, storages_in, tensors_in, unobserved
from lightning_memguard._compat.operators import handling_operators, named_arguments
from lightning_memguard._compat.tensors import (
    base_of,
    identity_of,
    reserve_identity,
    storage_identity,
)
from lightning_memguard.containers import Path, leaves
from lightning_memguard.recovery.splitting.rules import HALF_TOLERANCE, TOLERANCES

_BOUNDS = (("low", "from"), ("high", "to"))


class Value(NamedTuple):
    """A tensor at one point of the pass. An operator that edits it makes a new value.

    Attributes:
        number: Counts up. For a tensor from before the pass it is minus its storage's identity.
    """

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class OperatorCall(NamedTuple):
    """One operator.

    Attributes:
        name: Such as ``cumsum``.
        inputs: Its tensor arguments, the main one first.
        dims: The dimensions of the main input that it works along or indexes.
        numbers: Its arguments that are Python numbers, or the one that it turns into a tensor.
    """

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    dims: tuple[int, ...]
    numbers: tuple[float, ...]
    is_random: bool


class OperatorTrace:
    """It holds no tensor.

    Attributes:
        results: The number of each value that the pass has returned, logged or given to a metric.
        tolerance: The rounding of the coarsest floating type in the pass.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget any earlier pass."""
        self.calls: list[OperatorCall] = []
        self.results: dict[Path, int] = {}
        self.tolerance = TOLERANCES[torch.float64]
        self._numbers: dict[int, int] = {}
        self._reserved: list[object] = []

    def recording(self) -> AbstractContextManager[object]:
        """Around the pass."""
        return handling_operators(self._record)

    def note_results(self, values: dict[str, Any]) -> None:
        """Take the very tensors that the pass has produced."""
        found = [(path, leaf) for path, leaf in leaves(values) if isinstance(leaf, Tensor)]
        self.results = {path: self._value(leaf).number for path, leaf in found}

    @property
    def divisions(self) -> int:
        """How many times one number was divided by another, both tensors."""
        shapes = [[v.shape for v in call.inputs[:2]] for call in self.calls if call.name == "div"]
        return shapes.count([(), ()])

    def depends_on(self, results: Sequence[Path], state: Any) -> bool:
        """Whether any of these results was computed from the tensors in ``state``."""
        needed = {self.results[path] for path in results if path in self.results}
        for call in reversed(self.calls):
            if any(output.number in needed for output in call.outputs):
                needed.update(value.number for value in call.inputs)
        return any(-storage_identity(storage) in needed for storage in storages_in(state))

    def _record(
        self, schema: Schema, run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        name, tensors = schema.name, tensors_in((args, kwargs))
        # An edit through a view, such as `x[0] = y`, is an edit of its base too.
        bases = tensors_in([base_of(tensors[0])]) if name.endswith("_") and tensors else []
        inputs = tuple(map(self._value, [*tensors, *bases]))
        result = run(*args, **kwargs)
        outputs = tuple(map(self._new_value, tensors_in([result, *bases])))
        dims = _dims(name, named_arguments(run, args, kwargs))
        numbers = tuple(arg for arg in args if type(arg) in (int, float))
        if name == "lift_fresh" and args[0].numel() == 1:
            numbers = (args[0].item(),)
        self.calls.append(
            OperatorCall(name.rstrip("_"), inputs, outputs, dims, numbers, schema.is_random)
        )
        for output in outputs:
            if output.dtype.is_floating_point and output.shape:
                self.tolerance = max(self.tolerance, TOLERANCES.get(output.dtype, HALF_TOLERANCE))
        return result

    def _value(self, tensor: Tensor) -> Value:
        if (number := self._numbers.get(identity_of(tensor))) is None:
            number = -sum(map(storage_identity, storages_in(tensor)))
        return Value(number, () if tensor.is_nested else tuple(tensor.shape), tensor.dtype)

    def _new_value(self, tensor: Tensor) -> Value:
        self._reserved.append(reserve_identity(tensor))
        self._numbers[identity_of(tensor)] = len(self._reserved)
        return self._value(tensor)


def _dims(name: str, named: dict[str, Any]) -> tuple[int, ...]:
    if isinstance(named.get("indices"), list | tuple):
        return tuple(dim for dim, index in enumerate(named["indices"]) if index is not None)
    if "batch_norm" in name:
        return (0,) if named.get("training", "no_training" not in name) else ()
    if "scaled_dot_product" in name:
        return (-2,)
    dims = named.get("dim", named.get("dims", named.get("dimension")))
    if name == "embedding" or (name == "roll" and not dims):
        return (0,)
    return tuple(dims) if isinstance(dims, list | tuple) else () if dims is None else (dims,)


class EqualDraws:
    """Gives every row the same draw, so that rows can be compared together and apart.

    Attributes:
        other_draw: The name of a random operator that has run and is no dropout.
    """

    def __init__(self) -> None:
        self.other_draw: str | None = None

    def applied(self) -> AbstractContextManager[object]:
        """Around a forward pass, and its backward pass."""
        return handling_operators(self._run)

    def _run(
        self, schema: Schema, run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        name = schema.name
        # By the argument, since the backward operators of attention and RNNs are not tagged random.
        rates = {"dropout_p", "dropout", *(["p"] if "dropout" in name else [])}
        rate = next(iter(rates.intersection(schema.arguments)), None)
        # cuDNN builds its dropout state once, and asserts that the rate is not zero.
        if rate is not None and name != "_cudnn_init_dropout_state":
            if (position := schema.arguments.index(rate)) < len(args):
                return run(*args[:position], 0.0, *args[position + 1 :], **kwargs)
            return run(*args, **{**kwargs, rate: 0.0})
        result = run(*args, **kwargs)
        if schema.is_random and rate is None:
            named = named_arguments(run, args, kwargs)
            if name != "bernoulli_" or isinstance(named.get("p"), Tensor):
                self.other_draw = name
            with unobserved():
                _fill(name.rstrip("_"), result, {k: v for k, v in named.items() if v is not None})
        return result


def _fill(name: str, result: Tensor, arguments: dict[str, Any]) -> None:
    if name in ("randn", "randn_like", "normal"):
        result.copy_(torch.as_tensor(arguments.get("mean", 0.0) + 0.3 * arguments.get("std", 1.0)))
    elif name in ("rand", "rand_like", "uniform"):
        # Low, so that a mask such as `rand < 0.15` selects something.
        result.fill_(0.9 * arguments.get("from", 0.0) + 0.1 * arguments.get("to", 1.0))
    elif name in ("randint", "randint_like", "random"):
        low, high = (arguments.get(a, arguments.get(b)) for a, b in _BOUNDS)
        result.fill_(((low or 0) + (high or 1)) // 2)
    elif name in ("bernoulli", "exponential", "poisson", "_standard_gamma"):
        result.fill_(1)
    elif name == "multinomial" and result.shape[-1] == 1:
        result.copy_(arguments["self"].argmax(-1, keepdim=True))
