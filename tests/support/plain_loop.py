"""A training loop without Lightning, on which most of recovery's tests run."""

import math
import random
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from lightning_memguard.offloading.offloader import Offloader
from lightning_memguard.recovery.attempts import StepContext
from lightning_memguard.recovery.engine import Engine
from lightning_memguard.recovery.gradients.sync import GradientSync
from lightning_memguard.recovery.messages import events_of
from lightning_memguard.recovery.options import Options
from lightning_memguard.recovery.profile import StepProfile
from lightning_memguard.recovery.state import RecoveryState
from lightning_memguard.recovery.step import Step
from lightning_memguard.user_text import plain
from tests.support import mock_cuda
from tests.support.memory_limit import MemoryLimit

DEVICE = torch.device("cuda", 0) if mock_cuda.is_loaded() else torch.device("cpu")


class NoLogs:
    def passing(self):
        return nullcontext()

    def holding(self):
        return nullcontext({})

    def muted(self):
        return nullcontext()

    def send(self, calls):
        pass

    def roll_back(self):
        pass

    def close(self):
        pass


class PlainStep(Step):
    """Calls `module.training_step(batch, index)`, and steps an optimizer every `accumulate`."""

    stage, runs_backward, device = "train", True, DEVICE

    def __init__(self, module, optimizer, accumulate=1):
        self.module, self.optimizer, self.accumulate = module, optimizer, accumulate
        self.logs, self.sync = NoLogs(), GradientSync()
        self._parameters = list(module.parameters())

    def begin(self, index):
        self._index, self._must_clear = index, index % self.accumulate == 0
        self.clears_all_gradients = self._must_clear

    def forward(self, batch):
        return self.module.training_step(batch, self._index)

    def loss(self, output):
        loss = output["loss"] if isinstance(output, dict) else output
        return None if loss is None else loss / self.accumulate

    def zero_grad(self):
        if self._must_clear:
            self.optimizer.zero_grad()
            self._must_clear = False

    def backward(self, loss):
        loss.backward()

    def keeps_gradients(self):
        return not self._must_clear

    def parameters(self):
        return self._parameters


@dataclass
class Run:
    """What a loop has done.

    Attributes:
        states: The module's state after each batch.
        results: What became of each batch; None if it ran as usual. The last has no plan if it
            gave up.
        messages: Pairs of a batch's index and an event.
        peak_bytes: The most that one batch has allocated.
    """

    module: torch.nn.Module
    states: list
    results: list
    messages: list
    peak_bytes: int

    @property
    def kinds(self):
        return {message.kind for _, message in self.messages}

    def said(self, kind):
        return "\n".join(plain(each.text) for _, each in self.messages if each.kind == kind)

    def gaps(self, other):
        """The largest difference from another run after each batch."""
        pairs = zip(self.states, other.states, strict=False)
        return [float((a - b).abs().nan_to_num(math.inf).max()) for a, b in pairs]


def _to_device(batch):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to(DEVICE, copy=True), batch)


def make_engine(step, options):
    def long_lived():
        parameters = step.parameters()
        return [*parameters, *(each.grad for each in parameters if each.grad is not None)]

    offloader = Offloader(directory=options.offload_dir, long_lived=long_lived)
    profile, offloader = StepProfile(step.module), offloader if options.offload else None
    return Engine(StepContext(step, options, RecoveryState(), profile, offloader, lambda _: None))


def run_loop(
    make,
    batches,
    *,
    limit_bytes=None,
    start=0,
    accumulate=1,
    guarded=True,
    is_lasting=False,
    **options,
):
    """Train `make()`. With `limit_bytes`, the batches from `start` on have that limit.

    It counts what one batch allocates, or with `is_lasting` what earlier ones have left as well.
    """
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    module = make().to(DEVICE)
    step = PlainStep(module, module.configure_optimizers(), accumulate)
    engine = make_engine(step, Options(**options))
    run = Run(module, [], [], [], 0)
    for index, batch in enumerate(map(_to_device, batches)):
        step.begin(index)
        if not (is_lasting and index):
            limit = MemoryLimit()
        limit.limit_bytes = limit_bytes if limit_bytes and index >= start else math.inf
        with nullcontext() if limit_bytes is None else limit:
            if guarded:
                result = engine.run(batch)[1]
            else:
                _run_bare(step, batch)
        run.peak_bytes = max(run.peak_bytes, limit.peak_bytes)
        if guarded:
            run.results.append(result)
            if result is not None and result.plan is None:
                break
            events = events_of(result, "train", "", index) if result else ()
            run.messages += [(index, each) for each in events]
        if (index + 1) % accumulate == 0:
            step.optimizer.step()
        values = module.state_dict().values()
        run.states.append(torch.cat([value.flatten().double().cpu() for value in values]))
    return run


def _run_bare(step, batch):
    loss = step.loss(step.forward(batch))
    step.zero_grad()
    if loss is not None:
        step.backward(loss)


def compare_loops(make, batches, *, share=0.6, start=0, accumulate=1, **options):
    """A run with a share of the free run's peak memory, and that free run."""
    free = run_loop(make, batches, limit_bytes=math.inf, accumulate=accumulate, guarded=False)
    limit_bytes = share * free.peak_bytes
    limited = run_loop(
        make, batches, limit_bytes=limit_bytes, start=start, accumulate=accumulate, **options
    )
    assert any(limited.results), "the limit never struck"
    return limited, free
