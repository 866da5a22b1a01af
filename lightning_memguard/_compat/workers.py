"""DataLoader workers: a hook in each new one, resizing between epochs, and their deaths."""

import copy
import functools
import itertools
import math
import multiprocessing
import multiprocessing.util
import re
import signal
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, MapDataPipe

# From the SIGCHLD handler, which raises wherever the main thread happens to be, or from a fetch.
_DIED = re.compile(
    r"DataLoader worker \(pid[(s)]* [\d, ]+\) "
    r"(?:is killed by signal: (?P<signal>[A-Za-z ]*)|exited(?:.* exit code (?P<code>\d+))?)"
)


class ChildHook:
    """Has new children call ``function(argument, forked)``, which must pickle and never raise.

    A ``worker_init_fn`` could do it, but setting one suppresses Lightning's worker seeding, changes
    the user's loader, and misses loaders that are wrapped in another iterable.
    """

    def __init__(self, function: Callable[[str, bool], None], argument: str) -> None:
        self._function, self._argument = function, argument
        self._key = f"memguard-{id(self)}"
        # A new Process copies this dict. Spawn and forkserver unpickle the copy in the child.
        _inherited_settings()[self._key] = self
        multiprocessing.util.register_after_fork(self, ChildHook._after_fork)

    def remove(self) -> None:
        """Leave later children alone."""
        _inherited_settings().pop(self._key, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, (self._argument, False)

    def _after_fork(self) -> None:
        # The registry has no way to unregister.
        if self._key in _inherited_settings():
            self._function(self._argument, True)


def at_process_exit(function: Callable[[], None]) -> Callable[[], object]:
    """Call ``function`` once: when the result is called, or else when this process ends.

    Unlike ``atexit`` it works in a process of ``ddp_spawn``, and is not inherited by a fork.
    """
    return multiprocessing.util.Finalize(None, function, exitpriority=0)


def _inherited_settings() -> dict[str, Any]:
    return multiprocessing.current_process()._config  # type: ignore[attr-defined, no-any-return]


def why_fixed(loader: DataLoader[Any]) -> str | None:
    """Why the worker count of this loader must be left alone, if it must."""
    if isinstance(loader.dataset, IterableDataset):
        return "the worker count decides what an IterableDataset yields"
    if isinstance(loader.dataset, MapDataPipe):
        return "the worker count decides how a DataPipe is sharded"
    kind = type(loader)
    if (kind.__iter__, kind._get_iterator) != (DataLoader.__iter__, DataLoader._get_iterator):
        return f"{kind.__name__} has its own iteration"
    return None


def batches_in_flight(loader: DataLoader[Any]) -> int:
    """How many batches the loader asks its workers for in advance."""
    return loader.num_workers * (loader.prefetch_factor or 0)


def without_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A shallow copy of a loader, which neither uses nor leaves persistent workers."""
    vars(twin := copy.copy(loader)).update(_iterator=None, persistent_workers=False)
    return twin


class ResizedLoader:
    """Changes a loader in place, keeping its sampler's order and the RNG, and can put it back."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self.original = loader.num_workers, loader.prefetch_factor or 1

    def resize(self, num_workers: int, prefetch_factor: int) -> None:
        """Apply from the next ``iter(loader)`` on. The current pass must be over."""
        loader = self._loader
        loader.num_workers, loader.prefetch_factor = num_workers, prefetch_factor
        extra = math.prod(self.original) - batches_in_flight(loader)
        vars(loader)["_get_iterator"] = functools.partial(_start_workers, loader, extra)
        if loader._iterator is not None:
            # Starting workers draws a seed and reads the sampler, which the next pass of persistent
            # ones would not have done. So they start idle, on a seed that follows from the old one.
            idle = _with_sampler(loader, [])
            idle.generator = torch.Generator().manual_seed(int(loader._iterator._base_seed))
            _end_persistent_workers(loader)
            loader._iterator = idle._get_iterator()
            loader._iterator._index_sampler = _ReadAhead(loader._index_sampler, extra)

    def restore(self) -> None:
        """Give the loader its own settings back."""
        self._loader.num_workers, self._loader.prefetch_factor = self.original
        vars(self._loader).pop("_get_iterator", None)
        _end_persistent_workers(self._loader)


class _ReadAhead:
    """Draws from a sampler at the very moments at which a deeper prefetch would have.

    A sampler may draw random numbers as it goes, or go on where an unfinished epoch left it.
    Reading less far ahead would then change the samples, and the numbers left for the model.
    """

    def __init__(self, sampler: Iterable[Any], extra: int) -> None:
        self._sampler, self._extra = sampler, extra

    def __iter__(self) -> Iterator[Any]:
        return self._buffered(iter(self._sampler))

    def _buffered(self, indices: Iterator[Any]) -> Iterator[Any]:
        ahead = deque(itertools.islice(indices, self._extra))
        for index in indices:
            ahead.append(index)
            yield ahead.popleft()
        yield from ahead


def _start_workers(loader: DataLoader[Any], extra: int) -> Any:
    return _with_sampler(loader, _ReadAhead(loader._index_sampler, extra))._get_iterator()


def _end_persistent_workers(loader: DataLoader[Any]) -> None:
    iterator, loader._iterator = loader._iterator, None
    if iterator is not None:
        iterator._shutdown_workers()  # type: ignore[attr-defined]


def _with_sampler(loader: DataLoader[Any], sampler: Iterable[Any]) -> DataLoader[Any]:
    twin = copy.copy(loader)
    del vars(twin)["_get_iterator"]
    vars(twin)["sampler" if loader.batch_sampler is None else "batch_sampler"] = sampler
    return twin


def is_worker_death(error: BaseException | None) -> bool:
    """Whether this is torch's report of a dead worker."""
    return isinstance(error, RuntimeError) and _DIED.match(str(error)) is not None


def find_worker_death(error: BaseException) -> tuple[BaseException, int | None] | None:
    """The outermost such report in an error's chain, and the worker's ``Process.exitcode``."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    deaths = list(filter(is_worker_death, chain))
    # macOS appends a signal's number, as in "Killed: 9".
    signals = {(signal.strsignal(n) or "").partition(":")[0]: -n for n in signal.Signals}
    for match in filter(None, (_DIED.match(str(each)) for each in deaths)):
        if code := int(match["code"]) if match["code"] else signals.get(match["signal"]):
            return deaths[0], code
    if not deaths:
        return None
    # No SIGCHLD arrives under forkserver, or once a Trainer has reset the signal handlers at the
    # end of an earlier run. Then only the iterator's Process objects know.
    frames = (frame for frame, _ in traceback.walk_tb(deaths[0].__traceback__))
    fetches = (frame.f_locals for frame in frames if frame.f_code.co_name == "_try_get_data")
    codes = (worker.exitcode for each in fetches for worker in each.get("failed_workers", ()))
    return deaths[0], next(codes, None)
