"""The one callback that bundles the others."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_memguard.callbacks.base import GuardCallback, guards_of, tally_of
from lightning_memguard.callbacks.bundle import Bundle
from lightning_memguard.callbacks.event_relay import EventRelay
from lightning_memguard.callbacks.host_guard import HostGuard
from lightning_memguard.callbacks.leak_detector import LeakDetector
from lightning_memguard.callbacks.memory_monitor import MemoryMonitor
from lightning_memguard.callbacks.oom_recovery import OOMRecovery
from lightning_memguard.callbacks.stall_watchdog import StallWatchdog
from lightning_memguard.events import Event
from lightning_memguard.options import check_choice
from lightning_memguard.reporting.console import show
from lightning_memguard.reporting.ranks import RankFacts, imbalance
from lightning_memguard.reporting.run_files import FINISHED
from lightning_memguard.reporting.run_writer import describe_ending
from lightning_memguard.reporting.summary import summary
from lightning_memguard.user_text import headline

if TYPE_CHECKING:
    import pandas as pd

Member = TypeVar("Member", bound=GuardCallback)
# The summary needs these as they are at the end, with or without a monitor that sampled them.
_OUTCOME_GAUGES = ("recoveries_count", "amp_flag")


class MemGuard(Bundle):
    """Logs memory, retries out-of-memory steps, names leaks and explains hangs.

    Each member is ``True`` for its defaults, ``False`` for off, or a configured instance.
    ``events``, ``history()``, the summary and the report cover all runs of this instance,
    and those of its deep copies.

    Args:
        monitor: Samples memory for the loggers, ``history()`` and the run files.
        recovery: Retries a step that runs out of memory.
        leaks: Finds lasting growth and names its holder.
        host: Acts before the kernel kills the job.
        stall: Says where a run is stuck.
        summary: Whether to print a few lines when the run ends.
        on_event: A function that gets each ``Event`` as it happens, on the rank and in the thread
            where it happens. An error that it raises ends the run when the current batch ends,
            or is added to the error of a run that is already failing.
        verbose: With ``False``, nothing is printed or put in the progress bar, only recorded.

    Example::

        guard = MemGuard(recovery=OOMRecovery(amp=False), stall=False)
        Trainer(callbacks=[guard]).fit(model)
        guard.report()
    """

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
        self._relay = None if on_event is None else EventRelay(on_event)
        # The monitor is first in and last out, so that its files get every event.
        self._monitor = _member("monitor", monitor, MemoryMonitor)
        members = [
            self._monitor,
            _member("recovery", recovery, OOMRecovery),
            _member("leaks", leaks, LeakDetector),
            _member("host", host, HostGuard),
            _member("stall", stall, StallWatchdog),
            self._relay,
        ]
        super().__init__([member for member in members if member is not None])
        self._verbose = verbose
        self._prints_summary = summary and verbose
        self._stage: str | None = None
        self._ending: str | None = None
        self._ranks: dict[int, RankFacts] = {}
        self._summarised: list[object] | None = None

    def history(self) -> "pd.DataFrame":
        """This rank's samples, a row each. Empty with ``monitor=False``."""
        import pandas as pd

        return self._monitor.history() if self._monitor else pd.DataFrame(columns=["step", "rank"])

    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the run as one self-contained HTML page.

        Args:
            path: The file to write. By default ``report.html`` beside the run files, or without
                them ``memguard-report.html`` in the working directory.

        Returns:
            The path of the page.
        """
        from lightning_memguard.reporting.page import live_run, write_report

        endings: dict[int, str | None] = dict.fromkeys(self._ranks, self._ending)
        run = live_run(self.history(), self.events, endings, self._folder)
        return write_report(run, path, self._ranks)

    @property
    def _folder(self) -> Path | None:
        return self._monitor._folder if self._monitor else None

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if sum(isinstance(guard, OOMRecovery) for guard in guards_of(trainer)) > 1:
            raise ValueError(
                "This Trainer has more than one OOMRecovery, and MemGuard includes one. Pass yours "
                "as MemGuard(recovery=OOMRecovery(...)), or use MemGuard(recovery=False)."
            )
        self._stage, self._ending = getattr(stage, "value", stage), None
        super().setup(trainer, pl_module, stage=stage)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        others, monitor = self._closing_order()
        self._clean_up(others, "teardown", trainer, pl_module, stage)
        ranks = self._gather(trainer, self._facts(trainer))
        if warning := imbalance(ranks):
            self._emit(trainer, "rank_imbalance", warning)
        self._clean_up(monitor, "teardown", trainer, pl_module, stage)
        self._close(trainer, ranks, None)

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        others, monitor = self._closing_order()
        self._clean_up(others + monitor, "on_exception", trainer, pl_module, exception)
        self._close(trainer, {}, exception)

    def _closing_order(self) -> tuple[list[GuardCallback], list[GuardCallback]]:
        others = [member for member in reversed(self._bundled) if member is not self._monitor]
        return others, [self._monitor] if self._monitor else []

    def _facts(self, trainer: Trainer) -> RankFacts:
        peaks: dict[str, float] = {}
        for guard in guards_of(trainer):
            # The monitor reports a failing gauge. Here it would end the run, or hide its error.
            with contextlib.suppress(Exception):
                gauges = guard._gauges()
                peaks |= {name: gauges[name] for name in _OUTCOME_GAUGES if gauges.get(name)}
            if isinstance(guard, MemoryMonitor):
                peaks = guard._peaks() | peaks
        return RankFacts(peaks, self._events.counts(trainer.global_rank), tally_of(trainer))

    def _close(
        self, trainer: Trainer, ranks: dict[int, RankFacts], error: BaseException | None
    ) -> None:
        stage, self._stage, self._ending = self._stage, None, describe_ending(error)
        if stage is None:
            return  # Set-up never ran here: this is the parent under ddp_spawn, and knows nothing.
        ranks = {**ranks, trainer.global_rank: self._facts(trainer)}
        for guard in self._with_originals():
            guard._ranks, guard._ending = ranks, self._ending
        self._print_summary(trainer, stage, error)
        if self._relay is not None:
            self._relay.finish(error)

    def _print_summary(self, trainer: Trainer, stage: str, error: BaseException | None) -> None:
        rank = trainer.global_rank
        counts: list[object] = [facts.counts for facts in self._ranks.values()]
        if error is not None:
            wanted = rank == 0 or any(counts)
        else:
            # `predict` may be called in a loop, and need not repeat itself.
            wanted = rank == 0 and (stage == "fit" or counts != self._summarised)
        if wanted and self._prints_summary:
            self._summarised = counts
            ending = FINISHED if error is None else f"ended by {headline(error)}"
            text = summary(
                self._ranks,
                ending=f"{stage} {ending}",
                world_size=trainer.world_size,
                folder=self._folder,
            )
            show(trainer, text)

    @override
    def _results(self) -> dict[str, Any]:
        names = "_ranks", "_ending", "_summarised"
        return super()._results() | {name: getattr(self, name) for name in names}


def _member(name: str, value: object, kind: type[Member]) -> Member | None:
    if isinstance(value, bool):
        return kind() if value else None
    if not isinstance(value, kind):
        raise ValueError(
            f"{name} must be True, False or an instance of {kind.__name__}; got {value!r}"
        )
    return value
