"""Callbacks that emit events on cue."""

import threading

from lightning_memguard.callbacks.base import GuardCallback


class Speaker(GuardCallback):
    """Emits the n-th `(kind, message)` after the n-th training batch."""

    def __init__(self, *script, rank=0, from_thread=False):
        super().__init__()
        self.script, self.rank, self.from_thread = script, rank, from_thread

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx >= len(self.script) or trainer.global_rank != self.rank:
            return
        if self.from_thread:
            thread = threading.Thread(target=self._emit, args=(trainer, *self.script[batch_idx]))
            thread.start()
            thread.join()
        else:
            self._emit(trainer, *self.script[batch_idx])
