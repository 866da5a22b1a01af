"""The member of ``MemGuard`` that calls the user's ``on_event``."""

import logging
import os
import pickle
import threading
import warnings
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_memguard.callbacks.base import GuardCallback
from lightning_memguard.events import Event
from lightning_memguard.user_text import attach, headline

_log = logging.getLogger("lightning_memguard")


class EventRelay(GuardCallback):
    """Calls a function with each event, and raises that function's error when the batch ends.

    The error cannot be raised where the event is made. That may be a watcher's thread, or the
    middle of a retry, which would take it for a failed fallback.
    """

    def __init__(self, on_event: Callable[[Event], object]) -> None:
        super().__init__()
        self._function = _UserFunction(on_event)
        self._error: BaseException | None = None
        self._training_thread: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_error": None, "_training_thread": None}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._training_thread = threading.get_ident()
        if self._function.call is None:
            warnings.warn(
                "MemGuard's on_event could not be pickled, so it is not called in this process. "
                "Under ddp_spawn, give a module-level function instead of a lambda or a closure.",
                stacklevel=1,
            )

    @override
    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._raise_error()

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_train_batch_end

    def finish(self, run_error: BaseException | None) -> None:
        """After the run's last event: raise an error that still waits, or add it to the run's."""
        self._training_thread = None
        if run_error is None:
            self._raise_error()
        elif (error := self._error) is not None:
            # Raising here would replace the run's error, and keep other callbacks from saving.
            self._error = None
            _log_error(error)
            attach(run_error, f"on_event also raised {headline(error)}")

    @override
    def _on_event(self, trainer: Trainer, event: Event) -> None:
        if self._function.call is None:
            return
        try:
            self._function.call(event)
        except (Exception, SystemExit) as error:
            is_kept = self._training_thread is not None and self._error is None
            if is_kept:
                self._error = error
            # A stalled run may never reach the end of its batch.
            if not is_kept or threading.get_ident() != self._training_thread:
                _log_error(error)

    def _raise_error(self) -> None:
        if (error := self._error) is not None:
            self._error = None
            raise error


def _log_error(error: BaseException) -> None:
    _log.error("MemGuard's on_event raised an error.", exc_info=error)


class _UserFunction:
    """Copies share the function. A pickle, as of hyperparameters, leaves out a lambda."""

    def __init__(self, call: Callable[[Event], object] | None) -> None:
        self.call = call
        self._is_on_trial = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "_UserFunction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A method's object may hold the guard, and so lead the trial back here.
        is_kept = not self._is_on_trial and self._pickles()
        return _UserFunction, (None,), {"call": self.call if is_kept else None}

    def _pickles(self) -> bool:
        self._is_on_trial = True
        try:
            with open(os.devnull, "wb") as nowhere:
                pickle.dump(self.call, nowhere)
        except Exception:
            return False
        finally:
            self._is_on_trial = False
        return True
