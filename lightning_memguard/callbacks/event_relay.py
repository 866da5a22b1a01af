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

_LOG, _RAISED = logging.getLogger("lightning_memguard"), "MemGuard's on_event raised an error."


class EventRelay(GuardCallback):
    """Raises the function's error when the batch ends, and not in a watcher's thread or a retry."""

    def __init__(self, function: Callable[[Event], object] | None) -> None:
        super().__init__()
        self._function, self._is_on_trial = function, False
        self._error: BaseException | None = None
        self._training_thread: int | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "EventRelay":
        return EventRelay(self._function)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle, as of hyperparameters, leaves out a function that does not pickle."""
        # A method's object may hold the guard, and so lead the trial back here.
        function = None if self._is_on_trial else self._function
        self._is_on_trial = True
        try:
            with open(os.devnull, "wb") as nowhere:
                pickle.dump(function, nowhere)
        except Exception:
            function = None
        finally:
            self._is_on_trial = False
        return EventRelay, (None,), {"_function": function}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._training_thread = threading.get_ident()
        if self._function is None:
            problem = "MemGuard's on_event could not be pickled, so this process does not call it."
            warnings.warn(f"{problem} Under ddp_spawn, give a module-level function.", stacklevel=1)

    @override
    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_train_batch_end

    def finish(self, run_error: BaseException | None) -> None:
        """After the run's last event: raise an error that still waits, or add it to the run's."""
        error, self._error, self._training_thread = self._error, None, None
        if error is not None:
            if run_error is None:
                raise error
            # Raising would replace the run's error, and keep other callbacks from saving.
            _LOG.error(_RAISED, exc_info=error)
            attach(run_error, f"on_event also raised {headline(error)}")

    @override
    def _on_event(self, trainer: Trainer, event: Event) -> None:
        try:
            if self._function is not None:
                self._function(event)
        except (Exception, SystemExit) as error:
            if self._training_thread is not None and self._error is None:
                self._error = error
                if threading.get_ident() == self._training_thread:
                    return
            _LOG.error(_RAISED, exc_info=error)  # A stalled run may never end its batch.
