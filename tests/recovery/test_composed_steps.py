"""Steps composed of parts that couple rows: each ends on the free run's weights."""

import io
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.recovery.models import WIDTH, Deep, assert_same_weights, batches, mlp, was_split
from tests.support.losses import LOSSES
from tests.support.plain_loop import compare_loops

WARNINGS = {"inexact_split", "unverified_split", "random_split"}


class Attach(torch.autograd.Function):
    """Adds a loss in the backward pass alone, as some mixtures of experts do."""

    @staticmethod
    def forward(ctx, hidden, extra):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


def balance(h):
    shares = h.flatten(0, 1).softmax(-1)
    return (F.one_hot(shares.argmax(-1), WIDTH).double().mean(0) * shares.mean(0)).sum()


def borrowed_scale(h):
    """Only a rare row depends on the others."""
    is_new = h[:, :1, :1] > 0.55
    return torch.where(is_new, h * h.abs().mean(0), h)


def clipped_gradient(h):
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient * (1e-3 / gradient.norm()).clamp(max=1))
    return h


def rare_pairs(h):
    identity = (h[:, 0, 0].detach().abs() * 1e4).long() % 300
    return (torch.cdist(h[:, 0], h[:, 0] + 1) * (identity[:, None] == identity)).sum(1).mean()


def enqueue(model, h):
    model.queue = model.queue.to(h.device)
    loss = 0.1 * (h[:, 0] @ model.queue.T).logsumexp(1).mean()
    model.queue = torch.cat([h[:, 0].detach(), model.queue])[:64]
    return loss


def follow(model, h):
    model.teacher.weight.data.lerp_(model.last.weight.data, 0.1)
    return model.teacher(h).square().mean()


def anneal(model, h):
    model.optimizer.param_groups[0]["lr"] *= 0.9
    return 0


def count_rows(model, h):
    model.rows += len(h)
    return (model.rows > 250) * h.mean()


def keep_best(model, h):
    loss = h.square().mean()
    weighted, model.best = model.best * loss, min(model.best, loss.item())
    return weighted


def weigh_new(model, h):
    key = len(model.seen)
    model.seen.add(key)
    return 0.1 * key * h.mean()


LAYERS = {
    "mixup": lambda m, h: 0.7 * h + 0.3 * h.flip(0),
    "shuffled mixup": lambda m, h: 0.7 * h + 0.3 * h[torch.randperm(len(h))],
    "mixup by chance": lambda m, h: h + h.roll(1, 0) if random.random() < 0.5 else h,
    "centred": lambda m, h: h - h.mean(0),
    "scaled by the largest": lambda m, h: h / h.detach().abs().max().item(),
    "borrowed scale": lambda m, h: borrowed_scale(h),
    "batch norm": lambda m, h: m.norm(h),
    "dropout": lambda m, h: F.dropout(h, 0.1),
    "own generator": lambda m, h: h + 0.1 * torch.randn(h.shape, generator=m.noise).to(h.device),
    "loss in backward": lambda m, h: Attach.apply(h, 0.01 * balance(h)),
    "straight through": lambda m, h: h + (h.mean(0) - h.mean(0).detach()),
    "gradient by size": lambda m, h: h.detach() + (h - h.detach()) * (len(h) / 44),
    "clipped gradient": lambda m, h: clipped_gradient(h),
    "iterator": lambda m, h: h * (1 + 0.01 * next(m.counter)),
}
TERMS = {
    "top k": lambda m, h: h.square().mean((1, 2)).topk(min(24, len(h))).values.mean(),
    "negatives": lambda m, h: (h[:, 0] @ h[:, 1].T).logsumexp(1).mean(),
    "rare pairs": lambda m, h: rare_pairs(h),
    "small balance": lambda m, h: 1e-3 * balance(h),
    "variance": lambda m, h: 1e-2 * h[:, 0].var(0).mean(),
    "stacked pairs": lambda m, h: F.softplus(h[: len(h) // 2] - h[-(len(h) // 2) :]).mean(),
    "other count": lambda m, h: h[h > 0.3].square().mean(),
    "only when many": lambda m, h: h.mean() if (h[:, 0, 0] > -9).sum() > 30 else 0,
    "gradient of a sum": lambda m, h: 1e-3 * (h.sum() - h.sum().detach()),
    "gradient of a number": lambda m, h: 1e-3 * (h.sum() - h.sum().item()),
    "by position": lambda m, h: (h.mean((1, 2)) * torch.arange(len(h), device=h.device)).mean(),
    "by frequency": lambda m, h: m.words((h[..., 0] > 0).long()).square().mean(),
    "row count": count_rows,
    "best loss": keep_best,
    "set": weigh_new,
    "queue": enqueue,
    "teacher": follow,
    "schedule": anneal,
    "only when full": lambda m, h: h.square().mean() if len(h) == 44 else 0,
    "the largest": lambda m, h: 1e-9 * h.max(),
}
PARTS = [*LAYERS, *TERMS]


def composed(parts, loss="mean", zero_head=False):
    """`parts` maps a part's name to the batch from which it is used."""

    class Composed(Deep):
        def __init__(self):
            super().__init__(LOSSES[loss], lambda: mlp(6))
            self.norm = nn.BatchNorm1d(5).double() if "batch norm" in parts else None
            self.teacher = nn.Linear(WIDTH, 4).double().requires_grad_(False)
            self.queue, self.counter = torch.randn(64, WIDTH).double(), itertools.count()
            self.noise = torch.Generator().manual_seed(0)
            self.words = nn.Embedding(2, 3, scale_grad_by_freq=True).double()
            self.rows, self.best, self.seen = 0, 1.0, set()
            if zero_head:
                nn.init.zeros_(self.last.weight)

        def training_step(self, batch, index):
            used = [name for name, start in parts.items() if index >= start]
            h = self.first(batch[0])
            for name in [name for name in used if name in LAYERS]:
                h = LAYERS[name](self, h)
            h = self.body(h)
            terms = [TERMS[name](self, h) for name in used if name in TERMS]
            return self.loss(self.last(h), batch[1]) + sum(terms)

    return Composed


def assert_never_silent(limited, free):
    told = [index for index, message in limited.messages if message.kind in WARNINGS]
    differs = [index for index, gap in enumerate(limited.gaps(free)) if gap > 1e-10]
    assert min(told, default=len(free.states)) <= min(differs, default=len(free.states))


EXACT_PARTS = sorted(set(PARTS) - {"dropout"})


@pytest.mark.parametrize("part", EXACT_PARTS)
def test_a_coupled_step_ends_on_the_same_weights(part):
    assert_same_weights(*compare_loops(composed({part: 0}), batches(3), share=0.7))


@pytest.mark.parametrize("part", EXACT_PARTS)
def test_so_does_one_whose_part_starts_after_splits_have_passed(part):
    limited, free = compare_loops(composed({part: 3}), batches(5), share=0.7)
    assert_same_weights(limited, free)
    assert was_split(limited)[:3] == [False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_without_offloading_no_part_changes_the_weights_in_silence(part):
    make = composed({part: 2})
    assert_never_silent(*compare_loops(make, batches(4), offload=False, recompute=False, share=0.7))


@pytest.mark.parametrize("part", ["gradient by size", "gradient of a sum"])
def test_gradients_that_do_not_fit_to_be_compared_earn_no_unchanged(part):
    rows = [t.repeat_interleave(20, 1) for t in batches(1, 2)[0]]
    make, long_rows = composed({part: 0}), [rows] * 2
    assert_never_silent(*compare_loops(make, long_rows, offload=False, share=0.75))
    assert_same_weights(*compare_loops(make, long_rows, share=0.75))


@pytest.mark.parametrize("part", ["mixup", "centred", "shuffled mixup", "scaled by the largest"])
def test_a_coupling_behind_a_layer_that_starts_at_zero_is_found(part):
    class Frozen(composed({part: 0}, zero_head=True)):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.0)

    limited, _ = compare_loops(Frozen, batches(2))
    assert not any(was_split(limited))


def test_what_the_step_advances_or_writes_happens_once():
    class Schedule:
        steps = 0

        def advance(self):
            self.steps += 1

    class Busy(Deep):
        def __init__(self):
            super().__init__()
            self.counter, self.schedule, self.file = itertools.count(), Schedule(), io.StringIO()

        def training_step(self, batch, index):
            self.schedule.advance(), self.file.write(f"{next(self.counter)} {len(batch[0])};")
            return super().training_step(batch, index)

    limited, free = compare_loops(Busy, batches(3))
    assert_same_weights(limited, free)
    assert (limited.module.schedule.steps, limited.module.file.getvalue()) == (3, "0 44;1 44;2 44;")


@pytest.mark.slow
@settings(max_examples=20, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(
    parts=st.dictionaries(st.sampled_from(PARTS), st.sampled_from([0, 2, 4]), max_size=3),
    loss=st.sampled_from(["mean", "sum over a constant", "ignore_index", "masked by hand"]),
    zero_head=st.booleans(),
    share=st.sampled_from([0.3, 0.5, 0.7]),
    start=st.sampled_from([0, 1]),
    accumulate=st.sampled_from([1, 2]),
    offload=st.booleans(),
    strict=st.booleans(),
)
def test_no_step_differs_unless_nothing_exact_is_left(parts, loss, zero_head, strict, **options):
    make = composed(parts, loss, zero_head)
    limited, free = compare_loops(make, batches(6), strict=strict, **options)
    assert_never_silent(limited, free)
    assert not (strict and limited.kinds & WARNINGS)
    if options["offload"] and "dropout" not in parts:
        assert_same_weights(limited, free)
