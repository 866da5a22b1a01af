"""Runs the user's step on one part of a batch, and judges what speaks against a split."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from lightning_memguard._compat.modules import is_metric, uses_batch_statistics
from lightning_memguard.containers import detached, leaves, lost_attribute, map_leaves
from lightning_memguard.recovery.batch import SavedBatch, fresh_copy
from lightning_memguard.recovery.options import Options
from lightning_memguard.recovery.result import Caveat, Level, Refusal
from lightning_memguard.recovery.splitting.forward_trace import ForwardTrace
from lightning_memguard.recovery.splitting.merging import Outcome
from lightning_memguard.recovery.splitting.metrics import HeldMetrics
from lightning_memguard.recovery.splitting.micro_batch import MicroBatch
from lightning_memguard.recovery.splitting.operators import OperatorTrace
from lightning_memguard.recovery.step import Step
from lightning_memguard.snapshot.observer import Observer, SideEffect
from lightning_memguard.user_text import private

NORM_REMEDY = "GroupNorm, or layers frozen with .eval(), can be split exactly."
_FAST_PATH = Caveat(
    Level.UNVERIFIED, "nn.TransformerEncoder's fast path depends on the whole batch's padding"
)
_EFFECT_LEVELS = {
    "draw": Level.OTHER_DRAWS,
    "unsaved": Level.UNVERIFIED,
    "statistics": Level.BATCH_STATISTICS,
    "file": Level.DIFFERENT,
}


class MetricNeededNow(Refusal):
    """The step cannot wait for a metric until the last micro-batch has run."""


class Passes:
    """The forward passes of one split attempt, real and dry.

    Args:
        observer: Has a snapshot from before the first of them.
        parameters: Those that the step reads.
        is_last_resort: Whether the table of the last resort applies. Otherwise anything but
            dropout's new masks ends the attempt.

    Attributes:
        caveats: Those that were tolerated.
        holds_metrics: Whether metrics are called once at the end, and not by each micro-batch.
    """

    def __init__(
        self,
        step: Step,
        options: Options,
        observer: Observer,
        parameters: Sequence[Tensor],
        *,
        is_last_resort: bool,
    ) -> None:
        self.step, self.options, self.observer = step, options, observer
        self.parameters, self.is_last_resort = parameters, is_last_resort
        self.caveats: dict[Caveat, None] = {}
        self.holds_metrics = True
        found = [each for each in observer.snapshot.objects if isinstance(each, nn.Module)]
        kinds = {type(each): each for each in found}
        metric_kinds = {kind for kind, example in kinds.items() if is_metric(example)}
        self._metrics = [each for each in found if type(each) in metric_kinds]

    def note(self, caveat: Caveat) -> None:
        """Keep a caveat for the event, or raise ``Refusal`` if the options do not allow it."""
        level, options = caveat.level, self.options
        if not self.is_last_resort:
            is_allowed = level is Level.DROPOUT and not options.strict
        elif options.strict:
            is_allowed = level is Level.OMITTED_LOG
        else:
            is_allowed = level < Level.DIFFERENT or options.allow_inexact_split
        if not is_allowed:
            raise Refusal(caveat.reason, caveat.remedy)
        self.caveats[caveat] = None

    def doubt(self, reason: str) -> None:
        """Something that changes no result as a rule, but is better run whole."""
        if not self.is_last_resort:
            raise Refusal(reason)

    def note_effect(self, effect: SideEffect) -> None:
        """As ``note``, for something that each micro-batch would do."""
        self.note(caveat_of(effect))

    def run(
        self,
        part: MicroBatch,
        around: AbstractContextManager[object],
        operators: OperatorTrace | None = None,
    ) -> tuple[Any, Outcome]:
        """The step's output with its graph, and all of its values without."""
        step, tracer, batch = self.step, self.observer.tracer, fresh_copy(part.data())
        trace, saved = ForwardTrace(self.note), SavedBatch(batch)
        earlier, tracer.path = tracer.path, set()
        try:
            with step.logs.holding() as logs, step.sync.no_collectives(), around:
                metrics = self._metrics if self.holds_metrics else ()
                held = HeldMetrics(metrics, trace, logs, step.device)
                with (
                    held.holding(),
                    operators.recording() if operators else nullcontext(),
                    self.observer.running(),
                    trace,
                ):
                    output = step.forward(batch)
        except (AttributeError, LookupError, TypeError):
            if trace.stand_ins:
                raise MetricNeededNow("the step looks into the result of a metric") from None
            raise
        finally:
            instructions = frozenset(tracer.path)
            tracer.path |= earlier
        self._judge(trace, held, saved, output)
        values = {
            "output": output,
            "logs": {
                key: {"value": call.value if call.metric is None else None, "rows": call.batch_size}
                for key, call in logs.items()
            },
            "metrics": dict(enumerate(held.arguments)),
        }
        if step.stage == "train":
            is_mapping = isinstance(output, Mapping)
            values = {"loss": output.get("loss") if is_mapping else output, **values}
            values["output"] = {**output, "loss": None} if is_mapping else None
        if id(values.get("loss")) in trace.stand_ins:
            raise MetricNeededNow("the loss is the result of a metric")
        if trace.stand_ins:
            values = map_leaves(lambda leaf: trace.stand_ins.get(id(leaf), (0, leaf))[1], values)
        if operators is not None:
            operators.note_results(values)
        terms = {path: trace.denominators.terms(leaf) for path, leaf in leaves(values)}
        parameters = frozenset(trace.read.intersection(map(id, self.parameters)))
        used = tuple(index for index, each in enumerate(self.parameters) if id(each) in parameters)
        # A zero shows nothing about its rule, so a value that stops being zero is checked again.
        zeros = tuple(not term.value for each in terms.values() for term in each)
        zeros += tuple(_is_zero(leaf) for path, leaf in leaves(values) if not terms[path])
        code_path = hash((tuple(trace.path), instructions, used, zeros, *logs))
        return output, Outcome(
            detached(values),
            terms,
            part.size,
            self._given_weight(part),
            {key: call.replaced(None, 0) for key, call in logs.items()},
            held.calls,
            code_path,
            repr(trace.floats),
            instructions,
            parameters,
            trace.leaves_torch,
            trace.denominators.divisions,
        )

    def _judge(
        self, trace: ForwardTrace, held: HeldMetrics, saved: SavedBatch, output: Any
    ) -> None:
        if held.is_needed_now:
            raise MetricNeededNow("the step computes with the result or the state of a metric")
        if not self.observer.tracer.is_complete:
            self.doubt("a debugger has taken over")
        if name := lost_attribute(output):
            self.note(
                Caveat(Level.DIFFERENT, f"the output's attribute {private(name)} cannot merge")
            )
        if saved.was_edited():
            self.doubt("the step edits its batch")
        inputs = [each for each in saved.arrays if isinstance(each, Tensor)]
        if self.step.runs_backward and any(each.requires_grad for each in inputs):
            self.doubt("the batch itself gets a gradient")
        if trace.evaluates_padding and any(map(_may_skip_padding, self.step.module.modules())):
            self.note(_FAST_PATH)
        if trace.batch_norm is not None:
            self.note(batch_norm_caveat(self.step.module, trace.batch_norm.__contains__))

    def _given_weight(self, part: MicroBatch) -> float | None:
        if not callable(loss_weight := self.options.loss_weight):
            return None
        weight = float(loss_weight(fresh_copy(part.data())))
        if not 0 <= weight < float("inf"):
            raise ValueError(f"loss_weight must return a finite number of at least 0; got {weight}")
        return weight


def caveat_of(effect: SideEffect) -> Caveat:
    """What it means that each micro-batch has a side effect."""
    level = _EFFECT_LEVELS.get(effect.kind, Level.REPEATED_EFFECT)
    if level is Level.BATCH_STATISTICS:
        layer = effect.words.rpartition(" ")[2].rpartition(".")[0].removeprefix("self.")
        return _norm_caveat(f" ({layer})")
    return Caveat(level, f"the step {effect.words}")


def batch_norm_caveat(module: nn.Module, is_used: Callable[[int], bool]) -> Caveat:
    """Names the first layer one of whose tensors was used."""
    names = (
        f" ({name})"
        for name, layer in module.named_modules()
        if uses_batch_statistics(layer)
        if any(is_used(id(each)) for each in (*layer.parameters(), *layer.buffers()))
    )
    return _norm_caveat(next(names, ""))


def _norm_caveat(layer: str) -> Caveat:
    reason = f"BatchNorm{layer} takes its statistics over the rows that run together"
    return Caveat(Level.BATCH_STATISTICS, reason, NORM_REMEDY)


def _may_skip_padding(module: nn.Module) -> bool:
    return isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", True)


def _is_zero(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return not leaf.is_sparse and not leaf.is_nested and not leaf.any()
    return isinstance(leaf, int | float) and not leaf
