"""Small float64 models whose memory can be limited, and a comparison with their free run."""

import copy
import gc
import logging
from collections import Counter
from contextlib import contextmanager

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from lightning_memguard import OOMRecovery
from tests.support.memory_limit import LimitedSteps
from tests.support.trainers import quiet_trainer

OOM_TEXT = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 15.77 GiB of "
    "which 1.10 GiB is free. Including non-PyTorch memory, this process has 14.66 GiB memory in "
    "use. Of the allocated memory 14.10 GiB is allocated by PyTorch, and 110.00 MiB is reserved by "
    "PyTorch but unallocated."
)


def oom():
    return torch.OutOfMemoryError(OOM_TEXT)


class Limit(logging.Filter):
    """Raises by hand in a pass of more than `rows` rows, so that only the last resort is left.

    It is no model of memory: `memory_limit.py` has that. Recovery does not look into objects of
    the logging package, so its counts are no side effect of the step.
    """

    def __init__(self, rows=None, phase="forward", without_grad=None):
        self.rows, self.phase, self.without_grad = rows, phase, without_grad
        self.passes, self.failures = [], 0

    def __call__(self, hidden):
        with_grad = torch.is_grad_enabled()
        if with_grad:
            self.passes.append(len(hidden))
        most = self.rows if with_grad else self.without_grad
        if most is not None and len(hidden) > most:
            if self.phase == "forward" or not with_grad:
                self.fail()
            hidden.register_hook(self.fail)
        return hidden

    def fail(self, *_):
        self.failures += 1
        raise oom()


class FailAt(TorchDispatchMode):
    """Runs out of memory once, at the n-th operation that is no view."""

    def __init__(self, n):
        super().__init__()
        self.n, self.seen, self.operation = n, 0, None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten" and not func.is_view:
            self.seen += 1
            if self.seen == self.n:
                self.operation = str(func)
                raise oom()
        return func(*args, **(kwargs or {}))


def masked_mean(values, mask, floor=lambda count: count):
    return (values * mask).sum() / floor(mask.sum())


def token_losses(logits, y):
    return F.cross_entropy(logits.transpose(1, 2), y, reduction="none")


def token_mean(logits, y, **options):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten(), **options)


class Net(pl.LightningModule):
    """Labels each of a row's five positions. `limit` raises between its two layers."""

    def __init__(self, limit=None, loss=token_mean, middle=nn.Tanh):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last = nn.Linear(3, 6), middle(), nn.Linear(6, 4)
        self.limit, self.loss = limit or Limit(), loss
        self.double()

    def forward(self, x):
        return self.last(self.limit(self.middle(self.first(x))))

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def padded_data(rows, *, empty_rows=False, dtype=torch.float64):
    """The first rows of every eleven are unpadded, so that a few rows alone would mislead."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(rows, 5, 3, generator=generator, dtype=dtype)
    y = torch.randint(4, (rows, 5), generator=generator)
    lengths = torch.randint(1, 6, (rows,), generator=generator)
    position = torch.arange(rows) % 11
    lengths[position < 4] = 5
    if empty_rows:
        lengths[(position > 5) & (position < 10)] = 0
    y[torch.arange(5) >= lengths[:, None]] = -100
    return TensorDataset(x, y)


def loader(batches=4, batch_size=11, **options):
    return DataLoader(padded_data(batches * batch_size, **options), batch_size=batch_size)


def as_loader(batches):
    return DataLoader(batches, batch_size=None)


def weights(module):
    return torch.cat([value.flatten().double().cpu() for value in module.state_dict().values()])


def distance(a, b):
    return float((weights(a) - weights(b)).abs().max())


def kinds(guard):
    return Counter(event.kind for event in guard.events)


def messages(guard, kind):
    return [event.message for event in guard.events if event.kind == kind]


def fit(model, data=None, *callbacks, ckpt_path=None, **options):
    trainer = quiet_trainer(*callbacks, **options)
    torch.manual_seed(2)
    trainer.fit(model, loader() if data is None else data, ckpt_path=ckpt_path)
    return trainer


def compare(make, limit, data=None, guard=None, **options):
    """Fit `make(limit)` under a guard and `make(Limit())` free. Returns guard and both models."""
    guard, limited, free = guard or OOMRecovery(), make(limit), make(Limit())
    fit(free, data, **options)
    fit(limited, data, guard, **options)
    assert kinds(guard)["oom_recovered"], "the limit never struck"
    return guard, limited, free


def assert_exact(make, limit, data=None, guard=None, **options):
    guard, limited, free = compare(make, limit, data, guard, **options)
    assert distance(limited, free) < 1e-10
    assert not messages(guard, "inexact_split")
    return guard, limited, free


def assert_exact_under_cap(make, data=None, *, share=0.7, start=2, guard=None, **options):
    """Fit `make(None)` with a share of its free run's bytes, from batch number `start` on."""
    guard, limited, free, meter = guard or OOMRecovery(), make(None), make(None), LimitedSteps()
    fit(free, data, meter, **options)
    fit(limited, data, LimitedSteps(share * meter.peak_bytes, start), guard, **options)
    assert kinds(guard)["oom_recovered"], "memory never ran out"
    assert distance(limited, free) < 1e-10
    assert set(kinds(guard)) <= {"oom_recovered", "offload_enabled", "recompute_enabled"}
    return guard, limited, free


def assert_refused(make, limit, data=None, **options):
    """The last resort does not split the step unless asked to. Returns that run's guard."""
    with pytest.raises(torch.OutOfMemoryError, match="allow_inexact_split=True"):
        fit(make(copy.deepcopy(limit)), data, OOMRecovery(amp=False), **options)
    guard = OOMRecovery(allow_inexact_split=True)
    fit(make(limit), data, guard, **options)
    assert kinds(guard)["inexact_split"]
    return guard


@contextmanager
def quick_collections():
    """For a capped process: what the free run has left is neither walked nor freed."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class EveryOperation(pl.Callback):
    """Fails the last batch of epoch n at the n-th operation of its closure, with no plan made.

    Attributes:
        struck: The operation that failed in each epoch, or None if the step had fewer.
    """

    def __init__(
        self,
        guard,
    ):
        self.guard, self.struck = guard, []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.guard._state.searches.clear()
        if batch_idx + 1 < trainer.num_training_batches:
            return
        loop = trainer.fit_loop.epoch_loop.automatic_optimization
        original, fault = loop._make_closure, FailAt(trainer.current_epoch + 1)

        def make_closure(*args):
            loop._make_closure = original
            closure = original(*args)
            step = closure._step_fn

            def failing_step():
                with fault:
                    result = step()
                self.struck.append(fault.operation)
                return result

            closure._step_fn = failing_step
            return closure

        loop._make_closure = make_closure
