"""A checkpoint's contents and the progress counters inside it."""

from importlib.metadata import version
from typing import Any

from lightning.pytorch import Trainer

from lightning_memguard._compat.namespaces import lightning_module


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """What ``Trainer.save_checkpoint`` would write, without its barrier."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def rewind_to_last_step(
    checkpoint: dict[str, Any], accumulation: int, *, fetched: bool, is_stream: bool
) -> int | None:
    """Forget the batches whose gradients have not reached the weights.

    Args:
        checkpoint: What ``dump_checkpoint`` gave.
        accumulation: The batches in a step.
        fetched: Whether a batch was drawn that Lightning has not counted yet.
        is_stream: Whether the loader has no length.

    Returns:
        How many batches of the epoch a resumed run must pass over. ``None`` if the epoch is
        complete, or if the loader restores its own position.
    """
    loop = checkpoint["loops"]["fit_loop"]
    progress, epoch = loop["epoch_loop.batch_progress"], loop["epoch_progress"]["current"]
    current = progress["current"]
    if epoch["ready"] > epoch["started"]:
        # The counts are still those of the epoch before.
        current.update(dict.fromkeys(current, 0))
        progress["is_last_batch"], fetched = False, True
    in_batch = fetched or current["ready"] > current["processed"]
    if progress["is_last_batch"] and not in_batch:
        return None
    pending = current["processed"] % accumulation
    if in_batch or pending:
        for tracker in (current, progress["total"]):
            tracker.update(dict.fromkeys(tracker, tracker["processed"] - pending))
        progress["is_last_batch"] = False
        # A loader that keeps its own position is past the batches that must run again. An epoch
        # can be read anew, but a stream cannot.
        if not is_stream:
            loop["state_dict"].pop("combined_loader", None)
    elif checkpoint["pytorch-lightning_version"].startswith("2.4."):
        # Later versions count by themselves the batch whose hooks were running.
        for tracker in (current, progress["total"]):
            tracker["completed"] = tracker["processed"]
    return None if "combined_loader" in loop["state_dict"] else int(current["processed"])


def pass_over_batches(trainer: Trainer, count: int) -> None:
    """Start the loaders on this epoch's order, and drop the batches that have been trained on."""
    loop: Any = trainer.fit_loop
    fetcher = loop._data_fetcher
    set_epoch = lightning_module(trainer, "loops.fit_loop")._set_sampler_epoch
    # Lightning has started the loaders already, in the order of epoch 0.
    if fetcher.length is not None:
        for loader in fetcher.combined_loader.flattened:
            set_epoch(loader, loop.epoch_progress.current.processed)
        iter(fetcher)
    for _ in range(count):
        next(fetcher, None)
    # The loop adds the checkpoint's count by itself.
    fetcher.fetched -= count


def is_stream(trainer: Trainer) -> bool:
    """Whether the training loader has no length."""
    return getattr(trainer.fit_loop._data_fetcher, "length", None) is None


def keeps_position(trainer: Trainer) -> bool:
    """Whether a training loader saves its own position in a checkpoint."""
    combined = trainer.fit_loop._combined_loader
    return combined is not None and bool(combined._state_dicts())


def settle_resumed_loop(trainer: Trainer) -> None:
    """Mend, at the first batch, what Lightning gets wrong when it resumes in mid-epoch."""
    if version("lightning").startswith("2.4."):
        # It would step the epoch's schedulers twice.
        trainer.fit_loop._restarting = False
    # It counts a step too many when it resumes right after a validation.
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step
