"""The one callback that bundles the others."""

import contextlib
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_memguard.callbacks import base
from lightning_memguard.callbacks.base import BUNDLE_VERSION, GuardCallback, guards_of
from lightning_memguard.callbacks.event_relay import EventRelay
from lightning_memguard.callbacks.host_guard import HostGuard
from lightning_memguard.callbacks.leak_detector import LeakDetector
from lightning_memguard.callbacks.memory_monitor import MemoryMonitor
from lightning_memguard.callbacks.oom_recovery import OOMRecovery
from lightning_memguard.callbacks.stall_watchdog import StallWatchdog
from lightning_memguard.events import Event
from lightning_memguard.options import check_choice
from lightning_memguard.reporting.console import show
from lightning_memguard.reporting.run_files import FINISHED, describe_ending
from lightning_memguard.reporting.summary import RankFacts, imbalance, summary
from lightning_memguard.user_text import headline

if TYPE_CHECKING:
    import pandas as pd

Member = TypeVar("Member", bound=GuardCallback)
_HOOKS = [name for name in dir(Callback) if name.startswith("on_")]
_EVERY_STEP = [n for n in _HOOKS if "_batch_" in n or n.startswith(("on_before_", "on_after_"))]


class MemGuard(GuardCallback):
    """Logs memory, retries out-of-memory steps, names leaks and explains hangs.

    Each member is ``True`` for its defaults, ``False`` for off, or a configured instance.
    A Trainer takes only one ``OOMRecovery``, alone or as a member.

    Args:
        monitor: Samples memory for the loggers, ``history()`` and the run files.
        recovery: Retries a step that runs out of memory.
        leaks: Finds lasting growth and names its holder.
        host: Acts before the kernel kills the job.
        stall: Says where a run is stuck.
        summary: Whether to print a few lines when the run ends.
        on_event: Gets each ``Event`` at once, on its rank and in its thread, so use no collective.
            Its error ends the run when the batch ends, or is added to that of a failing run.
            Under ``ddp_spawn`` give a module-level function: a lambda does not pickle.
        verbose: With ``False``, nothing is printed or put in the progress bar, only recorded.

    Example::

        guard = MemGuard(recovery=OOMRecovery(amp=False), stall=False)
        Trainer(callbacks=[guard]).fit(model)
        guard.report()
    """

    state_key = base.BUNDLE_KEY  # No property, since Lightning reads it before every hook.
    _keeps_all_events = True
    _for_parent = ("_events", "_ranks", "_ending", "_summarised")

    def __init__(
        self,
        *,
        monitor: bool | MemoryMonitor = True,
        recovery: bool | OOMRecovery = True,
        leaks: bool | LeakDetector = True,
        host: bool | HostGuard = True,
        stall: bool | StallWatchdog = True,
        summary: bool = True,
        on_event: Callable[[Event], object] | None = None,
        verbose: bool = True,
    ) -> None:
        check_choice("summary", summary, True, False)
        check_choice("verbose", verbose, True, False)
        if on_event is not None and not callable(on_event):
            raise ValueError(f"on_event must be None or a function of an Event; got {on_event!r}")
        super().__init__()
        self._relay = None if on_event is None else EventRelay(on_event)
        members = [
            # First in and last out, so that its files get every event.
            used_monitor := _member("monitor", monitor, MemoryMonitor),
            _member("recovery", recovery, OOMRecovery),
            _member("leaks", leaks, LeakDetector),
            _member("host", host, HostGuard),
            _member("stall", stall, StallWatchdog),
            self._relay,
        ]
        self._bundled = [member for member in members if member is not None]
        self._monitor = used_monitor or MemoryMonitor()  # One that gets no hooks stays empty.
        self._routes: dict[str, list[GuardCallback]] = {}
        self._route(*_HOOKS)
        self._verbose, self._prints_summary = verbose, summary and verbose
        self._stage: str | None = None
        self._ending: str | None = None
        self._ranks: dict[int, RankFacts] = {}
        self._summarised: object = None

    def history(self) -> "pd.DataFrame":
        """This rank's samples, a row each. Empty with ``monitor=False``."""
        return self._monitor.history()

    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the run as one self-contained HTML page, and return its path.

        Args:
            path: The file to write. By default ``report.html`` beside the run files, or without
                them ``memguard-report.html`` in the working directory.
        """
        from lightning_memguard.reporting.page import live_run, write_report

        endings: dict[int, str | None] = dict.fromkeys(self._ranks, self._ending)
        run = live_run(self.history(), self.events, endings, self._monitor._folder)
        return write_report(run, path, self._ranks)

    @override
    def state_dict(self) -> dict[str, Any]:
        states = {each.state_key: state for each in self._bundled if (state := each.state_dict())}
        return {"version": BUNDLE_VERSION, "members": states}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (version := state_dict.get("version")) != BUNDLE_VERSION:
            problem = f"This release cannot read MemGuard's state of version {version!r}."
            warnings.warn(f"{problem} The run resumes with no fallback switched on.", stacklevel=1)
            return
        for member in self._bundled:
            member._load_from(state_dict["members"])

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if sum(isinstance(guard, OOMRecovery) for guard in guards_of(trainer)) > 1:
            raise ValueError(
                "This Trainer has more than one OOMRecovery, and MemGuard includes one. Pass yours "
                "as MemGuard(recovery=OOMRecovery(...)), or use MemGuard(recovery=False)."
            )
        self._stage, self._ending = getattr(stage, "value", stage), None
        super().setup(trainer, pl_module, stage)
        for member in self._bundled:
            member.setup(trainer, pl_module, stage=stage)
        self._route(*_HOOKS)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        last = self._bundled.count(self._monitor)
        self._clean_up(self._bundled[last:], "teardown", trainer, pl_module, stage)
        ranks = self._gather(trainer, self._facts(trainer))
        if warning := imbalance(ranks):
            self._emit(trainer, "rank_imbalance", warning)
        self._clean_up(self._bundled[:last], "teardown", trainer, pl_module, stage)
        self._close(trainer, ranks, None)

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._clean_up(self._bundled, "on_exception", trainer, pl_module, exception)
        self._close(trainer, {}, exception)

    @override
    def _route(self, *hooks: str) -> None:
        """Find the members that have these hooks. A member switches one off with ``None``."""
        for name in hooks:
            self._routes[name] = [m for m in self._bundled if _overrides(m, Callback, name)]
            if vars(self).get(name, True) is None:
                delattr(self, name)
            # Lightning then skips the hook, whose bookkeeping costs more than most hooks do.
            if name in _EVERY_STEP and not (self._routes[name] or _overrides(self, MemGuard, name)):
                setattr(self, name, None)

    def _clean_up(
        self, members: Sequence[GuardCallback], hook: str, trainer: Trainer, *args: Any
    ) -> None:
        """Close members, the last first. One that fails stops no other, and hides no error."""
        for member in reversed(members):
            try:
                getattr(member, hook)(trainer, *args)
            except Exception as error:
                name = f"{type(member).__name__}.{hook}"
                self._emit(trainer, "notice", f"{name} failed: {headline(error)}")

    def _facts(self, trainer: Trainer) -> RankFacts:
        peaks: dict[str, float] = {}
        for guard in guards_of(trainer):
            # The summary needs these as they are now. The monitor reports a gauge that fails.
            with contextlib.suppress(Exception):
                gauges = guard._gauges()
                peaks |= {k: gauges[k] for k in ("recoveries_count", "amp_flag") if gauges.get(k)}
            if isinstance(guard, MemoryMonitor):
                peaks = guard._history.peaks() | peaks
        return RankFacts(peaks, self._events.counts(trainer.global_rank), base.tally_of(trainer))

    def _close(
        self, trainer: Trainer, ranks: dict[int, RankFacts], error: BaseException | None
    ) -> None:
        stage, self._stage, self._ending = self._stage, None, describe_ending(error)
        if stage is None:
            return  # Set-up never ran here: this is the parent under ddp_spawn, and knows nothing.
        ranks = {**ranks, trainer.global_rank: self._facts(trainer)}
        for guard in self._with_originals():
            guard._ranks, guard._ending = ranks, self._ending
        counts = [facts.counts for facts in ranks.values()]
        if error is not None:
            is_wanted, ending = trainer.is_global_zero or any(counts), f"ended by {headline(error)}"
        else:  # `predict` may be called in a loop, and need not repeat itself.
            is_new = stage == "fit" or counts != self._summarised
            is_wanted, ending = trainer.is_global_zero and is_new, FINISHED
        if is_wanted and self._prints_summary:
            self._summarised, folder = counts, self._monitor._folder
            show(trainer, summary(ranks, f"{stage} {ending}", trainer.world_size, folder))
        if self._relay is not None:
            self._relay.finish(error)


def _member(name: str, value: object, kind: type[Member]) -> Member | None:
    if isinstance(value, bool):
        return kind() if value else None
    if isinstance(value, kind):
        return value
    raise ValueError(f"{name} must be True, False or an instance of {kind.__name__}; got {value!r}")


def _overrides(callback: GuardCallback, parent: type, name: str) -> bool:
    hook = vars(callback).get(name, getattr(type(callback), name))
    return hook not in (None, getattr(parent, name))


def _forwarder(name: str) -> Callable[..., None]:
    def forward(self: MemGuard, *args: Any, **kwargs: Any) -> None:
        for member in self._routes[name]:
            if hook := getattr(member, name):
                hook(*args, **kwargs)
            else:
                self._route(name)

    forward.__name__ = name
    return forward


for _name in set(_HOOKS) - vars(MemGuard).keys():
    setattr(MemGuard, _name, _forwarder(_name))
