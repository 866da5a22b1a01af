"""A checkpoint's contents, and the counters and loaders of the training loop that it resumes."""

import copy
import inspect
from traceback import walk_stack
from typing import Any, NamedTuple, cast

from lightning.pytorch import Trainer

from lightning_memguard._compat.namespaces import lightning_module

_COUNTERS = ("ready", "started", "processed", "completed")


def was_last_requested(trainer: Trainer) -> bool:
    """Whether the running ``fit`` got ``ckpt_path="last"``. Lightning keeps only its find."""
    source = trainer._run.__code__.co_filename
    codes = ((frame, frame.f_code) for frame, _ in walk_stack(inspect.currentframe()))
    fits = (frame for frame, code in codes if (code.co_filename, code.co_name) == (source, "fit"))
    return any(frame.f_locals.get("ckpt_path") == "last" for frame in fits)


class Progress(NamedTuple):
    """Where training goes on."""

    in_epoch: bool  # False if an epoch's start is next.
    batches: int
    total_batches: int
    is_last_batch: bool
    after_batch: bool  # Whether what follows a batch, such as validation, is still to run.
    logged_steps: int
    loaders_epoch: float | None  # When `train_dataloader` was last called.


def progress_in(checkpoint: dict[str, Any], batches: int) -> Progress:
    """The progress of a checkpoint that was saved after that many batches of an epoch."""
    loop = checkpoint["loops"]["fit_loop"]
    epoch = loop["epoch_progress"]["current"]
    validation = loop["epoch_loop.val_loop.batch_progress"]["current"]
    validates = validation["ready"] > validation["completed"]
    return Progress(
        in_epoch=epoch["started"] > epoch["processed"],
        batches=batches,
        total_batches=loop["epoch_loop.batch_progress"]["total"]["processed"],
        is_last_batch=False,
        after_batch=validates,
        logged_steps=checkpoint["global_step"] - validates,
        loaders_epoch=None,
    )


class FitLoop:
    """The training loop's counters, and as ``points`` the methods to patch to follow it."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._fit: Any = trainer.fit_loop
        self._epoch: Any = trainer.fit_loop.epoch_loop
        connector = trainer._checkpoint_connector
        self.points: dict[str, tuple[object, str]] = {
            "load": (connector, "resume_start"),
            "restore": (connector, "restore_loops"),
            "new_loaders": (self._fit, "_load_combined_loader_states"),
            "epoch": (self._fit, "on_advance_start"),
            "batches": (self._epoch, "on_run_start"),
            "batch": (self._epoch, "advance"),
            "read_batch": (trainer.precision_plugin, "convert_input"),
            "validation": (self._epoch.val_loop, "run"),
            "epoch_end": (self._fit, "on_advance_end"),
            "teardown": (trainer, "_teardown"),
        }

    def dump(self, *, in_batch: bool) -> dict[str, Any]:
        """A checkpoint from which plain Lightning runs an open accumulation window again."""
        checkpoint = self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        now = self.progress(in_batch=in_batch)
        pending = 0 if now.is_last_batch else now.batches % self._trainer.accumulate_grad_batches
        # From 2.5 on, Lightning itself counts the batch whose last hooks were running.
        if pending or not now.after_batch or not hasattr(self._fit, "update_restart_stage"):
            checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"] = {
                "current": dict.fromkeys(_COUNTERS, now.batches - pending),
                "total": dict.fromkeys(_COUNTERS, now.total_batches - pending),
                "is_last_batch": now.is_last_batch,
            }
        return checkpoint

    def loaded_checkpoint(self) -> dict[str, Any]:
        """Empty unless a checkpoint is being restored."""
        return self._trainer._checkpoint_connector._loaded_checkpoint

    def counts(self) -> tuple[int, int]:
        """The epoch's finished batches, and those that its steps have taken from the loaders."""
        fetcher = self._fit._data_fetcher
        prefetched = len(getattr(fetcher, "batches", ()))
        return self._epoch.batch_progress.current.processed, fetcher.fetched - prefetched

    def passes_batches(self) -> bool:
        """False if the step takes ``dataloader_iter``."""
        return not hasattr(self._fit._data_fetcher, "iterator_wrapper")

    def restarts_loaders(self) -> bool:
        """Whether this epoch starts the loaders, and does not take over those that are running."""
        is_resuming = self._epoch.restarting or getattr(self._fit, "is_resuming", False)
        return self._trainer.current_epoch > 0 and not is_resuming

    def progress(self, *, in_batch: bool, rewound: int = 0) -> Progress:
        """The progress now, less some finished batches."""
        epoch, batches = self._fit.epoch_progress.current, self._epoch.batch_progress
        in_epoch = epoch.started > epoch.processed
        has_finished_batch = in_epoch and not in_batch
        return Progress(
            in_epoch=in_epoch,
            batches=batches.current.processed - rewound if in_epoch else 0,
            total_batches=batches.total.processed - rewound,
            is_last_batch=has_finished_batch and batches.is_last_batch,
            after_batch=has_finished_batch and batches.current.processed > 0,
            logged_steps=self._epoch._batches_that_stepped,
            loaders_epoch=self._fit._last_train_dl_reload_epoch,
        )

    def take_over_restart(self, progress: Progress) -> None:
        """After a checkpoint is restored: keep Lightning from guessing where it was saved."""
        self._fit._combined_loader_states_to_load = []
        self._end_restart()
        # With this, Lightning leaves out the sanity check and the hooks of the epoch's start.
        self._fit._restarting = progress.in_epoch
        if not progress.in_epoch:
            for tracker in (self._fit.epoch_progress.current, self._fit.epoch_progress.total):
                vars(tracker).update(dict.fromkeys(_COUNTERS, tracker.processed))

    def set_progress(self, progress: Progress) -> None:
        """Go on from here as a run that was never stopped."""
        self._end_restart()
        batches = self._epoch.batch_progress
        vars(batches.current).update(dict.fromkeys(_COUNTERS, progress.batches))
        vars(batches.total).update(dict.fromkeys(_COUNTERS, progress.total_batches))
        batches.is_last_batch = progress.is_last_batch
        self._epoch._batches_that_stepped = progress.logged_steps
        if progress.loaders_epoch is not None:
            self._fit._last_train_dl_reload_epoch = progress.loaders_epoch

    def finish_batch(self) -> None:
        """Run what follows a batch: validation if it is due, and the schedulers that need it."""
        self._epoch.on_advance_end(self._fit._data_fetcher)

    def monitored_values(self, *, with_epoch: bool) -> dict[str, Any]:
        """What early stopping, checkpoints and schedulers can monitor."""
        values = dict(self._trainer._logger_connector._callback_metrics)
        if with_epoch:
            values |= self._epoch._results.metrics(on_step=False)["callback"]
        return values

    def set_monitored_values(self, values: dict[str, Any]) -> None:
        """Offer them to those who monitor, until they are logged again."""
        self._trainer._logger_connector._callback_metrics.update(values)

    def _end_restart(self) -> None:
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False


class TrainLoaders:
    """The training loaders, as Lightning combines them and fetches from them."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._fit: Any = trainer.fit_loop
        self._combined = cast(Any, self._fit._combined_loader)
        self.loaders: list[Any] = list(self._combined.flattened)

    def fetched(self) -> int:
        """The batches that the loaders have given in this epoch."""
        return int(self._fit._data_fetcher.fetched)

    def cycled_iterators(self) -> list[object]:
        """Each loader's running iterator, if one that ends before the others starts again."""
        is_cycled = len(self.loaders) > 1 and self._combined._mode == "max_size_cycle"
        return list(self._combined._iterator.iterators) if is_cycled else []

    def states(self) -> list[dict[str, Any]]:
        """A copy of the state of each loader that has ``state_dict`` and ``load_state_dict``."""
        return copy.deepcopy(list(self._combined._state_dicts()))

    def restart(self, epoch: int, states: list[dict[str, Any]], position: int, fresh: bool) -> None:
        """Start the loaders anew, which counts as ``position``. If ``fresh``, their workers too."""
        combining = lightning_module(self._trainer, "utilities.combined_loader")
        for loader in self.loaders:
            if fresh:
                combining._shutdown_workers_and_reset_iterator(loader)
            lightning_module(self._trainer, "loops.fit_loop")._set_sampler_epoch(loader, epoch)
        self._combined._load_state_dicts(copy.deepcopy(states))
        iter(self._fit._data_fetcher)
        self._fit._data_fetcher.fetched += position

    def next_batch(self) -> Any:
        """Take a batch that no step gets. ``None`` at the end."""
        fetcher = self._fit._data_fetcher
        return next(getattr(fetcher, "iterator_wrapper", fetcher), (None,))[0]
