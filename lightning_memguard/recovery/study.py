"""Decides when a step is probed while one of its batches is being recovered."""

from collections.abc import Sequence
from functools import partial

from lightning_memguard.recovery.batches.micro_batch import MicroBatch
from lightning_memguard.recovery.probe import norm_layers, probe, probe_losses, probe_piece
from lightning_memguard.recovery.reductions.forward_pass import StepFunction
from lightning_memguard.recovery.reductions.merging import Merge
from lightning_memguard.recovery.reductions.outcomes import LOSS, Outcome, Rules
from lightning_memguard.recovery.reductions.rules import Rule
from lightning_memguard.recovery.run import Run
from lightning_memguard.recovery.splitting import doubtful_layout
from lightning_memguard.recovery.stage import Profile, Stage

_PROBE_SPACING = 16


class Study:
    """What is found out about a step on one batch.

    Attributes:
        has_probed: Whether this batch has been probed.
        no_split: Why it must not be split.
    """

    def __init__(self, run: Run, stage: Stage, step: StepFunction) -> None:
        self._run, self._stage, self._step = run, stage, step
        self.has_probed = False
        self.no_split: str | None = None

    @property
    def profile(self) -> Profile:
        """What is known of the step."""
        return self._stage.profile or Profile(Rules())

    def update(self, batch: MicroBatch, *, again: bool = False) -> None:
        """Probe the step at its first split, and ever more rarely after that."""
        stage = self._stage
        again = again or self.profile.norms != norm_layers(self._run.module).keys()
        is_due = again or stage.splits >= stage.next_probe
        if is_due and not self.has_probed and self.no_split is None:
            self.has_probed = True
            found = probe(self._run, stage, batch, self._step)
            # Rows without targets say nothing against what others have shown.
            is_mute = self.profile.is_tested and not (again or found.is_tested or found.coupling)
            # A step that could be split before has an error of its own, which a piece will raise.
            if stage.profile is None or stage.profile.error or not (found.error or is_mute):
                stage.profile = found
            stage.next_probe = stage.splits * (_PROBE_SPACING if self._is_proven() else 2)
        self.no_split = self.no_split or self.profile.error
        if self.no_split is None and self.profile.coupling:
            self.no_split = doubtful_layout(self._run, batch, self.profile.coupling)

    def learn_more(
        self, join: Merge, pieces: Sequence[MicroBatch], outcomes: Sequence[Outcome]
    ) -> bool:
        """A count that was zero on the probe's rows has no rule, so probe where it is not."""
        telling = set(map(id, join.guessed.values()))
        pairs = zip(pieces, outcomes, strict=True)
        piece = next((p for p, o in pairs if id(o) in telling and len(p.split(2)) > 1), None)
        if piece is None or not self._stage.extra_probes:
            return False
        self._stage.extra_probes -= 1
        if (found := probe_piece(self._run, self._stage, piece, self._step)) is not None:
            self.profile.rules.adopt(found.rules)
        return found is not None

    def check_borders(
        self,
        rule: Rule,
        batch: MicroBatch,
        pieces: Sequence[MicroBatch],
        outcomes: Sequence[Outcome],
    ) -> bool | None:
        """Whether the loss's rule holds between unlike pieces. ``None`` if that is unknown."""
        losses = [(p, loss) for p, o in zip(pieces, outcomes, strict=True) if (loss := o.loss)]
        run_together = partial(probe_losses, self._run, self._stage, self._step)
        return self._stage.borders.check(rule, batch, losses, run_together)

    def _is_proven(self) -> bool:
        rule = self.profile.rules.by_path.get(LOSS)
        knows_loss = rule is not None and rule.kind != "rows"
        return self.profile.is_tested and (knows_loss or self._stage.name != "train")
