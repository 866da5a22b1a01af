"""Shows recovery while a run goes on: a sign in the progress bar, and a line on a big change."""

import contextlib
import weakref
from collections import Counter
from typing import Any

from lightning.pytorch import Trainer

from lightning_memguard._compat.steps import logged_step
from lightning_memguard.reporting.console import show_line
from lightning_memguard.reporting.tally import STAGE_NAMES, RecoveryTally, StepRecord

_WORSE_FACTOR = 4
# Steps in a row: recovered until that is printed, and routine until the sign goes, or all is well.
_LASTING_STEPS, _SIGN_STEPS, _WELL_STEPS = 20, 10, 50


def follow_recovery(trainer: Trainer, tally: RecoveryTally, *, verbose: bool) -> None:
    """Show what the tally counts, and give it the loaders' settings. A new Trainer clears it."""
    if not isinstance(tally.on_step, _Progress) or tally.on_step.trainer() is not trainer:
        vars(tally).update(vars(RecoveryTally()), on_step=_Progress(trainer, tally, verbose))


class _Progress:
    def __init__(self, trainer: Trainer, tally: RecoveryTally, verbose: bool) -> None:
        self.trainer, self._tally, self._verbose = weakref.ref(trainer), tally, verbose
        # By stage, from a recovered step until it is well again: the micro-batches last printed.
        self._micro_batches: dict[str, int] = {}
        self._lasting: set[str] = set()
        self._recovered_in_a_row: Counter[str] = Counter()
        self._routine_in_a_row: Counter[str] = Counter()
        self._times_well: Counter[str] = Counter()

    def __call__(self, step: StepRecord) -> None:
        if (trainer := self.trainer()) is None:
            return
        if step.methods:
            loader = self._tally.loader(step.stage, step.loader)
            loader.batch_size = _batch_size(trainer, step)
            if step.stage == "train" and trainer.lightning_module.automatic_optimization:
                loader.accumulation = trainer.accumulate_grad_batches
            if self._verbose:
                self._recovered(trainer, step)
        elif step.stage in self._micro_batches:
            self._routine(trainer, step.stage)

    def _recovered(self, trainer: Trainer, step: StepRecord) -> None:
        stage, name, parts = step.stage, STAGE_NAMES[step.stage], step.micro_batches
        if stage not in self._micro_batches and self._times_well[stage]:
            _print(trainer, f"{name} steps need recovery again.")
        self._routine_in_a_row[stage] = 0
        self._recovered_in_a_row[stage] += 1
        if parts >= _WORSE_FACTOR * (enough := self._micro_batches.setdefault(stage, parts)):
            before = f"{enough} were enough" if enough > 1 else "it ran whole"
            _print(trainer, f"a {name} step now needs {parts} micro-batches; {before} before.")
            self._micro_batches[stage] = parts
        elif self._recovered_in_a_row[stage] >= _LASTING_STEPS and stage not in self._lasting:
            _print(trainer, f"the last {_LASTING_STEPS} {name} steps all needed recovery.")
            self._lasting.add(stage)
        words = (f"split x{parts}" if each == "split" else each for each in sorted(step.methods))
        _set_sign(trainer.progress_bar_callback, stage, f" oom={'+'.join(words)}")

    def _routine(self, trainer: Trainer, stage: str) -> None:
        self._recovered_in_a_row[stage] = 0
        self._routine_in_a_row[stage] = steps = self._routine_in_a_row[stage] + 1
        if steps == _SIGN_STEPS:
            _set_sign(trainer.progress_bar_callback, stage, "")
        # The wait doubles, so that rare long batches do not print two lines each.
        if steps == _WELL_STEPS << self._times_well[stage]:
            _print(trainer, f"the last {steps} {STAGE_NAMES[stage]} steps needed no recovery.")
            self._times_well[stage] += 1
            self._lasting.discard(stage)
            del self._micro_batches[stage]


def _set_sign(bar: Any, stage: str, sign: str) -> None:
    """Put the sign in the bar's title: `self.log` would add it to the user's metrics."""
    name = f"{stage.replace('validate', 'val')}_progress_bar"
    # There may be no bar, or a custom one. tqdm's raise TypeError when they are not drawn.
    with contextlib.suppress(AttributeError, TypeError):
        if hasattr(bar, f"{name}_id"):  # Rich's.
            for task in bar.progress.tasks:
                if task.id == getattr(bar, f"{name}_id"):
                    task.description = task.description.partition(" oom=")[0] + sign
        else:
            title = getattr(bar, name).desc.removesuffix(": ").partition(" oom=")[0]
            getattr(bar, name).set_description(title + sign, refresh=False)


def _print(trainer: Trainer, text: str) -> None:
    show_line(trainer, logged_step(trainer), text)


def _batch_size(trainer: Trainer, step: StepRecord) -> int:
    """The loader's, or 0 if it has a batch sampler or a step takes several loaders' batches."""
    loaders = trainer.train_dataloader
    if step.stage != "train":
        loaders = getattr(trainer, f"{step.stage.replace('validate', 'val')}_dataloaders")
        if isinstance(loaders, list | tuple | dict):
            each = list(loaders.values() if isinstance(loaders, dict) else loaders)
            loaders = each[step.loader] if step.loader < len(each) else None
    size = getattr(loaders, "batch_size", None)
    return size if isinstance(size, int) else 0
