"""Runs the attempts at one batch, and leaves nothing behind of those that fail."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lightning_memguard._compat.eager import forced_eager
from lightning_memguard._compat.tensors import has_gradient_hook, version_of
from lightning_memguard.diagnosis.classify import classify
from lightning_memguard.offloading.offloader import Offloader, Usage
from lightning_memguard.probes.free_memory import free_bytes
from lightning_memguard.recovery import errors
from lightning_memguard.recovery.gradients.batch_gradient import BatchGradient
from lightning_memguard.recovery.options import Options
from lightning_memguard.recovery.plan import AS_USUAL, Plan
from lightning_memguard.recovery.profile import BATCH, StepProfile
from lightning_memguard.recovery.recompute import recomputing
from lightning_memguard.recovery.result import (
    Caveat,
    Completed,
    Failure,
    Level,
    Refusal,
    UnknownCode,
    worst,
)
from lightning_memguard.recovery.rollback import Rollback
from lightning_memguard.recovery.splitting.micro_batch import MicroBatch, whole_batch
from lightning_memguard.recovery.splitting.passes import Passes, caveat_of
from lightning_memguard.recovery.splitting.rows import UnsplittableError
from lightning_memguard.recovery.splitting.split import SplitRun
from lightning_memguard.recovery.state import RecoveryState
from lightning_memguard.recovery.step import Step
from lightning_memguard.snapshot.observer import Observer, SideEffect, output_effect
from lightning_memguard.snapshot.tracer import Tracer
from lightning_memguard.units import MIB

# A healthy step's copies take at most this, and at most this share of the free memory.
_MOST_COPIED_BYTES, _COPIED_SHARE = 256 * MIB, 1 / 8
_PARTLY_SKIPPED = Caveat(
    Level.DIFFERENT, "DDP had begun to reduce, so the last layers keep the skipped batch's gradient"
)
_EDITED_LOSS = Caveat(
    Level.DIFFERENT, "a hook before backward changes the loss, which the micro-batches did not see"
)
_COMPILED_MASKS = Caveat(Level.DROPOUT, "compiled code and eager code draw different dropout masks")
# The loop clears the last step's gradients after the forward pass, so a second one finds none.
_READS_GRADIENT = SideEffect("unsaved", "reads a .grad")
GRADIENT_OVERFLOW = "the gradient is not finite"
_SPLIT_ADVICE = "Pass OOMRecovery(split_batch=...), a function from (batch, count) to batches."


@dataclass
class StepContext:
    """What the batches of one step share.

    Attributes:
        offloader: ``None`` if no operator may be watched.
        on_memory_error: Sees each out-of-memory error while its tensors are alive.
    """

    step: Step
    options: Options
    state: RecoveryState
    profile: StepProfile
    offloader: Offloader | None
    on_memory_error: Callable[[BaseException], None]


class Forbidden(Refusal):
    """No other attempt could do better."""


class _Abandoned(BaseException):
    """Leaves a watched step that has had no side effect yet, since micro-batches are faster."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Attempts:
    """Making one saves the batch's starting point.

    The first attempt runs with the other ranks, as the loop would, if it is whole. Any other runs
    alone and makes its gradient apart.

    Attributes:
        count: How many have run.
    """

    count = 0
    _is_alone = False
    _output: Any = None
    _observed: Tracer | None = None
    _forward_path: frozenset[int] = frozenset()

    def __init__(self, context: StepContext, batch: Any) -> None:
        self._context, self._step, self._batch = context, context.step, batch
        self.rollback = Rollback(context.step, context.profile, batch)
        self._gradient = BatchGradient(context.step)

    @cached_property
    def whole(self) -> MicroBatch | Refusal:
        """The batch, ready to be cut, or why it cannot be."""
        cost = self.rollback.batch.cost
        try:
            return whole_batch(self._step, self._context.options, self._batch, cost)
        except UnsplittableError as error:
            return Refusal(f"the batch's rows are unclear, since {error}", _SPLIT_ADVICE)

    def run_as_usual(self) -> Completed | Failure:
        """The only attempt of a healthy step."""
        self.count = 1
        try:
            return self._run_with_ranks(AS_USUAL)
        except Exception as error:
            if not errors.can_retry(error):
                raise
            clean_up = self._note_failure(AS_USUAL, error, None, None)
        return clean_up()

    def run(self, plan: Plan, *, observes: bool, may_abandon: bool = False) -> Completed | Failure:
        """Any attempt. After a failure, everything is as it was before the batch.

        Args:
            observes: Whether to find out a whole run's side effects.
            may_abandon: Whether a watched run should fail, if it can still be split.
        """
        profile, offloader = self._context.profile, self._context.offloader
        self._is_alone = self.count > 0 or plan.is_split or plan.skip or plan.loss_scale != 1
        self.count += 1
        if plan.skip:
            return self._skip(plan)
        completed: Completed | None
        observer = self._observer() if observes or plan.is_split or plan.recompute else None
        self._observed = observer.tracer if observer else None
        usage: Usage | None = None
        try:
            with ExitStack() as stack:
                if plan.offload and offloader is not None:
                    abandon = self._abandoner(observer) if may_abandon and observer else None
                    usage = stack.enter_context(offloader.watch(abandon))
                if plan.eager or plan.is_split:
                    stack.enter_context(forced_eager())
                if plan.recompute:
                    assert observer is not None
                    stack.enter_context(recomputing(self._step, profile, observer))
                if observer is None:
                    completed = self._run_whole(plan)
                else:
                    run = self._run_split if plan.is_split else self._run_observed
                    completed = run(plan, observer)
            self._judge(plan, completed)
            return completed._replace(usage=usage)
        except (Exception, Refusal, _Abandoned) as error:
            if self._is_the_steps_own(error, plan):
                raise
            clean_up = self._note_failure(plan, error, observer, usage)
            observer = completed = None
        except BaseException:
            if observer is not None and self._is_alone:  # Ctrl-C leaves no dry run's changes.
                observer.snapshot.restore()
                profile.flags.restore()
            raise
        finally:
            if observer is not None:
                observer.close()
        return clean_up()

    def _judge(self, plan: Plan, completed: Completed) -> None:
        """Refuse a result before its gradient is used."""
        caveat, loss = worst(completed.caveats), completed.loss
        if self._context.options.strict and caveat and caveat.level > Level.OMITTED_LOG:
            raise Forbidden(f"strict=True forbids going on, since {caveat.reason}")
        is_on_trial = plan.amp is not None and self._context.state.amp is None
        if is_on_trial and loss is not None and not loss.isfinite().all():
            raise Refusal("the loss is not finite")
        if plan.loss_scale != 1 and not self._gradient.is_finite():
            raise Refusal(GRADIENT_OVERFLOW)

    def _observer(self) -> Observer:
        step, context = self._step, self._context
        roots = {"self": step.module, BATCH: tuple(self.rollback.batch.arrays)}
        skipped = [getattr(optimizer, "state", None) for optimizer in step.optimizers()]
        copy_bytes = math.inf if self._is_alone else self._copy_bytes(torch.device("cpu"))
        code = context.profile.code
        return Observer(code, roots, step.add_trainer, skipped, copy_bytes, step.why_not_again)

    def _copy_bytes(self, device: torch.device) -> float:
        return min(_MOST_COPIED_BYTES, _COPIED_SHARE * free_bytes(device))

    def _abandoner(self, observer: Observer) -> Callable[[BaseException], None]:
        step, profile, asked = self._step, self._context.profile, list[bool]()

        def abandon(error: BaseException) -> None:
            if asked or not observer.tracer.path or step.why_not_again() or step.sync.why_run_once:
                return
            asked.append(True)
            # What a backward pass has added to earlier gradients, or sent, cannot be taken back.
            is_shared = step.sync.is_reducing() or not step.clears_all_gradients
            if self._gradient.has_begun and is_shared:
                return
            is_known = observer.tracer.path <= profile.harmless
            if is_known and all(effect.kind == "metric" for effect in observer.effects()):
                whole = self.whole
                if isinstance(whole, MicroBatch) and len(whole.split(2)) > 1:
                    observer.tracer.stop = _Abandoned(error)
                    observer.tracer.raise_stop()

        return abandon

    def _run_whole(self, plan: Plan) -> Completed:
        return self._run_alone(plan) if self._is_alone else self._run_with_ranks(plan)

    def _run_with_ranks(self, plan: Plan) -> Completed:
        step = self._step
        with step.logs.passing():
            # Its graph shows DDP how far a failed backward pass has come.
            output = self._output = (
                step.forward(self._batch) if plan is AS_USUAL else self._forward(plan)
            )
        if not step.runs_backward or (loss := self._run_hooks(step.loss(output))) is None:
            return Completed(plan, output)
        if self._context.options.max_skipped_batches and not step.sync.is_reducing():
            # Should the batch be skipped, no part of its gradient may be among the earlier ones.
            with self._gradient.apart(step.parameters()):
                step.backward(loss)
        else:
            self._gradient.backward_in_place(loss)
        return Completed(plan, output, loss)

    def _run_alone(self, plan: Plan) -> Completed:
        step, gradient = self._step, self._gradient
        with step.sync.alone(step.parameters()) as parameters:
            with step.logs.holding() as logs, step.sync.no_collectives():
                output = self._forward(plan)
            step.sync.before_logs()
            step.logs.send(logs)
            if not step.runs_backward or (loss := self._run_hooks(step.loss(output))) is None:
                return Completed(plan, output)
            with gradient.apart(parameters):
                gradient.backward(loss, plan.loss_scale)
                gradient.rescale(1 / plan.loss_scale)
        return Completed(plan, output, loss)

    def _forward(self, plan: Plan) -> Any:
        with self._around_forward(plan):
            output = self._step.forward(self._batch)
        if self._observed is not None:
            self._observed.raise_stop()
            self._forward_path = frozenset(self._observed.path)
        return output

    @contextmanager
    def _around_forward(self, plan: Plan, *, autocast: bool = True) -> Iterator[None]:
        """What will run again, or on a part of the batch, may take only known code paths."""
        with ExitStack() as stack:
            if (plan.is_split or plan.recompute) and not plan.is_last_resort and self._observed:
                known = self._context.profile.harmless
                stack.enter_context(self._observed.stopping_outside(known, UnknownCode.stop))
            if not autocast:
                stack.enter_context(self._step.full_precision())
            elif plan.amp is not None:
                dtype = torch.bfloat16 if plan.amp == "bf16" else torch.float16
                # The cache would keep a half-precision copy of every weight.
                device = self._step.device.type
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield

    def _run_hooks(self, loss: Tensor | None) -> Tensor | None:
        """What the loop does between forward and backward, once a batch. Gives the scaled loss."""
        step, rollback = self._step, self.rollback
        if is_first := not rollback.has_run_hooks:
            step.zero_grad()
        else:
            rollback.redo_hooks()
        scaled = None if loss is None else step.prepare_loss(loss, hooks=is_first)
        rollback.has_run_hooks = True
        return scaled

    def _run_observed(self, plan: Plan, observer: Observer) -> Completed:
        profile = self._context.profile
        # Under a dispatch mode, a copy could end up in a compiled model's CUDA graph.
        is_guarded = plan.recompute and not plan.is_last_resort
        sees_edits = not is_guarded and (plan.eager or not profile.is_compiled)
        self._step.sync.look_for_collectives()
        had_cleared = self.rollback.has_run_hooks
        observer.look_midway()
        with observer.running(sees_edits=sees_edits):
            completed = self._run_whole(plan)
        effects = observer.effects()
        replaced = (e.change.old for e in effects if e.change and e.change.is_rebinding)
        passing = set(map(id, (*self.rollback.batch.arrays, *replaced)))
        lasting = (each for each in observer.snapshot.tensors if id(each) not in passing)
        self._step.note_trained([each for each in lasting if each.is_leaf and each.requires_grad])
        is_reading = self._step.runs_backward and profile.code.reads_gradients(self._forward_path)
        reads = [_READS_GRADIENT] * is_reading
        caveats = self.rollback.repeated(effects + reads * had_cleared) if self.count > 1 else []
        effects += reads
        if plan.eager and self.rollback.random.has_moved():
            caveats.append(_COMPILED_MASKS)
        if not is_guarded:
            profile.learn(observer, effects, self._copy_bytes(self._step.device))
        return completed._replace(caveats=tuple(caveats))

    def _run_split(self, plan: Plan, observer: Observer) -> Completed:
        context, step, gradient, whole = self._context, self._step, self._gradient, self.whole
        assert isinstance(whole, MicroBatch)

        def undo() -> None:
            if plan.is_last_resort:
                context.profile.learn_state(observer, observer.effects())
            observer.snapshot.restore()
            context.profile.flags.restore()

        with step.sync.alone(step.parameters()) as parameters, gradient.apart(parameters):
            passes = Passes(
                step, context.options, observer, parameters, is_last_resort=plan.is_last_resort
            )
            observer.tracer.on_output = lambda each: passes.note(caveat_of(output_effect(each)))
            completed = SplitRun(
                passes,
                gradient,
                context.profile.verdicts,
                whole,
                whole.within(plan.max_cost),
                plan,
                partial(self._around_forward, plan),
                nullcontext if context.offloader is None else context.offloader.watch,
                undo,
            ).run()
        if not step.runs_backward:
            return completed
        if (loss := step.loss(completed.output)) is not None:
            # It has no graph, but lets a hook do to it what it would do to a real loss.
            loss = loss.detach().requires_grad_().clone()
        scaled = self._run_hooks(loss)
        if any(version_of(t) or has_gradient_hook(t) for t in (loss, scaled) if t is not None):
            passes.note(_EDITED_LOSS)
        return completed._replace(loss=scaled, caveats=tuple(passes.caveats))

    def _skip(self, plan: Plan) -> Completed:
        self._step.sync.skip()
        if self._step.runs_backward:
            self._run_hooks(None)
        return Completed(plan, None, caveats=(_PARTLY_SKIPPED,) * bool(self._gradient.received))

    def _is_the_steps_own(self, error: BaseException, plan: Plan) -> bool:
        """Otherwise it may be a fallback's doing, and the next one gets its turn."""
        if not isinstance(error, Exception) or errors.can_retry(error):
            return False
        if self._step.sync.is_refusal(error):
            return False
        is_on_trial = plan.amp is not None and self._context.state.amp is None
        is_changed = plan.is_split or plan.recompute or plan.eager or is_on_trial
        return not is_changed or classify(error) is not None

    def _note_failure(
        self, plan: Plan, raised: BaseException, observer: Observer | None, usage: Usage | None
    ) -> Callable[[], Failure]:
        """Look at an error while its graph is alive. Call the result once it is out of scope."""
        step, gradient, output = self._step, self._gradient, self._output
        error, by_hand = raised, errors.is_raised_by_hand(raised) and errors.can_retry(raised)
        if isinstance(raised, _Abandoned):
            error, plan = (
                raised.error.with_traceback(raised.__traceback__),
                replace(plan, offload=False),
            )
        is_oom, in_backward = errors.can_retry(error), gradient.has_begun or output is not None
        obstacle = step.sync.interrupt(error, output, step.parameters(), gradient.ledger)
        is_final = step.unrepeatable or step.why_not_again()
        # A first failure is followed by another attempt, as a rule.
        if is_oom and (self.count > 1 or is_final or obstacle):
            self._context.on_memory_error(error)
        tensors, self._output = errors.graph_tensors(error), None
        stack = errors.detach_traceback(error)
        raised.__traceback__ = raised.__context__ = None
        reason, remedy = None if is_oom else f"the step raised {errors.describe(error)}", ""
        if isinstance(error, Refusal):
            reason, remedy = error.reason, error.remedy
            obstacle = reason if isinstance(error, Forbidden) else obstacle
        del output

        def clean_up() -> Failure:
            gradient.discard()
            undone = is_final or self.rollback.undo(observer, stack, by_hand=by_hand)
            if observer is not None:
                observer.close()
            errors.release_memory(
                step.device, collect=lambda: any(ref() is not None for ref in tensors)
            )
            kept = error if is_oom else None
            return Failure(
                plan, in_backward, kept, stack, reason, obstacle or undone, usage, remedy
            )

        return clean_up

    def commit(self, completed: Completed) -> None:
        """Put the gradient on the parameters, and run the loop's hooks after backward."""
        step, plan, self._output = self._step, completed.plan, None
        self._gradient.commit()
        if self._is_alone and step.runs_backward:
            if plan.skip and step.sync.is_reducing():
                self._gradient.fill_with_zeros()
            if plan.skip or completed.loss is not None:
                step.sync.reduce(step.parameters())
        if completed.loss is not None:
            step.after_backward(completed.loss)
