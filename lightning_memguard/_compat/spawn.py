"""Lightning's launchers: the ranks that they start, and results on their way back to the parent."""

import os
import pickle
import subprocess
import tempfile
import uuid
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer


def launched_ranks(trainer: Trainer) -> list["subprocess.Popen[bytes]"]:
    """The other ranks, if this is rank 0 and ``strategy="ddp"`` has started them."""
    processes = getattr(trainer.strategy.launcher, "procs", ())
    return [process for process in processes if isinstance(process, subprocess.Popen)]


class ReturnAddress:
    """Lets a copy of an object, in a launched process, find the original in the parent."""

    def __init__(self, receive: Callable[[Any], None]) -> None:
        self.__setstate__({"receive": receive, "token": uuid.uuid4().hex})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.receive: Callable[[Any], None] = state["receive"]
        # A copy in the same process is an object of its own, and gets its own results.
        self.token: str = uuid.uuid4().hex if state["token"] in _ADDRESSES else state["token"]
        _ADDRESSES[self.token] = self


_ADDRESSES: weakref.WeakValueDictionary[str, ReturnAddress] = weakref.WeakValueDictionary()


def send_to_parent(trainer: Trainer, address: ReturnAddress, results: Callable[[], object]) -> None:
    """Have ``results()`` delivered when this process ends. Does nothing under other launchers."""
    launcher: Any = trainer.strategy.launcher
    collect = getattr(launcher, "get_extra_results", None)
    if collect is None:
        return

    def collect_with_parcel(trainer: Trainer) -> dict[str, Any]:
        return {**collect(trainer), f"memguard/{address.token}": _Parcel(address.token, results)}

    # Never undone, since the process ends after this call of the Trainer.
    launcher.get_extra_results = collect_with_parcel


def report_errors_here(trainer: Trainer, report: Callable[[BaseException], None]) -> None:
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

    def __init__(self, token: str, results: Callable[[], object]) -> None:
        self._token, self._results = token, results

    def __reduce__(self) -> tuple[Any, ...]:
        # Through a file: the parent reads its pipe only after we end, so a full one would hang.
        try:
            content = pickle.dumps(self._results())
            with tempfile.NamedTemporaryFile(prefix="memguard-", delete=False) as file:
                file.write(content)
        except Exception as error:  # The weights travel with us, and matter more.
            return _warn, (repr(error),)
        return _deliver, (self._token, file.name)


def _deliver(token: str, path: str) -> None:
    try:
        with open(path, "rb") as file:
            results = pickle.load(file)
        os.remove(path)
        if address := _ADDRESSES.get(token):
            address.receive(results)
    except Exception as error:
        _warn(repr(error))


def _warn(reason: str) -> None:
    warnings.warn(
        f"lightning-memguard could not bring its results to the parent process: {reason}",
        stacklevel=1,
    )
