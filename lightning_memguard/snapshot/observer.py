"""Finds out what a run of a step does besides computing its result."""

import io
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from types import FrameType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_memguard._compat.dispatch import Schema, tensors_in, unobserved
from lightning_memguard._compat.modules import GLOBAL_HOOKS, buffers_of
from lightning_memguard._compat.operators import edited_tensors, handling_operators
from lightning_memguard.snapshot.changes import Change, Reference, change_at
from lightning_memguard.snapshot.objects import Snapshot, is_service
from lightning_memguard.snapshot.tracer import Output, Tracer
from lightning_memguard.snapshot.user_code import UserCode, is_library_module
from lightning_memguard.snapshot.values import GENERATORS

EffectKind = Literal["metric", "statistics", "draw", "state", "unsaved", "print", "file"]

_GLOBAL_GENERATORS = {
    "Python's random generator": random.random.__self__,  # type: ignore[attr-defined]
    "NumPy's random generator": np.random.get_state.__self__,  # type: ignore[attr-defined]
}
# Only code that uses one of these names can get from the module to the rest of the Trainer.
_TRAINER_NAMES = frozenset({"trainer", "_trainer", "optimizers", "lr_schedulers"})


class SideEffect(NamedTuple):
    """One thing that the step has done, or for an ``unsaved`` object may have.

    Attributes:
        words: What it does, such as ``changes self.outputs``.
        step_line: Where the outermost function of the user's was at the time, if that is known.
        is_in_layer: Whether it changes a tensor, or anything on a submodule.
    """

    kind: EffectKind
    words: str
    change: Change | None = None
    step_line: int | None = None
    is_in_layer: bool = False


class Observer:
    """Takes a snapshot now, and extends it by the globals of each function that runs.

    Args:
        code: The numbering of the user's instructions.
        roots: The module and the batch, by name.
        add_trainer: Adds the callbacks, the datamodule and the optimizers to a snapshot.
        skipped: Objects whose changes are none of the step's side effects.
        copy_bytes: How much may be copied to host memory, so that edits can be undone.
        has_stepped: Tells whether an optimizer of the loop has begun to step. From then on, it is
            no side effect that weights change.

    Attributes:
        assignments: The attributes of modules that were assigned, even if they end as they began.
    """

    def __init__(
        self,
        code: UserCode,
        roots: Mapping[str, object],
        add_trainer: Callable[[Snapshot, Sequence[str]], None],
        skipped: Iterable[object],
        copy_bytes: float,
        has_stepped: Callable[[], object] = bool,
    ) -> None:
        self._code, self._add_trainer, self._copy_bytes = code, add_trainer, copy_bytes
        everything = {**roots, **_GLOBAL_GENERATORS, "a global hook": GLOBAL_HOOKS}
        self.snapshot = Snapshot(everything, skipped=skipped, largest_kept=copy_bytes / 1024)
        self.tracer = Tracer(code, self._enter_function, self._note_assignment)
        self.assignments: dict[object, Change] = {}
        self._edit_lines: dict[int, int | None] = {}
        self._has_stepped = has_stepped
        self._continued: dict[int, Reference] = {}
        self._edited: dict[int, Reference] = {}

    def close(self) -> None:
        """Let go of the old values now. The tracer and the snapshot are in reference cycles."""
        vars(self.snapshot).clear()
        vars(self.tracer).clear()
        vars(self).clear()

    @contextmanager
    def running(self, *, sees_edits: bool = True) -> Iterator[None]:
        """Around the step. Without ``sees_edits``, only version counters show edits of tensors."""
        with handling_operators(self._run) if sees_edits else nullcontext(), self.tracer.running():
            yield

    def look_midway(self) -> None:
        """Also notice what the step puts back: a list of outputs, a hook, a weight's ``data``."""

        def look(has_stored: bool) -> None:
            found = self.snapshot.edited_containers(or_entries=has_stored)
            self._edited.update((id(each.value), each) for each in found)
            if "data" in self._code.assigned:
                with unobserved():
                    self._note_edits(self.snapshot.note_swaps())

        self.tracer.on_new_name = look

    def temporary_changes(self) -> list[Change]:
        """The containers that only ``look_midway`` has seen change, with their namesakes.

        Another batch may pick another layer, as for its hook.
        """
        lasting = {id(change.old) for change in self.snapshot.changes()} if self._edited else ()
        found = [reference for key, reference in self._edited.items() if key not in lasting]
        names = {reference.key for reference in found if reference.is_attribute}
        return [*(change_at(each, None) for each in found), *self.snapshot.named(set(), names)]

    def names(self) -> set[str]:
        """The attributes, globals and closure variables that the user's code has used."""
        return self._code.names(self.tracer.path)

    def effects(self) -> list[SideEffect]:
        """All that has happened since the snapshot, or since it was restored."""
        found = [output_effect(output) for output in self.tracer.outputs]
        for change in self.snapshot.changes():
            if not change.is_rebinding and self._is_optimizers_work(change.old):
                continue
            line = self._edit_lines.get(id(change.old))
            if isinstance(change.old, GENERATORS) and not change.is_rebinding:
                found.append(SideEffect("draw", f"draws from {change.name}", change))
            elif change.owner == "metric" or change.owner == "statistics":
                found.append(SideEffect(change.owner, f"updates {change.name}", change, line))
            else:
                is_edit = isinstance(change.old, Tensor | np.ndarray) and not change.is_rebinding
                is_in_layer = is_edit or change.is_on_submodule
                found.append(
                    SideEffect("state", f"changes {change.name}", change, line, is_in_layer)
                )
        changed = {id(each.change.old) for each in found if each.change}
        for change in self.snapshot.unsaved(self.names()):
            if isinstance(change.old, io.IOBase):
                found.append(SideEffect("file", f"uses the file {change.name}"))
            elif id(change.old) not in changed:
                words = f"uses {change.name}, whose state cannot be saved"
                found.append(SideEffect("unsaved", words, change))
        for change in (change_at(each, None) for each in self._continued.values()):
            if id(change.old) not in changed:  # A backward pass frees that graph.
                found.append(SideEffect("unsaved", f"continues the graph of {change.name}", change))
        if not self.snapshot.is_complete:
            found.append(SideEffect("unsaved", "can reach too many objects to follow"))
        return found

    def _enter_function(self, frame: FrameType) -> None:
        code, snapshot = frame.f_code, self.snapshot
        snapshot.add_namespace("", frame.f_globals, code.co_names)
        for name in code.co_names:  # What it imports itself.
            if name in sys.modules and not is_library_module(name):
                snapshot.add_namespace(name, vars(sys.modules[name]), code.co_names)
        for function in snapshot.functions.get(id(code), ()):
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                snapshot.add(name, cell)
            for part in (function.__defaults__, function.__kwdefaults__, vars(function)):
                snapshot.add(code.co_name, part)
        if "self" in code.co_varnames[:1] and is_service(frame.f_locals.get("self")):
            self.tracer.note_output("file", frame)
        if _TRAINER_NAMES.intersection((*code.co_names, *code.co_freevars)):
            self._add_trainer(snapshot, code.co_names)

    def _note_assignment(self, module: nn.Module, name: str) -> None:
        if module in self.snapshot:
            table = buffers_of(module) if name in buffers_of(module) else vars(module)
            if change := self.snapshot.attribute(table, name):
                self.assignments.setdefault(change.location.identity, change)

    def _run(
        self, schema: Schema, run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if (older := self.snapshot.with_graph) and torch.is_grad_enabled():
            keys = older.keys() & map(id, tensors_in(args))
            self._continued.update((key, older[key]) for key in keys)
        for tensor in edited_tensors(schema, args, kwargs) if schema.may_edit else ():
            self._note_edits(self.snapshot.before_edit(tensor, self._copy))
        return schema.call(*args, **kwargs)

    def _note_edits(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if not self._is_optimizers_work(tensor):
                self._edit_lines.setdefault(id(tensor), self.tracer.step_line)

    def _is_optimizers_work(self, value: object) -> bool:
        is_weight = isinstance(value, Tensor) and (
            value.requires_grad or isinstance(value, nn.Parameter)
        )
        return is_weight and id(value) not in self._edit_lines and bool(self._has_stepped())

    def _copy(self, tensor: Tensor) -> Tensor | None:
        if self._is_optimizers_work(tensor):
            return None
        # A lack of memory for the copy must not end a run that fits without it.
        with suppress(RuntimeError), unobserved():
            if tensor.layout is torch.strided and tensor.nbytes <= self._copy_bytes:
                self._copy_bytes -= tensor.nbytes
                return tensor.detach().to("cpu", copy=True)
        return None


def output_effect(output: Output) -> SideEffect:
    """A print or a write, in words."""
    what = "prints" if output.kind == "print" else "writes to a file or a logger"
    words = f"{what} at {output.place}" if output.place else what
    return SideEffect(output.kind, words, step_line=output.step_line)
