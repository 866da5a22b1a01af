"""Decides whether an operator that failed can be run again, and undoes what it has begun."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_memguard._compat.dispatch import Schema, kernel_of, schema_of, tensors_in, unobserved
from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.snapshot.randomness import RandomState

# In-place operators whose result does not depend on what their target held.
_OVERWRITING = re.compile(
    "(_foreach_)?(copy|fill|zero|resize|resize_as"
    "|bernoulli|cauchy|exponential|geometric|log_normal|normal|random|uniform)_"
)
# What native extensions call for their buffers, often with raw pointers to other tensors in hand.
_MAKES_BUFFER = re.compile(r"new_\w+|\w+_like|clone|_to_copy|copy_|resize_")
# Batch norm edits these, and most of its schemas do not say so.
_STATISTICS = frozenset({"running_mean", "running_var"})
# A library's scratch space from the forward pass. cuDNN's RNN overwrites it in backward.
_SCRATCH = re.compile("reserve|workspace", re.IGNORECASE)
_REREADS = re.compile(
    r"(.*_|b|add|addb|badd)?(mm|matmul|linear|conv(olution|\dd)|attention|rnn)(_.+)?"
)
_COLLECTIVE_NAMESPACES = ("c10d", "symm_mem", "_dtensor")


@dataclass(frozen=True, slots=True)
class RetryRule:
    """What it takes to run one operator twice. Only one that is known to allow it is retried.

    Attributes:
        is_extension: It is not one of torch's own, and may be written in terms of others.
        is_collective: Another thread may use its tensors after it has returned.
        is_declared: Its schema is known to name all that it edits, apart from ``state``.
        is_pure: It is declared, and only returns a result.
        runs_once: Some calls of it may allocate, but cannot be retried.
        is_foreach: It works on lists. In place, it allocates only to convert dtypes.
        rereads: It reads its inputs many times, as a matrix product does.
        may_move_others: Whether other tensors can move while it is being served.
        state: The arguments that it edits on the side, which are small enough to copy.
    """

    call: Callable[..., Any]
    schema: Schema
    is_extension: bool
    is_collective: bool
    is_declared: bool
    is_pure: bool
    runs_once: bool
    is_foreach: bool
    rereads: bool
    may_move_others: bool
    draws: bool
    state: tuple[str, ...]

    def can_retry(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether a second call gives what the first would have, however far that got."""
        if self.is_pure or not self.is_declared:
            return self.is_pure
        schema, values = self.schema, self._by_name(args, kwargs)
        targets = tensors_in([values.pop(name, None) for name in schema.written])
        inputs = tensors_in(values)
        if any(tensor.layout is not torch.strided for tensor in targets + inputs):
            return False
        if schema.outputs or _OVERWRITING.fullmatch(schema.name):
            written = {id(tensor.untyped_storage()) for tensor in targets}
            return not any(id(tensor.untyped_storage()) in written for tensor in inputs)
        # A pointwise operator converts types before its kernel starts.
        return schema.is_pointwise and any(one.dtype != targets[0].dtype for one in inputs)

    def needs_memory_ahead(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether this call may allocate, but cannot be run again."""
        if not (self.runs_once and self.is_foreach):
            return self.runs_once
        return len({one.dtype for one in tensors_in(args) if one.ndim}) > 1

    def snapshot(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], None]:
        """Record what a failed call may change. Returns the function that puts it back."""
        values = self._by_name(args, kwargs)
        state = tensors_in([values.get(name) for name in self.state])
        with unobserved():
            copies = [(tensor, _copy_of(tensor)) for tensor in state]
            draws = None
            if self.draws and not is_capturing(device := device_of(args, kwargs)):
                draws = RandomState(device, only_torch=True, generator=values.get("generator"))

        def restore() -> None:
            with unobserved():
                for tensor, copy in copies:
                    tensor.data.copy_(copy)
                if draws is not None:
                    draws.restore()

        return restore

    def _by_name(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.schema.arguments, args, strict=False), **kwargs)


# By identity, since an operator's hash is slow. Each entry keeps its operator alive.
_rules: dict[int, tuple[Any, RetryRule]] = {}


def rule_for(operator: Any) -> RetryRule:
    """The rule for an operator, as a dispatch mode receives it."""
    if (known := _rules.get(id(operator))) is None:
        known = _rules[id(operator)] = operator, _make_rule(operator)
    return known[1]


def _make_rule(operator: Any) -> RetryRule:
    schema = schema_of(operator)
    name, is_backward = schema.name, "backward" in schema.name
    is_extension = schema.namespace not in ("aten", "prims", "higher_order")
    is_collective = is_extension and _is_collective(schema)
    if is_extension:
        has_effects = schema.written or schema.is_in_place or is_collective
        is_declared = schema.is_verified and not has_effects
    elif schema.namespace == "higher_order":
        is_declared = "flex_attention" in name
    else:
        is_declared = not (is_backward and any(map(_SCRATCH.match, schema.arguments)))
    is_pure = is_declared and not (schema.is_in_place and schema.written)
    is_simple = is_pure or schema.is_pointwise or schema.outputs or _OVERWRITING.fullmatch(name)
    state = set(() if schema.is_in_place else schema.written)
    if not is_backward:
        state |= _STATISTICS.intersection(schema.arguments)
    return RetryRule(
        kernel_of(operator),
        schema,
        is_extension=is_extension,
        is_collective=is_collective,
        is_declared=is_declared,
        is_pure=is_pure,
        runs_once=schema.takes_tensors and not (is_declared and is_simple),
        is_foreach=is_declared and ("foreach" in name or name.startswith("_fused")),
        rereads=bool(_REREADS.fullmatch(name)),
        may_move_others=schema.takes_tensors and not _MAKES_BUFFER.fullmatch(name),
        # An extension seldom declares that it is random.
        draws=is_declared and (schema.is_random or is_extension),
        state=tuple(state) if is_declared else (),
    )


def _is_collective(schema: Schema) -> bool:
    takes_group = any("group" in name and name != "groups" for name in schema.arguments)
    return takes_group or any(part in schema.namespace for part in _COLLECTIVE_NAMESPACES)


def _copy_of(tensor: Tensor) -> Tensor:
    try:
        return tensor.clone()
    except torch.OutOfMemoryError:
        return tensor.to("cpu", copy=True)


class Shortage(NamedTuple):
    """What an out-of-memory error says, without the error, whose traceback holds tensors.

    Attributes:
        in_driver: A library has allocated from the driver, and not from torch's cache.
    """

    requested_bytes: int | None
    on_host: bool
    in_driver: bool
    retry_safe: bool


def shortage_of(error: BaseException) -> Shortage | None:
    """None for an error that is not about memory."""
    if (found := classify(error)) is None:
        return None
    kind, in_driver = found.format, found.format.kind == "driver"
    return Shortage(found.sizes.requested, kind.on_host, in_driver, kind.retry_safe or in_driver)


@contextlib.contextmanager
def unless_out_of_memory() -> Iterator[None]:
    """Suppress an out-of-memory error, and no other."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if shortage_of(error) is None:
            raise


def device_of(args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device:
    """The accelerator on which a call works, or else the CPU."""
    devices = kwargs.get("device"), *(tensor.device for tensor in tensors_in((args, kwargs)))
    for device in devices:
        if isinstance(device, torch.device) and device.type not in ("cpu", "meta"):
            if device.type == "cuda" and device.index is None:
                return torch.device("cuda", torch.cuda.current_device())
            return device
    return torch.device("cpu")


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, so that nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
