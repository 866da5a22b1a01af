"""Saves a batch's starting point, and returns to it after a failed attempt."""

import math
from collections.abc import Collection, Sequence
from traceback import StackSummary
from typing import Any

import torch
from torch import nn

from lightning_memguard._compat.modules import is_uninitialised
from lightning_memguard.recovery.batch import SavedBatch
from lightning_memguard.recovery.gradients.ledgers import GradientMarks
from lightning_memguard.recovery.profile import BATCH, StepProfile
from lightning_memguard.recovery.result import Caveat, Level
from lightning_memguard.recovery.step import Step
from lightning_memguard.snapshot.known_state import KnownState, is_model_state
from lightning_memguard.snapshot.observer import Observer, SideEffect
from lightning_memguard.snapshot.randomness import RandomState, has_cudnn_dropout
from lightning_memguard.snapshot.values import CONTAINERS

_RUN_ONCE = "OOMRecovery(offload='always') recovers without running a step twice."
_CUDNN_MASKS = Caveat(Level.DROPOUT, "cuDNN's recurrent layers have drawn new dropout masks")
_AFTER_LAZY_LAYER = Caveat(Level.OTHER_DRAWS, "a lazy layer drew its weights in a failed attempt")
_AFTER_HOOK = Caveat(
    Level.UNVERIFIED, "a hook before backward had changed the model when the step ran again"
)


class Rollback:
    """Making one is all that a healthy step pays for, so it saves only what is known to change.

    What an attempt changes beyond that is undone if an observer has seen it, and named otherwise.

    Attributes:
        has_new_modes: Whether modules' modes or parameters' ``requires_grad`` have changed.
        has_run_hooks: Whether the loop's hooks before backward have run for this batch.
    """

    has_run_hooks = False
    _gradients: GradientMarks | None = None
    _after_hooks: tuple[KnownState, RandomState] | None = None
    # What observed attempts have left behind, and the line at which one failed unobserved.
    _left: frozenset[str] = frozenset()
    _unobserved_line: float | None = None
    _restored: Collection[object] = ()
    _reseeds_cudnn = _has_initialised = False

    def __init__(self, step: Step, profile: StepProfile, batch: Any) -> None:
        self._step, self._profile = step, profile
        self.batch = SavedBatch(batch, profile.batch_copy_bytes)
        self.has_new_modes = profile.save_modes()
        self.random = RandomState(step.device, only_torch=True)
        self._grad_mode = torch.is_grad_enabled()
        profile.known.save()
        if not step.runs_backward and step.keeps_gradients():
            self._gradients = GradientMarks(step.parameters())

    def undo(self, observer: Observer | None, stack: StackSummary, *, by_hand: bool) -> str | None:
        """Undo a failed attempt. Returns why that is impossible, if it is.

        After an error that was raised ``by_hand``, only the model's own state is put back: a flag
        or a counter elsewhere may decide whether the step raises again.
        """
        step, profile, known = self._step, self._profile, self._profile.known
        effects = observer.effects() if observer is not None else []
        undone = [
            effect
            for effect in effects
            if effect.change is not None and effect.change.undo is not None
            if not by_hand
            or is_model_state(effect.change)
            or known.covers(effect.change, by_hand=True)
        ]
        if self.has_run_hooks and step.backward_hook is not None and self._after_hooks is None:
            # The hooks do not run again, so what they have done must be put back later.
            known.learn(e.change for e in undone if e.change and e.change.name != BATCH)
            undone = [e for e in undone if e.change and known.covers(e.change, by_hand=False)]
            self._after_hooks = known.saved_copy(), RandomState(step.device, only_torch=True)
        for effect in undone:
            effect.change.undo()  # type: ignore[union-attr, misc]
        restored = known.restore(by_hand=by_hand)
        profile.flags.restore()
        torch.set_grad_enabled(self._grad_mode)
        step.logs.roll_back()
        self._reseeds_cudnn |= self.random.has_moved()
        layers = [e.change.old for e in effects if e.change and e.kind == "unsaved"]
        if any(isinstance(each, nn.Module) and not is_uninitialised(each) for each in layers):
            # A lazy layer keeps its weights, so its draws must not be made again.
            self.random, self._has_initialised = RandomState(step.device, only_torch=True), True
        self.random.restore()
        if observer is None:
            frames = (each for each in stack if profile.code.is_users(each.filename))
            line = next((each.lineno for each in frames if each.name.endswith("_step")), None)
            self._unobserved_line, self._restored = line or math.inf, restored
        done = set(map(id, undone))
        left = [
            e for e in effects if id(e) not in done and not (e.change and e.change.key in restored)
        ]
        self._left |= {effect.words for effect in left}
        is_batch_left = any(effect.change and effect.change.name == BATCH for effect in left)
        if not self.batch.restore(has_old_values=bool(undone) and not is_batch_left):
            return "the step had edited its batch in place, and no copy was kept; edit a clone"
        if self._gradients is not None and not self._gradients.restore():
            return "the step had already added to the gradients of earlier batches"
        return None

    def redo_hooks(self) -> None:
        """Where the hooks would run again: put back the state that they left the first time."""
        if self._after_hooks is not None:
            for saved in self._after_hooks:
                saved.restore()

    def repeated(self, effects: Sequence[SideEffect]) -> list[Caveat]:
        """Which effects of the attempt that has ended may also remain from a failed one."""
        caveats = []
        for effect in effects:
            change, line = effect.change, self._unobserved_line
            if effect.kind == "unsaved" and change and isinstance(change.old, torch.Tensor):
                continue  # Had the failed attempt freed its graph, this one would have raised.
            is_unsaved = line is not None and (effect.step_line or 0) <= line
            if is_unsaved and change is not None:
                is_unsaved = change.name != BATCH and change.key not in self._restored
            if is_unsaved or effect.words in self._left:
                is_record = change is None or isinstance(change.old, CONTAINERS)
                level = Level.REPEATED_EFFECT if is_record else Level.UNVERIFIED
                level = Level.OTHER_DRAWS if effect.kind == "draw" else level
                reason = f"the step {effect.words}, and may have done so in the failed attempt too"
                caveats.append(Caveat(level, reason, _RUN_ONCE))
        step = self._step
        # Setting the generator reseeds it, also for the training that follows a validation.
        if has_cudnn_dropout(step.module, in_any_mode=self._reseeds_cudnn and step.is_fitting):
            caveats.append(_CUDNN_MASKS)
        if self._has_initialised and self.random.has_moved():
            caveats.append(_AFTER_LAZY_LAYER)
        if self._after_hooks is not None and not self._profile.known.is_complete:
            caveats.append(_AFTER_HOOK)
        return caveats
