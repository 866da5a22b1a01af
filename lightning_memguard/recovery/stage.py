"""What is known about the steps of one stage: their usual batch, and what they change."""

from collections import deque
from dataclasses import dataclass

from lightning.pytorch import Trainer
from torch import nn

from lightning_memguard._compat.logs import running_sums
from lightning_memguard.recovery.batches.recorded import RecordedBatch
from lightning_memguard.recovery.borders import Borders
from lightning_memguard.recovery.reductions.outcomes import Rules
from lightning_memguard.recovery.rollback.changes import Changes
from lightning_memguard.recovery.rollback.modes import ModuleModes
from lightning_memguard.recovery.rollback.randomness import TorchRandomState
from lightning_memguard.recovery.rollback.snapshot import Snapshot
from lightning_memguard.recovery.rollback.tracked_modules import TrackedModule, tracked_modules

_FIRST_STEPS = 2


@dataclass
class Profile:
    """What a probe has found out about a step.

    Attributes:
        rules: How its values merge.
        coupling: Why its rows depend on each other, if they do.
        is_tested: Whether the rules were checked against rows that ran together.
        needs_grad: Whether the step fails without gradients.
        is_rough: Whether that check was made in half precision.
        norms: The layers that normalised by the batch at the time.
        origins: Where in the user's code the loss's reductions were made.
        error: Why the step cannot run on a part of its batch.
    """

    rules: Rules
    coupling: str | None = None
    is_tested: bool = False
    needs_grad: bool = False
    is_rough: bool = False
    norms: frozenset[nn.Module] = frozenset()
    origins: frozenset[int] | None = None
    error: str | None = None


class Stage:
    """Training, validation, test or prediction.

    Recording every module at every step would be slow. So the first steps of an epoch record them
    all, and the others only the LightningModule, metrics, norm layers and what was seen to change.

    Attributes:
        name: ``train``, ``validate``, ``test`` or ``predict``.
        logs: Where its loop collects what is logged.
        watched: The holders to record at each step, but for ``layers``.
        layers: Those of torch's own, which have only buffers.
        switches: The module's, as they were before the latest step.
        shapes: The cost and shape of the latest batches.
        copies_batch: Whether the step may edit its batch, so that a copy is needed.
        large: The names of the large tensors that the step changes.
        is_surveying: Whether this step records everything.
        is_random: Whether the step has been seen to draw from torch's generators.
        profile: What the last probe found.
        borders: What the checks between unlike pieces have found.
        splits: How many batches have left the ordinary path.
        next_probe: The count of those at which to probe again.
        extra_probes: How many more probes may be spent on values that have no rule.
        unrecorded: Why the batch or the module could not be recorded, if they could not.
        micro_batch: The rows of the last batch's largest piece, if it was split.
    """

    def __init__(self, name: str, trainer: Trainer) -> None:
        self.name, self.logs = name, running_sums(trainer)
        self.large: set[str] = set()
        self.profile: Profile | None = None
        self.borders = Borders()
        self.splits = self.next_probe = 0
        self.extra_probes = 8
        self.unrecorded: str | None = None
        self.micro_batch: int | None = None
        self._module = trainer.lightning_module
        self.switches = ModuleModes((), ())
        self._steps = 0
        self.is_surveying = self.copies_batch = True
        self.watched: list[TrackedModule] = []
        self.layers: list[TrackedModule] = []
        self._edits_batch = self.is_random = False
        self.shapes: deque[tuple[int, tuple[int, ...]]] = deque(maxlen=101)

    @property
    def is_coupled(self) -> bool:
        """Whether a split is known to change the result."""
        return self.profile is not None and self.profile.coupling is not None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the last batch's largest tensor."""
        return self.shapes[-1][1] if self.shapes else ()

    def survey_again(self) -> None:
        """Have the next step record everything, since the model may have changed."""
        self.is_surveying = True

    def survey(self) -> list[TrackedModule]:
        """List the modules and parameters anew, and return every holder."""
        holders = tracked_modules(self._module)
        modules = [holder.module for holder in holders]
        self.switches = ModuleModes(modules, list(self._module.parameters()))
        names = {holder.name for holder in self.watched + self.layers}
        self._watch_only([h for h in holders if h.always_changes or h.name in names])
        return holders

    def snapshot_all(self) -> Snapshot:
        """Record every module, as before each pass of a batch that is being recovered."""
        return Snapshot(tracked_modules(self._module), self.large, self.is_surveying)

    def learn(
        self, kept: RecordedBatch, snapshot: Snapshot, draws: TorchRandomState | None
    ) -> None:
        """Note what a step that succeeded has changed."""
        if not self._edits_batch and kept.was_edited(self._steps < _FIRST_STEPS):
            self.note_edit()
        if self.is_surveying:
            self.watch(snapshot.changes())
            self.is_random = self.is_random or (draws is not None and draws.has_moved())
            self._steps += 1
            self.is_surveying = self._steps < _FIRST_STEPS
            self.copies_batch = self._edits_batch or self.is_surveying

    def note_edit(self) -> None:
        """Copy every batch from now on, since the step has edited one."""
        self._edits_batch = self.copies_batch = True

    def watch(self, changes: Changes) -> list[str]:
        """Record these at every step from now on.

        Returns:
            The buffers among them that the step's first attempt changed beyond recall.
        """
        watched = {holder.name: holder for holder in self.watched + self.layers}
        missed = [
            name
            for name, change in changes.items()
            if change.role == "buffer"
            and not (change.can_undo and (self.is_surveying or change.holder.name in watched))
        ]
        for name, change in changes.items():
            watched[change.holder.name] = change.holder
            if change.how == "edit":
                self.large.add(name)
        self._watch_only(list(watched.values()))
        return missed

    def _watch_only(self, holders: list[TrackedModule]) -> None:
        self.watched = [holder for holder in holders if holder.role != "buffer"]
        self.layers = [holder for holder in holders if holder.role == "buffer"]

    def describe_shapes(self) -> str:
        """The last batch against the median, such as ``16 x 2048; the usual is 16 x 310``."""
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
