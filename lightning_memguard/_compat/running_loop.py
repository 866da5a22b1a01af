"""What a running Trainer holds: workers, datasets, logged metrics and compiled graphs."""

import sys
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

# Where `save_hyperparameters` keeps the arguments, and its deep copy of them.
HYPERPARAMETER_ATTRIBUTES = ("_hparams", "_hparams_initial")


class WorkerPool(NamedTuple):
    """The workers of one DataLoader, and the parent's copy of their dataset."""

    pids: list[int]
    dataset: object
    persistent: bool


def running_worker_pools(trainer: Trainer) -> list[WorkerPool]:
    """The workers that feed the current stage."""
    return _pools_of(_iterators_of(trainer._active_loop))


def loader_worker_pids(trainer: Trainer) -> set[int]:
    """The workers of the Trainer's present loaders, running or kept between epochs."""
    loops = trainer._active_loop, trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    kept = [getattr(loader, "_iterator", None) for loader in _loaders_of(*loops)]
    return {pid for pool in _pools_of(kept + _iterators_of(*loops)) for pid in pool.pids}


def _iterators_of(*loops: Any) -> list[Any]:
    combined = (getattr(loop._data_fetcher, "iterator", None) for loop in loops)
    modes = (getattr(each, "_iterator", None) for each in combined)
    return [each for mode in modes for each in getattr(mode, "iterators", ())]


def _pools_of(iterators: list[Any]) -> list[WorkerPool]:
    pools = []
    for each in iterators:
        if hasattr(each, "_workers") and hasattr(each, "_persistent_workers"):
            pids = [worker.pid for worker in each._workers]
            pools.append(WorkerPool(pids, each._dataset, each._persistent_workers))
    return pools


def running_loaders(trainer: Trainer) -> list[object]:
    """The loaders of the current stage, and in a fit those of training."""
    return _loaders_of(trainer._active_loop, trainer.fit_loop)


def _loaders_of(*loops: Any) -> list[object]:
    combined = [loop._combined_loader for loop in loops if loop._combined_loader is not None]
    return [loader for each in combined for loader in each.flattened]


def logged_metrics(trainer: Trainer) -> set[str]:
    """The dotted names of the metrics given to ``self.log``, which Lightning resets each epoch."""
    fit = trainer.fit_loop.epoch_loop
    loops = (fit, fit.val_loop, trainer.validate_loop, trainer.test_loop)
    names = {result.meta.metric_attribute for loop in loops for result in loop._results.values()}
    return {name for name in names if name}


def compiled_graphs() -> int:
    """The graphs that this process has compiled so far, recompilations included."""
    # Importing Dynamo takes seconds, and a process that has not imported it has compiled nothing.
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters.get("stats", {}).get("unique_graphs", 0)) if utils else 0
