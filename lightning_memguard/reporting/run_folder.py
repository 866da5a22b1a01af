"""Chooses a folder for a run's files that no other run has."""

import itertools
import os
import re
from pathlib import Path

from lightning.pytorch import Trainer


def claim_run_folder(trainer: Trainer) -> Path:
    """Create the folder. Only one rank may call this; it then tells the others.

    ``trainer.log_dir`` is of no use here: it is a collective, and for most loggers it is the same
    for every run. A folder that cannot be created is returned too, for the writer to warn about.
    """
    own = _logger_folder(trainer)
    shared = (_local(trainer.default_root_dir) or Path.cwd()) / "memguard"
    for number in itertools.count():
        if own is None:
            folder = shared / f"version_{number}"
        else:
            folder = own / (f"memguard_{number}" if number else "memguard")
        try:
            folder.mkdir(parents=True)
        except OSError:
            if os.path.lexists(folder):
                continue
        break
    return folder


def _logger_folder(trainer: Trainer) -> Path | None:
    """The local folder in which ``ModelCheckpoint`` would put ``checkpoints``."""
    logger = trainer.logger
    if logger is None:
        return None
    if logger.log_dir:
        return _local(logger.log_dir)
    base = _local(logger.save_dir or trainer.default_root_dir)
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return None if base is None else base / str(logger.name) / version


def _local(location: str | os.PathLike[str]) -> Path | None:
    """``None`` for an object store, where appending a line would not outlive a kill."""
    path = re.sub(r"^(file|local):(//)?", "", os.fspath(location))
    return None if "://" in path else Path(os.path.abspath(os.path.expanduser(path)))
