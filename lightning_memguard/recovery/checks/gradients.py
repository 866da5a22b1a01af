"""Compares the gradient of a few rows together with their gradient apart.

Values do not show a coupling in the backward pass, nor one behind a layer that starts at zero.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lightning_memguard.recovery.batches.micro_batch import Group, MicroBatch
from lightning_memguard.recovery.checks.dry_runs import DryRuns
from lightning_memguard.recovery.gradients.ledgers import intercepting
from lightning_memguard.recovery.reductions.forward_pass import ForwardRunner
from lightning_memguard.recovery.reductions.loss_weights import count_of
from lightning_memguard.recovery.reductions.rules import Rule

_SAMPLED_ELEMENTS = 4096
# Gradients carry more rounding than values, and a tiny one carries that of its larger terms.
_SLACK, _SMALLEST_SHARE = 10, 1e-2

Samples = dict[int, Tensor]


def gradients_agree(
    runner: ForwardRunner, dry_runs: DryRuns, group: Group, rule: Rule, tolerance: float
) -> bool | None:
    """``None`` if the rows do not fit together. No parameter's ``.grad`` is touched."""
    if dry_runs.setting is None:
        return None
    setting = replace(dry_runs.setting, grad=True)
    together: Samples = {}
    apart: Samples = {}
    total = dry_runs.call(partial(_add, runner, group.together, rule, None, together), setting)
    if not total:
        return None
    for part in group.apart:
        if dry_runs.call(partial(_add, runner, part, rule, total, apart), setting) is None:
            return None
    sizes = {index: float(sample.abs().max()) for index, sample in together.items()}
    floor = _SMALLEST_SHARE * max(sizes.values(), default=0.0)
    for index in together.keys() | apart.keys():
        gap = torch.as_tensor(together.get(index, 0.0) - apart.get(index, 0.0)).abs().max()
        if not gap <= _SLACK * tolerance * max(sizes.get(index, 0.0), floor):
            return False
    return True


def _add(
    runner: ForwardRunner, part: MicroBatch, rule: Rule, total: float | None, samples: Samples
) -> float | None:
    """Add samples of a part's weighted gradient, and return its count."""

    def take_sample(index: int, gradient: Tensor) -> bool:
        samples[index] = samples.get(index, 0.0) + _sample(gradient)
        return False

    step, parameters, done = runner.step, runner.parameters, runner.run(part)
    loss, value = step.loss(done.output), done.outcome.loss
    if loss is None or value is None or (count := count_of(rule, value)) is None:
        return None
    if count and loss.requires_grad:
        weight = 1.0 if total is None or rule.kind == "sum" else count / total
        with (
            intercepting(parameters, range(len(parameters)), take_sample),
            step.sync.no_collectives(),
        ):
            step.backward(loss * weight)
    return count


def _sample(gradient: Tensor) -> Tensor:
    gradient = gradient.detach()
    dense = torch.sparse.sum(gradient, 0).to_dense() if gradient.is_sparse else gradient
    values = dense.flatten()[:: (dense.numel() // _SAMPLED_ELEMENTS) | 1]
    return (values.real if values.is_complex() else values).to("cpu", copy=True).double()
