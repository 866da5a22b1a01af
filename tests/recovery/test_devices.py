"""What differs on a CUDA device. CI runs these on the mock."""

import contextlib
import itertools
import weakref

import pytest
import torch
from torch import nn

from lightning_memguard.recovery.errors import release_memory
from tests.recovery.models import WIDTH, Deep, assert_same_weights, batches, mlp
from tests.support import mock_cuda
from tests.support.plain_loop import compare_loops, run_loop
from tests.support.steps import oom, token_mean

pytestmark = pytest.mark.skipif(not mock_cuda.is_loaded(), reason="needs --mock-cuda")


@pytest.fixture(autouse=True)
def _cudnn_seems_on(monkeypatch):
    """To Python only: the mock has no cuDNN, so torch itself must go on without it."""
    monkeypatch.setattr(type(torch.backends.cudnn), "enabled", True)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(WIDTH, WIDTH, num_layers=2, dropout=0.3, batch_first=True)

    def forward(self, x):
        hidden = self.rnn(x)[0]
        return hidden - hidden.mean(0)  # So that no split is exact.


def recurrent_blocks():
    return Deep(body=lambda: nn.Sequential(Recurrent(), Recurrent(), mlp()))


def test_recurrent_layers_with_dropout_are_not_recomputed_and_a_retry_has_new_masks():
    """cuDNN draws those masks from a state of its own, which no rollback reaches."""
    limited, _ = compare_loops(recurrent_blocks, batches(3), start=2)
    assert "recompute_enabled" not in limited.kinds
    assert "cuDNN's recurrent layers have drawn new dropout masks" in limited.said("random_split")


def test_strict_mode_refuses_that_retry():
    limited, _ = compare_loops(recurrent_blocks, batches(3), start=2, strict=True)
    assert limited.results[-1].plan is None
    assert "cuDNN" in limited.results[-1].notes[0]


def test_the_device_is_synchronised_between_a_failed_backward_and_the_retry(monkeypatch):
    """Autograd joins side streams, such as DDP's, only after a pass that has succeeded."""
    order = []

    def fail(_):
        order.append("failure")
        raise oom()

    class FailsOnce(Deep):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            if not order:
                loss.register_hook(fail)
            order.append("forward")
            return loss

    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: order.append("synchronize"))
    run_loop(FailsOnce, batches(1))
    steps = [step for step, _ in itertools.groupby(order)]
    assert steps[:4] == ["forward", "failure", "synchronize", "forward"]


def test_a_zero_on_the_host_is_merged_with_losses_on_the_device():
    def early_zero(logits, y):
        if (y == -100).all():
            return torch.zeros((), dtype=torch.float64, requires_grad=True)
        return token_mean(logits, y)

    data = batches(2)
    for _, y in data:
        y[22:] = -100
    limited, free = compare_loops(lambda: Deep(early_zero), data)
    assert_same_weights(limited, free)


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError


def test_the_branches_that_a_failed_backward_pass_left_queued_are_freed():
    weight = torch.ones(1000, device="cuda", requires_grad=True)
    for _ in range(200):  # An accelerator's thread is seldom late.
        hidden = weight.sin()
        saved = weakref.ref(hidden.untyped_storage())
        with contextlib.suppress(torch.OutOfMemoryError):
            (hidden.cos() + FailsInBackward.apply(weight)).sum().backward()
        del hidden
        release_memory(weight.device, collect=lambda: False)
        assert saved() is None
