"""What the Trainer's running loop holds: its workers, its datasets and its logged metrics."""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer


@dataclass(frozen=True)
class WorkerPool:
    """The workers of one DataLoader, and the parent's copy of their dataset."""

    pids: list[int]
    dataset: object
    persistent: bool


def running_worker_pools(trainer: Trainer) -> list[WorkerPool]:
    """The workers that feed the current stage."""
    loop: Any = trainer._active_loop
    mode = getattr(getattr(loop._data_fetcher, "iterator", None), "_iterator", None)
    return [
        WorkerPool(
            [worker.pid for worker in each._workers], each._dataset, each._persistent_workers
        )
        for each in getattr(mode, "iterators", ())
        if hasattr(each, "_workers") and hasattr(each, "_persistent_workers")
    ]


def persistent_worker_pids(trainer: Trainer) -> set[int]:
    """The workers that the Trainer's present loaders keep between epochs, in any stage."""
    loops: list[Any] = [
        trainer._active_loop,
        trainer.fit_loop,
        trainer.fit_loop.epoch_loop.val_loop,
    ]
    iterators = (getattr(loader, "_iterator", None) for loader in _loaders_of(loops))
    return {worker.pid for each in iterators for worker in getattr(each, "_workers", ())}


def running_loaders(trainer: Trainer) -> list[object]:
    """The loaders of the current stage, and in a fit those of training."""
    return _loaders_of([trainer._active_loop, trainer.fit_loop])


def _loaders_of(loops: list[Any]) -> list[object]:
    combined = [loop._combined_loader for loop in loops if loop._combined_loader is not None]
    return [loader for each in combined for loader in each.flattened]


def logged_metrics(trainer: Trainer) -> set[str]:
    """The dotted names of the metrics given to ``self.log``, which Lightning resets each epoch."""
    fit = trainer.fit_loop.epoch_loop
    loops = (fit, fit.val_loop, trainer.validate_loop, trainer.test_loop)
    names = {result.meta.metric_attribute for loop in loops for result in loop._results.values()}
    return {name for name in names if name}
