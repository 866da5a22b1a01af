"""Decides whether an operator that failed can be run again, and undoes what it has begun."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_memguard._compat.dispatch import Schema, is_dense, tensors_in, unobserved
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
# These read their inputs many times.
_REREADS = re.compile(
    r"(.*_|b|addb?|badd)?(mm|matmul|linear|conv(olution|\dd)|attention|rnn)(_.+)?"
)
_COLLECTIVE = re.compile("c10d|symm_mem|_dtensor")


class RetryRule:
    """What it takes to run one operator twice. Only one that is known to allow it is retried."""

    def __init__(self, operator: Any) -> None:
        self.operator, self.schema = operator, (schema := Schema(operator))
        name, is_backward = schema.name, "backward" in schema.name
        self.is_extension = schema.namespace not in ("aten", "prims", "higher_order")
        takes_group = any("group" in one and one != "groups" for one in schema.arguments)
        has_peers = takes_group or bool(_COLLECTIVE.search(schema.namespace))
        self.is_collective = self.is_extension and has_peers
        # Whether its schema is known to name all that it edits.
        if self.is_extension:
            has_effects = schema.written or schema.is_in_place or self.is_collective
            self.is_declared = schema.is_verified and not has_effects
        elif schema.namespace == "higher_order":
            self.is_declared = "flex_attention" in name
        else:
            self.is_declared = not (is_backward and any(map(_SCRATCH.match, schema.arguments)))
        self.is_pure = self.is_declared and not (schema.is_in_place and schema.written)
        self.overwrites = bool(schema.outputs or _OVERWRITING.fullmatch(name))
        is_simple = self.is_pure or self.overwrites or schema.is_pointwise
        self.runs_once = schema.takes_tensors and not (self.is_declared and is_simple)
        self.is_foreach = self.is_declared and ("foreach" in name or name.startswith("_fused"))
        self.rereads = bool(_REREADS.fullmatch(name))
        self.may_move_others = schema.takes_tensors and not _MAKES_BUFFER.fullmatch(name)
        # An extension seldom declares that it is random.
        self.draws = self.is_declared and (schema.is_random or self.is_extension)
        # The arguments that it edits on the side, which are small enough to copy.
        state = set() if is_backward else set(schema.arguments) & _STATISTICS
        self.state = state.union(() if schema.is_in_place else schema.written)


# By identity, since an operator's hash is slow. Each rule keeps its operator alive.
_rules: dict[int, RetryRule] = {}


def rule_for(operator: Any) -> RetryRule:
    """The rule for an operator, as a dispatch mode receives it."""
    return _rules.get(id(operator)) or _rules.setdefault(id(operator), RetryRule(operator))


class Call:
    """An operator with its arguments, and a record of what a failed try may change."""

    def __init__(self, rule: RetryRule, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.rule, self.args, self.kwargs = rule, args, kwargs
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._draws: RandomState | None = None
        if rule.draws or (rule.state and rule.is_declared):
            values = self._by_name()
            state = tensors_in([values.get(name) for name in rule.state])
            with unobserved():
                self._copies = [(tensor, _copy_of(tensor)) for tensor in state]
                if rule.draws and not is_capturing(self.device):
                    generator = values.get("generator")
                    self._draws = RandomState(self.device, only_torch=True, generator=generator)

    def __call__(self) -> Any:
        return self.rule.schema.call(*self.args, **self.kwargs)

    @cached_property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @cached_property
    def device(self) -> torch.device:
        """The accelerator on which it works, or else the CPU."""
        for device in self.kwargs.get("device"), *(tensor.device for tensor in self.tensors):
            if isinstance(device, torch.device) and device.type not in ("cpu", "meta"):
                is_current = device.type == "cuda" and device.index is None
                return torch.device("cuda", torch.cuda.current_device()) if is_current else device
        return torch.device("cpu")

    def can_retry(self) -> bool:
        """Whether a second try gives what the first would have, however far that got."""
        rule, values = self.rule, self._by_name()
        if rule.is_pure or not rule.is_declared:
            return rule.is_pure
        if any(tensor.layout is not torch.strided for tensor in self.tensors):
            return False
        targets = tensors_in([values.pop(name, None) for name in rule.schema.written])
        inputs = tensors_in(values)
        if rule.overwrites:
            written = {id(tensor.untyped_storage()) for tensor in targets}
            return not any(id(tensor.untyped_storage()) in written for tensor in inputs)
        # A pointwise operator converts types before its kernel starts.
        return rule.schema.is_pointwise and any(one.dtype != targets[0].dtype for one in inputs)

    def needs_memory_ahead(self) -> bool:
        """Whether it may allocate, but cannot be run again. In place, foreach only converts."""
        if self.rule.runs_once and self.rule.is_foreach:
            return len({tensor.dtype for tensor in self.tensors if tensor.ndim}) > 1
        return self.rule.runs_once

    def undo(self) -> None:
        """Put the running statistics and the generators back, and empty half-resized results."""
        values = self._by_name()
        with unobserved():
            for tensor in tensors_in([values.get(name) for name in self.rule.schema.written]):
                if _lacks_memory(tensor):
                    tensor.resize_(0)
            for tensor, copy in self._copies:
                tensor.data.copy_(copy)
            if self._draws is not None:
                self._draws.restore()

    def _by_name(self) -> dict[str, Any]:
        return dict(zip(self.rule.schema.arguments, self.args, strict=False), **self.kwargs)


def _lacks_memory(tensor: Tensor) -> bool:
    """A failed ``resize_`` has set the shape, so a second one would do nothing."""
    if not is_dense(tensor) or not tensor.numel():
        return False
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    return (last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes()


def _copy_of(tensor: Tensor) -> Tensor:
    try:
        return tensor.clone()
    except torch.OutOfMemoryError:
        return tensor.to("cpu", copy=True)


class Shortage(NamedTuple):
    """What an out-of-memory error says, without the error, whose traceback holds tensors."""

    requested_bytes: int | None
    on_host: bool
    in_driver: bool  # A library has allocated from the driver, and not from torch's cache.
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


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, so that nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
