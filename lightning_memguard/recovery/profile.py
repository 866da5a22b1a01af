"""What recovery has found out about one step, over the batches so far."""

from collections import deque
from collections.abc import Sequence

from torch import nn

from lightning_memguard._compat.modules import is_compiled
from lightning_memguard.recovery.result import Caveat, Completed, Level, Refusal
from lightning_memguard.recovery.splitting.passes import caveat_of
from lightning_memguard.recovery.splitting.split import Verdicts
from lightning_memguard.snapshot.known_state import KnownState, ModeFlags
from lightning_memguard.snapshot.observer import Observer, SideEffect
from lightning_memguard.snapshot.user_code import UserCode

# The name under which a snapshot has the batch's tensors.
BATCH = "its batch"
NOT_YET_SEEN = "the step had not yet been seen to be free of side effects"
_LONGEST_WAIT = 1024
_TIMINGS_KEPT = 16


class StepProfile:
    """The engine and the attempts write it. Fallbacks only read it.

    Attributes:
        known: The state that is saved before each batch.
        effects: The side effects of the latest observed run, without their objects.
        harmless: The user's instructions that have run with no side effect but on metrics and on
            norm layers' statistics. Only these may run twice, or on a part of the batch.
        has_unseen_code: Whether the step has a branch that no observed run has taken.
        must_run_once: Whether the step has been seen to do what a healthy run cannot save.
        batch_copy_bytes: The largest batch to copy beforehand. Zero unless the step edits it.
        sets_layers: Whether the step assigns to a submodule, if only for a moment.
        refusal: Why the latest split was refused.
        has_split: Whether the latest batch that did not fit ran as micro-batches.
        is_inexact: Whether the latest split of the last resort has changed the result.
        why_no_recompute: Why activation checkpointing has failed in this epoch.
        usual_seconds: The time that a batch takes for each element, with enough memory.
        seconds: The latest such timings of other plans, by ``Plan.key``.
        shapes: The cost and the largest tensor's shape of the latest batches.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.code, self.known, self.verdicts = UserCode(module), KnownState(), Verdicts()
        self.batch_copy_bytes = 0.0
        self.effects: Sequence[SideEffect] = ()
        self.harmless: set[int] = set()
        self.must_run_once = self.sets_layers = self.is_inexact = self.has_split = False
        self.refusal: Refusal | None = None
        self._refusals = self._wait = 0
        self._modes: list[bool] = []
        self._reached: set[int] = set()
        self.has_unseen_code = False
        self.usual_seconds: float | None = None
        self.seconds: dict[str, deque[float]] = {}
        self.shapes: deque[tuple[int, tuple[int, ...]]] = deque(maxlen=101)
        self.new_epoch()

    def new_epoch(self) -> None:
        """Look at the model anew, since it may have changed."""
        self.flags, self.is_compiled = ModeFlags(self._module), is_compiled(self._module)
        self.why_no_recompute: str | None = None

    def save_modes(self) -> bool:
        """Returns whether they have changed. An unfrozen layer may have effects of its own."""
        before, self._modes = self._modes, self.flags.save()
        if before == self._modes:
            return False
        self.harmless, self.verdicts = set(), Verdicts()
        return True

    def learn(self, observer: Observer, effects: Sequence[SideEffect], copy_bytes: float) -> None:
        """Take in a whole run that has ended."""
        self.learn_state(observer, effects)
        path, known = observer.tracer.path, self.known
        self._reached |= path
        # An attribute may be set and set back, and a branch that has not run may do anything.
        names = self.code.assigned, self.code.names(self.code.named.keys() - path)
        known.learn(observer.snapshot.named(*names), is_seen=False)
        self.has_unseen_code = not self.code.named.keys() <= self._reached
        if any(effect.change and effect.change.name == BATCH for effect in effects):
            self.batch_copy_bytes = copy_bytes
        self.must_run_once |= not known.is_complete or not all(
            effect.change and known.covers(effect.change, by_hand=False) for effect in effects
        )
        self.effects = [effect._replace(change=None) for effect in effects]
        if observer.tracer.is_complete and are_harmless(effects) and not path <= self.harmless:
            self.harmless |= path
            self._refusals = self._wait = 0

    def learn_state(self, observer: Observer, effects: Sequence[SideEffect]) -> None:
        """Save from now on what a pass has changed."""
        changes = [each.change for each in effects if each.change and each.kind != "unsaved"]
        self.known.learn(change for change in changes if change.name != BATCH)
        self.known.learn(observer.temporary_changes())
        self.known.learn(assigned := observer.assignments.values())
        self.sets_layers |= any(c.is_on_submodule and c.owner == "module" for c in assigned)

    @property
    def obstacle_to_splitting(self) -> Caveat | None:
        """For the first side effect of the latest observed run, unless it is a metric's update."""
        return next((caveat_of(each) for each in self.effects if each.kind != "metric"), None)

    @property
    def why_whole(self) -> str:
        """Why the latest batch was not split."""
        found = self.obstacle_to_splitting or self.refusal
        return found.reason if found else NOT_YET_SEEN

    @property
    def may_split(self) -> bool:
        """Whether micro-batches are worth a try."""
        return bool(self.harmless) and not self._wait and not self.obstacle_to_splitting

    @property
    def is_unsplittable(self) -> bool:
        """Whether splits have been refused, and not for one batch alone."""
        return self._refusals > 1 or self.obstacle_to_splitting is not None

    def count_down(self) -> bool:
        """For a batch that does not fit: whether it is time to try a split, or to look again."""
        self._wait -= (is_waiting := self._wait > 0)
        return not is_waiting

    def note_refusal(self, refusal: Refusal) -> None:
        """The cause may be in this batch alone, so try again, ever more rarely."""
        self.refusal = refusal
        self._wait = min(4**self._refusals - 1, _LONGEST_WAIT)
        self._refusals += 1

    def note_result(self, completed: Completed, seconds: float) -> None:
        """Take in a batch that has needed a fallback, and its time for each element."""
        plan = completed.plan
        self.has_split = plan.is_split
        if not plan.is_split:
            self.seconds.setdefault(plan.key, deque(maxlen=_TIMINGS_KEPT)).append(seconds)
        elif plan.is_last_resort:
            self.is_inexact = any(
                each.level >= Level.BATCH_STATISTICS for each in completed.caveats
            )
        else:
            self._refusals = self._wait = 0

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the latest batch's largest tensor."""
        return self.shapes[-1][1] if self.shapes else ()

    def describe_shapes(self) -> str:
        """The latest batch against the median, such as ``16 x 2048; the usual is 16 x 310``."""
        if not self.shape:
            return ""
        *earlier, (_, shape) = self.shapes
        text = " x ".join(map(str, shape))
        if not earlier:
            return f"a batch of {text}"
        usual = sorted(earlier)[len(earlier) // 2][1]
        if usual == shape:
            return f"a batch of {text}, as usual"
        return f"a batch of {text}; the usual is {' x '.join(map(str, usual))}"


def are_harmless(effects: Sequence[SideEffect]) -> bool:
    """Whether only metrics and norm layers' statistics have changed."""
    return all(effect.kind in ("metric", "statistics") for effect in effects)
