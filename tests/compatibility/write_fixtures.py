"""Stores what a release wrote and offered, in a folder named for its version.

Run it once after a release, from the repository's root, and never write a folder again. It needs
a CUDA device, or the tests' stand-in for one::

    python -m tests.compatibility.write_fixtures PATH_TO_A_CHECKOUT_OF_THE_RELEASE
"""

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
import typing
from pathlib import Path
from unittest import mock

HERE = Path(__file__).resolve().parent


def write_runs(folder):
    """Returns the keys that the loggers got."""
    import torch
    from lightning.pytorch.loggers import CSVLogger

    from tests.compatibility.runs import RUNS

    keys = set()
    for name, run in RUNS.items():
        guard, logger = run.guard(**run.options), CSVLogger(".", name)
        options = {"logger": logger, "log_every_n_steps": 1, "default_root_dir": "."}
        card = mock.patch("torch.cuda.is_bf16_supported", return_value=run.has_bf16)
        with card, contextlib.suppress(torch.OutOfMemoryError):
            model = run.fit(run.limit(), guard, accelerator="cuda", max_epochs=1, **options)
            if not model.trainer.should_stop:
                model.trainer.save_checkpoint("last.ckpt")
        (saved,) = Path().glob("*.ckpt")
        shutil.move(saved, folder / f"{name}.ckpt")
        if name in ("split_bundled", "gave_up"):
            shutil.copytree(Path(logger.log_dir, "memguard"), folder / name)
            for file in (folder / name).iterdir():
                file.write_text(file.read_text().replace(f"{HERE.parents[1]}/", ""))
            keys.update(key for key in logger.experiment.metrics_keys if "/" in key)
        print(name, [event.kind for event in guard.events], guard.state_dict())
    return sorted(keys)


def write_pickled(folder):
    from tests.compatibility import pickled

    pickled.fit(pickled.Leaky(pickled.guard()), 1).save_checkpoint(folder / "pickled.ckpt")


def write_interface(folder, release, logged_keys):
    import lightning_memguard
    from lightning_memguard.events import EventKind
    from tests.compatibility import interface

    exported = {name: getattr(lightning_memguard, name) for name in lightning_memguard.__all__}
    stored = {
        "names": {
            name: {"module": thing.__module__, **interface.describe(thing)}
            for name, thing in exported.items()
        },
        "commands": {
            name: interface.flags(name)
            for name in re.search(r"{(.*?)}", interface.command("--help")[1])[1].split(",")
        },
        "event_kinds": typing.get_args(EventKind),
        "documented_metrics": interface.documented_metrics(release),
        "logged_keys": logged_keys,
        "imported_by_examples": interface.imported_by_examples(release),
    }
    (folder / "interface.json").write_text(json.dumps(stored, indent=1) + "\n")
    explained = interface.command("explain", "--json", HERE / "errors.txt")[1]
    (folder / "explain.json").write_text(explained)


def main(release):
    sys.path.insert(0, str(release))  # `tests` is imported already, and stays this tree's.
    version = re.search(r'^version = "(.*)"', (release / "pyproject.toml").read_text(), re.M)[1]
    folder = HERE / "releases" / version
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # Paths in the files are then relative.
        write_interface(folder, release, write_runs(folder))
        write_pickled(folder)
        os.chdir(HERE)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
