"""The callback that finds lasting growth and names its holder."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_memguard._compat.running_loop import running_worker_pools
from lightning_memguard._compat.workers import is_worker_death
from lightning_memguard.callbacks.base import GuardCallback, guards_of
from lightning_memguard.leaks.messages import describe_leak
from lightning_memguard.leaks.tracker import LeakTracker
from lightning_memguard.leaks.trainer_view import TrainerView
from lightning_memguard.options import check_count
from lightning_memguard.units import MIB, parse_bytes
from lightning_memguard.user_text import headline


class LeakDetector(GuardCallback):
    """Finds lasting growth of memory or descriptors, and names the object that holds it.

    It watches the device, this process, the DataLoader workers, shared memory, open descriptors
    and child processes, in every stage. A ``leak`` event gives the rate, since when, the steps
    left before the limit, the holder and the fix. It repeats only if things get much worse.

    Args:
        min_growth: The least growth that counts, in bytes or as ``"32MiB"``. Lower it to find a
            slow leak in a short run. Each further 32,768 batches ask for as much again, up to 16
            times. Descriptors need 64, and processes 8.
        patience: For how many batches growth may go on and still level off. Raise it for a cache
            that takes longer to fill. Growth that nears the limit is reported sooner.

    Example:
        >>> detector = LeakDetector()
        >>> trainer = Trainer(callbacks=[detector])  # doctest: +SKIP
    """

    def __init__(self, *, min_growth: int | str = "32MiB", patience: int = 350) -> None:
        super().__init__()
        self._min_growth = parse_bytes(min_growth) if isinstance(min_growth, str) else min_growth
        check_count("min_growth, in bytes or as '32MiB',", self._min_growth)
        check_count("patience", patience)
        self._patience = patience
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._tracker: LeakTracker | None = LeakTracker(self._min_growth, self._patience)
        self._batch = self._due = self._epoch_start = self._previous_epoch_start = 0
        self._evaluated = self._evaluation_start = 0

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._start_afresh()

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._due = self._batch + 1  # The floor of whatever is cleared each epoch shows only now.
        self._evaluation_start = self._evaluated
        if trainer.training or trainer.state.fn != "fit":
            self._previous_epoch_start, self._epoch_start = self._epoch_start, self._batch

    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = on_train_epoch_start

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batch += 1
        if self._batch >= self._due:
            self._check(trainer, done=batch_idx + 1)

    @override
    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._batch += 1
        self._evaluated += 1
        if self._batch >= self._due:
            self._check(trainer, done=self._evaluated - self._evaluation_start)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    @override
    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        # A short run is how people hunt a leak, so growth that lasts to its end is judged now.
        if self._batch > 0:
            self._batch += 1
            self._check(trainer, done=0, ending=True)

    def _check(self, trainer: Trainer, *, done: int, ending: bool = False) -> None:
        tracker, training = self._tracker, trainer.training
        if tracker is None:
            return
        try:
            run = TrainerView(
                trainer,
                batch=self._batch,
                stage_batch=self._batch - self._evaluated if training else self._evaluated,
                epoch_start=self._epoch_start,
                previous_epoch_start=self._previous_epoch_start,
                done=done,
                ending=ending,
                own_limit_bytes=lambda: _own_limit_bytes(trainer),
            )
            leaks = tracker.check(run, running_worker_pools(trainer))
        except Exception as error:
            # torch raises this from a signal handler, and so also in the middle of our code.
            if is_worker_death(error):
                raise
            self._tracker = None
            text = f"LeakDetector failed and is off for the rest of this run: {headline(error)}"
            self._emit(trainer, "notice", text)
            return
        self._due = self._batch + tracker.gap
        for leak in leaks:
            self._emit(trainer, "leak", describe_leak(leak, training=training))


def _own_limit_bytes(trainer: Trainer) -> int | None:
    limits_mib = (guard._gauges().get("host_limit_mib") for guard in guards_of(trainer))
    return min((int(limit * MIB) for limit in limits_mib if limit), default=None)
