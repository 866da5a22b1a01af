"""Decides what is recorded before each step."""

from torch import Tensor, nn

from lightning_memguard.recovery.rollback.changes import Changes
from lightning_memguard.recovery.rollback.tracked_modules import TrackedModule, tracked_modules

_FIRST_SURVEYS = 2
# A larger copy of parameters, at each step, could be what makes a run fail.
_CHEAP_COPY_BYTES = 16 << 20


class Tracking:
    """Recording every module at every step would be slow. So only some steps are *surveys*.

    A survey records everything. The first two steps are surveys, and the first of each epoch. The
    others record the root module, metrics, norm layers, and whatever has been seen to change.

    Attributes:
        is_surveying: Whether the next step is a survey.
        edits_batch: Whether the step has been seen to edit its batch in place.
        draws_outside_torch: Whether to record Python's and NumPy's generators at every step.
        modules: Every module, as of the last survey.
        parameters: Every parameter, as of the last survey.
        watched: The modules to record at every step.
        large: The names of the large tensors that the step changes, which are copied too.
        recorded_parameters: Parameters that the step or its hooks change, copied at every step.
        unrecorded_parameters: The others that they change, too large to copy or trainable.
        changed_in_forward: The names of those that the step itself changes.
    """

    def __init__(self, root: nn.Module, *, is_strict: bool) -> None:
        self._root, self._surveys = root, 0
        self.is_surveying, self.edits_batch = True, False
        self.draws_outside_torch = is_strict
        self.modules: list[nn.Module] = []
        self.parameters: list[Tensor] = []
        self.watched: dict[str, TrackedModule] = {}
        self.large: set[str] = set()
        self.unrecorded_parameters: dict[str, nn.Parameter] = {}
        self.changed_in_forward: set[str] = set()
        self.recorded_parameters: dict[str, nn.Parameter] = {}
        self._all: dict[str, TrackedModule] = {}

    @property
    def copies_batch(self) -> bool:
        """Whether the step may edit its batch, so that a retry needs a copy."""
        return self.edits_batch or self._surveys < _FIRST_SURVEYS

    def list_modules(self) -> list[TrackedModule]:
        """Find every module and parameter anew, since the model may have changed."""
        found = tracked_modules(self._root)
        self._all = {module.name: module for module in found}
        self.modules = [module.module for module in found]
        self.parameters = list(self._root.parameters())
        self.watched = {m.name: m for m in found if m.always_changes or m.name in self.watched}
        return found

    def end_survey(self) -> None:
        """Count a survey that has run to its end."""
        self._surveys += 1
        self.is_surveying = self._surveys < _FIRST_SURVEYS

    def watch(self, changes: Changes) -> None:
        """Record these at every step from now on."""
        for name, change in changes.items():
            if change.owner in self._all:
                self.watched[change.owner] = self._all[change.owner]
            if change.how == "edit":
                self.large.add(name)

    def watch_parameters(self, changed: dict[str, nn.Parameter], *, in_forward: bool) -> None:
        """Record these at every step from now on, if that is cheap.

        A trainable one is never recorded: its optimizer's state may have changed with it.
        """
        if not changed:
            return
        known = {**self.recorded_parameters, **self.unrecorded_parameters, **changed}
        frozen = {name: p for name, p in known.items() if not p.requires_grad}
        is_cheap = sum(p.nbytes for p in frozen.values()) <= _CHEAP_COPY_BYTES
        self.recorded_parameters = frozen if is_cheap else {}
        self.unrecorded_parameters = {
            name: p for name, p in known.items() if name not in self.recorded_parameters
        }
        if in_forward:
            self.changed_in_forward |= changed.keys()
