"""What the monitor assumes of Lightning's private names.

The step axis is also compared with `self.log` in tests/callbacks/test_memory_monitor.py. Two real
ranks use the store and the parts of a DTensor in tests/callbacks/test_monitor_ranks.py.
"""

import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_memguard._compat.steps import is_accumulating, logged_step
from lightning_memguard._compat.tracking import dense_parts
from tests.callbacks.models import Model, loader
from tests.support.trainers import quiet_trainer


def test_the_step_advances_after_each_batch_that_ends_an_accumulation():
    seen = []

    def look(trainer, *_):
        seen.append((logged_step(trainer), is_accumulating(trainer)))

    trainer = quiet_trainer(LambdaCallback(on_train_batch_end=look), accumulate_grad_batches=2)
    trainer.fit(Model(), loader(3))
    assert seen == [(0, True), (0, False), (1, False)]
    assert logged_step(trainer) == 2


def test_an_uncoalesced_sparse_tensor_shows_its_parts():
    sparse = torch.sparse_coo_tensor([[1, 1]], [3.0, 4.0], (5,), check_invariants=True)
    assert [part.tolist() for part in dense_parts(sparse)] == [[[1, 1]], [3.0, 4.0]]
