"""A checkpoint's contents and the progress counters inside it."""

from typing import Any

from lightning.pytorch import Trainer


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """What ``Trainer.save_checkpoint`` would write, without its barrier."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def rewind_to_last_step(checkpoint: dict[str, Any], accumulation: int) -> int:
    """Forget the batches whose gradients have not reached the weights.

    Returns:
        How many batches of the epoch a resumed run must pass over. That is none if the epoch is
        complete, or if the loader restores its own position.
    """
    loop = checkpoint["loops"]["fit_loop"]
    progress = loop["epoch_loop.batch_progress"]
    current = progress["current"]
    in_batch = current["ready"] > current["processed"]
    if progress["is_last_batch"] and not in_batch:
        return 0
    pending = current["processed"] % accumulation
    if in_batch or pending:
        for tracker in (current, progress["total"]):
            tracker.update(dict.fromkeys(tracker, tracker["processed"] - pending))
        progress["is_last_batch"] = False
    return 0 if "combined_loader" in loop["state_dict"] else int(current["processed"])


def forget_fetch(trainer: Trainer) -> None:
    """Take back the end of the epoch that fetching a batch announced, if it never started."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.is_last_batch = False


def pass_over_batches(trainer: Trainer, count: int) -> None:
    """Draw and drop the first batches of the epoch, which Lightning would run a second time."""
    fetcher = trainer.fit_loop._data_fetcher
    assert fetcher is not None
    for _ in range(count):
        next(fetcher, None)
    # The loop adds the checkpoint's count by itself.
    fetcher.fetched -= count
