"""Steps composed of parts that couple rows: each ends on the free run's weights, or says so."""

import io
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.recovery.models import WIDTH, Deep, assert_same_weights, batches, mlp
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


@pytest.mark.parametrize("part", sorted(set(PARTS) - {"iterator", "teacher"}))
def test_while_an_exact_fallback_is_left_a_coupled_step_takes_it(part):
    limited, free = compare_loops(composed({part: 0}), batches(), strict=True, share=0.7)
    assert_same_weights(limited, free)


@pytest.mark.parametrize("part", ["gradient by size", "gradient of a sum"])
def test_gradients_that_do_not_fit_to_be_compared_earn_no_unchanged(part):
    make, long_rows = composed({part: 0}), [[t.repeat_interleave(20, 1) for t in batches(1, 2)[0]]]
    limited, _ = compare_loops(make, long_rows, offload=False, share=0.75)
    assert "uses a detached value" in limited.said("unverified_split")
    assert_same_weights(*compare_loops(make, long_rows, share=0.75))


@pytest.mark.parametrize("part", PARTS)
def test_a_part_that_starts_once_the_checks_have_become_rare_is_told_at_once(part):
    make = composed({part: 5})
    limited, free = compare_loops(make, batches(7), offload=False, recompute=False, share=0.7)
    assert len(limited.states) == 7
    assert_never_silent(limited, free)


@pytest.mark.parametrize("part", ["mixup", "centred", "shuffled mixup", "scaled by the largest"])
def test_a_coupling_behind_a_layer_that_starts_at_zero_is_found(part):
    limited, free = compare_loops(composed({part: 0}, zero_head=True), batches(1))
    assert_same_weights(limited, free)


@pytest.mark.parametrize("zero_head", [False, True])
def test_an_iterator_is_named_and_spared_by_watching_every_step(zero_head):
    limited, _ = compare_loops(composed({"iterator": 0}, zero_head=zero_head), batches(1))
    assert "offload='always'" in limited.said("inexact_split")
    assert_same_weights(*compare_loops(composed({"iterator": 0}), batches(), offload="always"))


@pytest.mark.parametrize("offload", [True, False])
@pytest.mark.parametrize(
    ("name", "advance"),
    [
        ("counter", lambda model: next(model.counter)),
        ("schedule.steps", lambda model: model.schedule.advance()),
    ],
)
def test_what_the_step_advances_is_named_before_it_shows_in_the_loss(name, advance, offload):
    class Schedule:
        steps = 0

        def advance(self):
            self.steps += 1
            return self.steps

    class WarmsUp(Deep):
        def __init__(self):
            super().__init__()
            self.counter, self.schedule = itertools.count(), Schedule()

        def training_step(self, batch, index):
            return super().training_step(batch, index) * (1 + (advance(self) > 100))

    limited, _ = compare_loops(WarmsUp, batches(1), offload=offload)
    assert f"advances {name}" in limited.said("unverified_split")
    assert type(limited.module.counter) is itertools.count


def test_an_open_file_and_a_number_that_is_only_set_are_no_cause_for_a_warning():
    class Writes(Deep):
        def __init__(self):
            super().__init__()
            self.file, self.status = io.StringIO(), SimpleNamespace(rows=0)

        def training_step(self, batch, index):
            self.status.rows = len(batch[0])
            self.file.write("a step")
            return super().training_step(batch, index)

    assert_same_weights(*compare_loops(Writes, batches()))


def test_the_event_says_what_changed_in_the_user_s_terms():
    limited, _ = compare_loops(composed({"negatives": 0}), batches(1), offload=False, share=0.7)
    assert "each row now sees 21 other rows, such as negatives, not 43" in limited.said(
        "inexact_split"
    )


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(
    parts=st.dictionaries(st.sampled_from(PARTS), st.sampled_from([0, 2, 6]), max_size=3),
    loss=st.sampled_from(["mean", "sum over a constant", "ignore_index", "masked by hand"]),
    zero_head=st.booleans(),
    share=st.sampled_from([0.3, 0.5, 0.7]),
    start=st.sampled_from([0, 3]),
    accumulate=st.sampled_from([1, 2]),
    offload=st.booleans(),
    strict=st.booleans(),
)
def test_no_step_differs_in_silence(parts, loss, zero_head, strict, **options):
    make = composed(parts, loss, zero_head)
    limited, free = compare_loops(make, batches(8), strict=strict, **options)
    assert_never_silent(limited, free)
    assert not (strict and limited.kinds & WARNINGS)
