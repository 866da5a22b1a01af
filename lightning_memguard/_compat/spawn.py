"""Lightning's launchers: the ranks that they start, and results on their way back to the parent."""

import pickle
import subprocess
import tempfile
import uuid
import warnings
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

_OWNERS = weakref.WeakValueDictionary[str, object]()
_LOST = "lightning-memguard could not bring its results to the parent process"


def launched_ranks(trainer: Trainer) -> list["subprocess.Popen[bytes]"]:
    """The other ranks, if this is rank 0 and ``strategy="ddp"`` has started them."""
    processes = getattr(trainer.strategy.launcher, "procs", ())
    return [process for process in processes if isinstance(process, subprocess.Popen)]


def return_address(owner: object, inherited: str | None = None) -> str:
    """The name by which a copy in a launched process finds its original in the parent."""
    # A copy in the same process is an object of its own, and gets its own results.
    address = inherited if inherited and inherited not in _OWNERS else uuid.uuid4().hex
    _OWNERS[address] = owner
    return address


def send_to_parent(trainer: Trainer, address: str, owner: object, names: Sequence[str]) -> None:
    """Have these attributes set on the original when this process ends, if it has a parent."""
    launcher: Any = trainer.strategy.launcher
    if collect := getattr(launcher, "get_extra_results", None):
        parcel = {f"memguard/{address}": _Parcel(address, owner, names)}
        launcher.get_extra_results = lambda trainer: collect(trainer) | parcel


def report_errors(trainer: Trainer, report: Callable[[BaseException], None]) -> None:
    """Lightning calls ``on_exception`` only in the parent. Call ``report`` in this child too."""
    if not hasattr(trainer.strategy.launcher, "get_extra_results"):
        return
    run_stage = trainer._run_stage

    def run_and_report() -> Any:
        try:
            return run_stage()
        except BaseException as error:
            report(error)
            raise

    trainer._run_stage = run_and_report  # type: ignore[method-assign]


class _Parcel:
    """Delivers itself when the parent unpickles it, as no hook of a callback runs there."""

    def __init__(self, address: str, owner: object, names: Sequence[str]) -> None:
        self.address, self.owner, self.names = address, owner, names

    def __reduce__(self) -> tuple[Any, ...]:
        # Through a file: the parent reads its pipe only after we end, so a full one would hang.
        try:
            content = pickle.dumps({name: getattr(self.owner, name) for name in self.names})
            with tempfile.NamedTemporaryFile(prefix="memguard-", delete=False) as file:
                file.write(content)
        except Exception as error:  # The weights travel with us, and matter more.
            return warnings.warn, (f"{_LOST}: {error!r}",)
        return _deliver, (self.address, Path(file.name))


def _deliver(address: str, path: Path) -> None:
    try:
        content = path.read_bytes()
        path.unlink()
        if owner := _OWNERS.get(address):
            vars(owner).update(pickle.loads(content))
    except Exception as error:
        warnings.warn(f"{_LOST}: {error!r}", stacklevel=1)
