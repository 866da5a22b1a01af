"""What ranks exchange through the process group's store, and with the parent that launched them.

A collective would hang if one rank never came, and would need device memory under NCCL. The store
works from one rank alone, and while the others hang.
"""

import pickle
import subprocess
import tempfile
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_memguard._compat.workers import is_worker_death

T = TypeVar("T")

PATIENCE_SECONDS = 30.0
_OWNERS = weakref.WeakValueDictionary[str, object]()
_LOST = "lightning-memguard could not bring its results to the parent process"


def from_rank_zero(trainer: Trainer, topic: str, text: str) -> str:
    """Rank 0's text, or ``""`` if it does not come."""
    if trainer.world_size == 1 or (store := _store()) is None:
        return trainer.strategy.broadcast(text)
    key = _new_key(store, topic, trainer.global_rank)
    if trainer.is_global_zero:
        store.set(key, text)
    return _receive(store, key, time.monotonic() + PATIENCE_SECONDS).decode()


def gather_on_rank_zero(topic: str, value: T, rank: int, world_size: int) -> dict[int, T]:
    """Give rank 0 every rank's value that arrives in time. The others get their own, at once."""
    values, deadline = {rank: value}, time.monotonic() + PATIENCE_SECONDS
    if world_size > 1 and (store := _store()) is not None:
        key = _new_key(store, topic, rank)
        if rank != 0:
            store.set(f"{key}/{rank}", pickle.dumps(value))
            return values
        for other in range(1, world_size):
            if content := _receive(store, f"{key}/{other}", deadline):
                values[other] = pickle.loads(content)
                store.set(f"{key}/{other}", "")
    return values


def post(topic: str, rank: int, text: str) -> None:
    """Replace this rank's text on a topic."""
    _unless_gone(lambda store: store.set(f"{topic}/{rank}", text), None)


def read_posts(topic: str, world_size: int) -> list[str]:
    """Every rank's text on a topic, by rank, or nothing unless all have posted."""
    keys = [f"{topic}/{rank}" for rank in range(world_size)]
    posts = _unless_gone(lambda store: store.check(keys) and store.multi_get(keys), None)
    return [text.decode() for text in posts or ()]


def claim(task: str) -> bool:
    """Whether this rank is the first to ask for a task since its release. In doubt it is."""
    return _unless_gone(lambda store: store.add(task, 1) == 1, True)


def release(task: str) -> None:
    _unless_gone(lambda store: store.delete_key(task), None)


def _store() -> Any:
    if not dist.is_available() or not dist.is_initialized():
        return None
    c10d: Any = dist.distributed_c10d
    return c10d.PrefixStore("memguard", c10d._get_default_store())


def _new_key(store: Any, topic: str, rank: int) -> str:
    """A process group outlives a fit, so each rank counts its exchanges."""
    return f"{topic}/{store.add(f'{topic}/count/{rank}', 1)}"


def _receive(store: Any, key: str, deadline: float) -> bytes:
    while not (has_arrived := store.check([key])) and time.monotonic() < deadline:
        time.sleep(0.01)
    return store.get(key) if has_arrived else b""


def _unless_gone(call: Callable[[Any], T], default: T) -> T:
    """The store ends with rank 0, which may be first to finish."""
    try:
        return default if (store := _store()) is None else call(store)
    except RuntimeError as error:
        if is_worker_death(error):
            raise
        return default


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
