"""Shows recovery while a run goes on: a sign in the progress bar, and a line on a big change."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_memguard._compat.patch import Patch
from lightning_memguard._compat.steps import logged_step
from lightning_memguard.reporting.console import show_line
from lightning_memguard.reporting.tally import STAGE_NAMES, LoaderTally, RecoveryTally, StepRecord

_SIGN_KEY = "oom"
# The sign outlasts its step, or nobody would see it.
_SIGN_STEPS = 10
_WORSE_FACTOR = 4
_STEPS_IN_A_ROW = 20
_WELL_STEPS = 50
# By stage: the Trainer's attribute for its loaders, and the progress bars' prefix.
_NAMES = {
    "train": ("train_dataloader", "train"),
    "validate": ("val_dataloaders", "val"),
    "test": ("test_dataloaders", "test"),
    "predict": ("predict_dataloaders", "predict"),
}


@dataclass
class _Episode:
    """The steps of one stage since it was last well."""

    micro_batches: int
    sign: str = ""
    recovered_in_a_row: int = 0
    routine_in_a_row: int = 0
    is_lasting: bool = False


def follow_recovery(trainer: Trainer, tally: RecoveryTally, *, verbose: bool) -> None:
    """Show what the tally counts, and give it the loaders' settings. A new Trainer clears it."""
    current = getattr(tally.on_recovered, "__self__", None)
    if not isinstance(current, _Progress) or current._trainer() is not trainer:
        tally.clear()
        tally.on_recovered = _Progress(trainer, tally, verbose=verbose)._recovered


class _Progress:
    def __init__(self, trainer: Trainer, tally: RecoveryTally, *, verbose: bool) -> None:
        self._trainer, self._tally, self._verbose = weakref.ref(trainer), tally, verbose
        self._episodes: dict[str, _Episode] = {}
        self._ended_episodes: dict[str, int] = {}
        # Weak, since it leads to the bar, and so to the Trainer and the model.
        self._patch: weakref.ref[Patch] | None = None

    def _recovered(self, step: StepRecord, loader: LoaderTally) -> None:
        if (trainer := self._trainer()) is None:
            return
        loader.batch_size = _batch_size(trainer, step)
        if step.stage == "train" and trainer.lightning_module.automatic_optimization:
            loader.accumulation = trainer.accumulate_grad_batches
        if not self._verbose:
            return
        stage, name, parts = step.stage, STAGE_NAMES[step.stage], step.micro_batches
        if stage not in self._episodes and stage in self._ended_episodes:
            self._print(trainer, f"{name} steps need recovery again.")
        episode = self._episodes.setdefault(stage, _Episode(parts))
        episode.routine_in_a_row = 0
        episode.recovered_in_a_row += 1
        if parts >= _WORSE_FACTOR * episode.micro_batches:
            before = f"{episode.micro_batches} were enough before"
            before = before if episode.micro_batches > 1 else "it ran whole before"
            self._print(trainer, f"a {name} step now needs {parts} micro-batches; {before}.")
            episode.micro_batches = parts
        elif episode.recovered_in_a_row >= _STEPS_IN_A_ROW and not episode.is_lasting:
            self._print(trainer, f"the last {_STEPS_IN_A_ROW} {name} steps all needed recovery.")
            episode.is_lasting = True
        words = (f"split x{parts}" if each == "split" else each for each in sorted(step.methods))
        self._set_sign(trainer, stage, "+".join(words))
        self._tally.on_routine = self._routine

    def _routine(self, stage: str) -> None:
        if (episode := self._episodes.get(stage)) is None or (trainer := self._trainer()) is None:
            return
        episode.recovered_in_a_row = 0
        episode.routine_in_a_row += 1
        if episode.routine_in_a_row == _SIGN_STEPS:
            self._set_sign(trainer, stage, "")
        # The wait doubles, so that rare long batches do not print two lines each.
        ended = self._ended_episodes.get(stage, 0)
        if episode.routine_in_a_row >= (steps := _WELL_STEPS << ended):
            self._print(trainer, f"the last {steps} {STAGE_NAMES[stage]} steps needed no recovery.")
            self._ended_episodes[stage] = ended + 1
            del self._episodes[stage]
            if not self._episodes:
                self._tally.on_routine = None

    def _print(self, trainer: Trainer, text: str) -> None:
        show_line(trainer, f"step {logged_step(trainer)}: {text}", "yellow")

    def _set_sign(self, trainer: Trainer, stage: str, sign: str) -> None:
        self._episodes[stage].sign = sign
        if (bar := trainer.progress_bar_callback) is None:
            return
        if stage != "train":
            _label_evaluation_bar(bar, _NAMES[stage][1], sign)
        elif sign and self._patch is None:
            # Not `self.log`, which would add to the user's metrics.
            self._patch = weakref.ref(Patch(bar, "get_metrics", self._add_sign))
        elif not sign and self._patch is not None and (patch := self._patch()):
            patch.remove()
            self._patch = None

    def _add_sign(self, get_metrics: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        metrics = get_metrics(*args, **kwargs)
        # The bar may have gone on to another Trainer.
        is_ours = any(each is self._trainer() for each in (*args, *kwargs.values()))
        return {_SIGN_KEY: self._episodes["train"].sign, **metrics} if is_ours else metrics


def _label_evaluation_bar(bar: Any, prefix: str, sign: str) -> None:
    """Lightning shows no metrics in these bars."""
    label = f"{_SIGN_KEY}={sign}" if sign else ""
    # A custom bar has other attributes, and tqdm's raise TypeError when they are not drawn.
    with contextlib.suppress(AttributeError, TypeError):
        if hasattr(bar, f"{prefix}_progress_bar_id"):
            task_id = getattr(bar, f"{prefix}_progress_bar_id")
            for task in (task for task in bar.progress.tasks if task.id == task_id):
                title = task.description.partition(f" {_SIGN_KEY}=")[0]
                bar.progress.update(task_id, description=f"{title} {label}".rstrip())
        else:
            getattr(bar, f"{prefix}_progress_bar").set_postfix_str(label, refresh=False)


def _batch_size(trainer: Trainer, step: StepRecord) -> int:
    """The loader's, or 0 if it has a batch sampler or a step takes several loaders' batches."""
    loaders = getattr(trainer, _NAMES[step.stage][0])
    if step.stage != "train" and isinstance(loaders, list | tuple | dict):
        each = list(loaders.values() if isinstance(loaders, dict) else loaders)
        loaders = each[step.loader] if step.loader < len(each) else None
    size = getattr(loaders, "batch_size", None)
    return size if isinstance(size, int) else 0
