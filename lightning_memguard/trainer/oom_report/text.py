"""Puts the OOM report into words, and chooses its advice."""

import linecache
import traceback
from collections.abc import Iterator
from contextlib import suppress
from operator import length_hint

import torch
from lightning.pytorch import Trainer
from torchmetrics import Metric

from lightning_memguard._compat.allocator_settings import can_enable_expandable_segments
from lightning_memguard._compat.loops import active_loaders
from lightning_memguard.diagnosis.advice import errors, sites, tensors
from lightning_memguard.diagnosis.causes import find_cause
from lightning_memguard.diagnosis.messages import ErrorMessage
from lightning_memguard.diagnosis.tracebacks import frames_of
from lightning_memguard.memory.breakdown import Kind
from lightning_memguard.trainer.oom_report.holders import is_users
from lightning_memguard.trainer.oom_report.measuring import FailureContext, MemoryAtFailure
from lightning_memguard.trainer.strategies import is_sharded
from lightning_memguard.units import format_bytes
from lightning_memguard.user_text import attach, private

_ROWS_SHOWN = 3
_ADVICE_SHOWN = 4
_STAGE_WORDS = {"validate": "validation", "test": "testing", "predict": "prediction"}
# An int64 in a tensor, a pointer in a list, and a Python int.
_BYTES_PER_INDEX = 48
_SEE_THE_ERROR = "out of memory, and the run cannot go on. The exception lists what to try."


class OOMReport:
    """Make it while the error's frames still have their variables, and then ``finish`` it."""

    text: str
    shown: str | None  # What to print in place of the text, if the exception carries that.

    def __init__(
        self, trainer: Trainer, error: BaseException, context: FailureContext, message: ErrorMessage
    ) -> None:
        self._trainer, self._error, self._context, self._message = trainer, error, context, message
        known, found = message.format, sites.sites_of(message.frames or frames_of(error))
        self._activity, self._where = (found[0].activity, found[0].where) if found else ("", "")
        self._cure = found[0].advice(on_host=known.on_host) if found else ""
        self._memory: MemoryAtFailure | None = None
        self._advice: list[str] = []
        if self._activity == "worker" or known.kind == "pinned" or not known.has_own_traceback:
            # This process's tensors say nothing about another's memory, or about pinned memory.
            self._advice += [f"Fix the leak: {context.leak}"] if context.leak else []
            self._advice += [self._cure] if self._activity == "worker" else []
            return
        # There may be no memory left even for this, and the checkpoint matters more.
        with suppress(Exception):
            self._memory = memory = MemoryAtFailure(trainer, error, context, message)
            candidates = [*self._for_model(memory), *self._for_objects(memory)]
            candidates += self._for_failed_work(memory)
            needed_bytes = memory.in_use_bytes + memory.request.size_bytes
            self._advice = tensors.best_first(candidates, needed_bytes)

    def finish(self, on_checkpoint: list[str]) -> None:
        """Add the text to the error, which Python prints last, where the user looks first."""
        self.text = "\n".join(self._lines(on_checkpoint))
        self.breakdown = self._memory.breakdown.sections() if self._memory else {}
        self.shown = _SEE_THE_ERROR if attach(self._error, self.text) else None

    def _lines(self, on_checkpoint: list[str]) -> Iterator[str]:
        context, known = self._context, self._message.format
        is_unsure = known.doubt or known.kind == "worker_killed"
        what = "an error that may mean a lack of memory," if is_unsure else "out of memory"
        yield f"{what} {self._place()}."
        calls = list(traceback.walk_tb(self._error.__traceback__))
        for frame, number in ([call for call in calls if is_users(call[0])] or calls)[-1:]:
            file = frame.f_code.co_filename
            source = linecache.getline(file, number).strip()[:120]
            yield f"At {file}:{number}: {private(source)}" if source else f"At {file}:{number}"
        if self._memory is not None:
            yield from self._describe(self._memory)
        yield from context.attempts
        if context.phase is None and context.not_retried and not context.in_update:
            yield f"Steps are not retried: {context.not_retried}."
        yield from on_checkpoint

        cause, summary = find_cause(self._message)
        yield f"Cause: {cause} ({known.device}). {summary}"
        by_cause = list(errors.for_cause(self._message, cause, _settings(self._trainer)))
        if advice := by_cause[:2] + self._advice + by_cause[2:]:
            yield "What to try, best first:"
            yield from (f"  {each}" for each in advice[:_ADVICE_SHOWN])
        else:
            yield "Nothing that was measured explains it. Look at what the line above allocates."

    def _place(self) -> str:
        """As in "in backward (batch 2: ...)". The batch is named only if it has a part in it."""
        context, stage = self._context, _STAGE_WORDS.get(self._context.stage)
        if context.in_update:
            return "in the optimizer's update"
        if context.phase is None:
            if self._activity in ("weights", "load", "save", "sampler", "worker", "other"):
                return f"{self._where} during {stage}" if stage else self._where
            if hook := self._memory and self._memory.hook:
                return f"in {hook}"
            if self._activity == "hook":
                return self._where
        place = stage or context.phase or ("training" if context.stage else "set-up")
        index = "" if context.batch_index is None else f"batch {context.batch_index}"
        batch = ": ".join(filter(None, [index, context.shapes]))
        return f"in {place} ({batch})" if batch else f"in {place}"

    def _describe(self, memory: MemoryAtFailure) -> Iterator[str]:
        context, request, total_bytes = self._context, memory.request, memory.breakdown.total_bytes
        if request.layer or request.source:
            size = format_bytes(request.size_bytes) if request.size_bytes else "memory"
            yield f"It needed {size} for {request}."
        held = f"The run's tensors took {format_bytes(total_bytes)} on {memory.device}"
        if memory.in_use_bytes > total_bytes:
            held += f", of the {format_bytes(memory.in_use_bytes)} that the process has gained"
        if context.offloaded_bytes:
            held += f", with {format_bytes(context.offloaded_bytes)} offloaded"
        if context.phase is not None and context.step_memory is None:
            held += ", without the failed step's own, which are gone"
        if total_bytes:
            yield f"{held}."
            yield from memory.breakdown.table(_ROWS_SHOWN)

    def _for_model(self, memory: MemoryAtFailure) -> Iterator[tensors.Advice]:
        trainer, module, context = self._trainer, self._trainer.lightning_module, self._context
        can_shard = memory.device.type != "cpu" and not is_sharded(trainer)
        weights = [each for each in module.parameters() if not torch.nn.parameter.is_lazy(each)]
        can_halve = trainer.precision != "bf16-true" and torch.float32 in (w.dtype for w in weights)
        size = memory.breakdown.bytes_of(Kind.WEIGHTS, Kind.GRADIENTS)
        if is_moving := self._activity == "weights":
            size = sum(each.nbytes for each in weights)
        yield tensors.Advice(tensors.for_weights(size, can_halve, can_shard), size / 2, is_moving)
        for optimizer in trainer.optimizers:
            yield from tensors.for_optimizer(optimizer, memory.device, context.in_update, can_shard)

    def _for_objects(self, memory: MemoryAtFailure) -> Iterator[tensors.Advice]:
        module = self._trainer.lightning_module
        resource = "host" if memory.device.type == "cpu" else "device"
        layers = dict(module.named_modules(prefix=type(module).__name__))
        for name, size, held, role in memory.objects:
            if isinstance(metric := layers.get(name), Metric):
                yield tensors.for_metric(name, size, metric)
            else:
                yield tensors.for_object(name, size, role, held.kind, held.amounts, resource)
        # A leak's own message adds something only if the search has not found its holder.
        leak = self._context.leak or ""
        if f"{resource} memory" in leak and not any(each.name in leak for each in memory.objects):
            yield tensors.Advice(f"Fix the leak: {leak}", memory.unnamed_bytes)

    def _for_failed_work(self, memory: MemoryAtFailure) -> Iterator[tensors.Advice]:
        activity, alive, request = self._activity, memory.step.allocations, memory.request
        if activity == "sampler":
            datasets = (getattr(each, "dataset", ()) for each in active_loaders(self._trainer))
            size_bytes = _BYTES_PER_INDEX * max(map(length_hint, datasets), default=0)
            yield tensors.Advice(self._cure, size_bytes, is_at_site=True)
        elif activity in ("load", "other"):
            # What has been read so far has no owner yet.
            size_bytes = request.size_bytes + (memory.unnamed_bytes if activity == "load" else 0)
            yield tensors.Advice(self._cure, size_bytes, is_at_site=True)
        if activity not in ("update", "weights", "save", "sampler"):
            model = self._trainer.lightning_module
            is_training = self._context.stage == "train" and activity != "hook"
            yield from tensors.for_computation(alive, request, model, needs_gradients=is_training)
        if self._context.has_longer_rows:
            yield tensors.for_long_batch(sum(each.size_bytes for each in (*alive, request)))


def _settings(trainer: Trainer) -> errors.RunSettings:
    loaders = active_loaders(trainer)
    return errors.RunSettings(
        clues=["memguard"] if can_enable_expandable_segments() else ["memguard", "not_expandable"],
        num_workers=max((getattr(each, "num_workers", 0) for each in loaders), default=0),
        pin_memory=any(getattr(each, "pin_memory", False) for each in loaders),
    )
