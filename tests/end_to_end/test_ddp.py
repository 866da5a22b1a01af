"""Under DDP a rank recovers alone, or raises at once."""

import contextlib
import gc
import math
import os
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn

from lightning_memguard import MemGuard, OOMRecovery
from lightning_memguard.recovery import fallbacks
from tests.end_to_end.test_no_targets import Routed, routed_batches
from tests.end_to_end.test_recompute import Deep
from tests.support.isolation import run_isolated
from tests.support.memory_limit import LimitedSteps
from tests.support.ranks import free_port, run_ranks
from tests.support.steps import (
    EveryOperation,
    Limit,
    Net,
    as_loader,
    kinds,
    loader,
    messages,
    token_mean,
    weights,
)
from tests.support.torch_features import needs_fsdp2
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.cpu_only


class Synced(Net):
    """Has a buffer that differs between ranks, and logs across them."""

    def __init__(self, limit):
        super().__init__(limit)
        self.register_buffer("shift", torch.zeros((), dtype=torch.float64))
        self.logged = []

    def forward(self, x):
        return super().forward(x + self.shift)

    def training_step(self, batch, batch_idx):
        self.log("input", batch[0].mean(), sync_dist=True, on_epoch=True)
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss, sync_dist=True, on_epoch=True)
        self.log("hundred", 100.0, sync_dist=True, on_step=False, on_epoch=True)
        return loss

    def on_after_backward(self):
        self.logged.append(float(self.trainer.callback_metrics["loss"]))

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self.logged += [float(metrics[key]) for key in ("input_epoch", "loss_epoch", "hundred")]

    def on_train_batch_end(self, *_):
        self.shift += 0.1 * (self.global_rank + 1)

    def validation_step(self, batch, batch_idx):
        self.log("val", token_mean(self(batch[0]), batch[1]), sync_dist=True, on_step=True)

    def on_validation_end(self):
        self.logged.append(float(self.trainer.callback_metrics["val"]))


class Unused(Synced):
    """One head is never used, one only on rank 1, and one only by an output beside the loss."""

    def __init__(self, limit):
        super().__init__(limit)
        self.never, self.rank_1, self.beside = (nn.Linear(4, 4).double() for _ in range(3))

    def forward(self, x):
        z = super().forward(x)
        return self.rank_1(z) if self.global_rank else z

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return {"loss": loss, "beside": self.beside(batch[0][:, :4, 0])}


class LateLimit(Limit):
    """Leaves the first step alone."""

    def __call__(self, hidden):
        return super().__call__(hidden) if self.passes else self.passes.append(0) or hidden


def train(model, *callbacks, accumulate=1, batches=8, epochs=2, data=None, **ddp):
    # Tiny buckets, so that a failure leaves some all-reduces begun and others not.
    strategy = DDPStrategy(bucket_cap_mb=1e-4, **ddp)
    trainer = quiet_trainer(
        *callbacks,
        strategy=strategy,
        devices=2,
        use_distributed_sampler=data is None,
        max_epochs=epochs,
        accumulate_grad_batches=accumulate,
    )
    before = collectives()
    trainer.fit(model, data or loader(batches), loader(2) if isinstance(model, Synced) else None)
    return collectives() - before


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group() if dist.is_initialized() else 0


def connect():
    gc.freeze()
    fallbacks.WAIT_S = 0
    train(Net(), batches=2, epochs=1)
    return dist.get_rank()


VARIANTS = {
    "plain": (Synced, Limit, {}),
    "accumulation": (Synced, Limit, {"accumulate": 3}),
    "bucket views": (Synced, Limit, {"gradient_as_bucket_view": True}),
    "bucket views, accumulation": (
        Synced,
        Limit,
        {"gradient_as_bucket_view": True, "accumulate": 2},
    ),
    "unused": (Unused, Limit, {"find_unused_parameters": True}),
    "unused, accumulation": (Unused, Limit, {"find_unused_parameters": True, "accumulate": 2}),
    "static graph": (Synced, LateLimit, {"static_graph": True}),
}
# For each rank, what it holds and where it fails.
FAULTS = [
    [None, None],
    [(3, "forward", 4), None],
    [None, (3, "backward")],
    [(6, "backward"), (2, "forward")],
]


class Forgets(pl.Callback):
    """Makes every batch fail anew, rather than only the first."""

    def __init__(self, guard):
        self.guard = guard

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.current_epoch == 0:
            self.guard._state.searches.clear()


def against_the_free_run(variant):
    rank, (make, limit, options) = connect(), VARIANTS[variant]
    free = make(Limit())
    expected = train(free, **options)
    results = []
    for faults in FAULTS:
        guard, model = OOMRecovery(), make(limit(*faults[rank] or ()))
        added = train(model, guard, Forgets(guard), **options) - expected
        gap = float((weights(model) - weights(free)).abs().max())
        logs_agree = np.allclose(model.logged, free.logged, rtol=1e-6)
        results.append((gap, logs_agree, added, {(e.kind, e.rank) for e in guard.events}))
    return results


@pytest.mark.parametrize(
    "variant",
    [
        name if name in ("accumulation", "unused") else pytest.param(name, marks=pytest.mark.slow)
        for name in VARIANTS
    ],
)
def test_any_ranks_recover_with_no_added_collective(variant):
    ranks = run_ranks(against_the_free_run, variant, timeout=90)
    for faults, *results in zip(FAULTS, *ranks, strict=True):
        for gap, logs_agree, added, _ in results:
            assert (gap < 1e-10, logs_agree, added) == (True, True, 0), faults
        assert results[0][3] == {("oom_recovered", rank) for rank in (0, 1) if faults[rank]}


def at_every_operation(count):
    rank, guard, free, model = connect(), OOMRecovery(), Net(), Net()
    faults = EveryOperation(guard)
    train(free, batches=4, epochs=count)
    train(model, guard, *[faults][:rank], batches=4, epochs=count)
    return faults.struck, float((weights(model) - weights(free)).abs().max())


def test_an_oom_at_every_operation_up_to_the_first_gradient():
    (_, healthy), (struck, failing) = run_ranks(at_every_operation, 11)
    assert {"aten.addmm.default", "aten.mm.default"} <= set(struck)
    assert max(healthy, failing) < 1e-10


class GathersInValidation(Net):
    def validation_step(self, batch, batch_idx):
        self.log("mean", self.all_gather(self(batch[0]).mean()).mean())


def validate_with_a_collective():
    rank, results = connect(), []
    for callbacks in ([], [*[LimitedSteps(12_000, start=1)][:rank], guard := OOMRecovery()]):
        trainer = quiet_trainer(*callbacks, strategy="ddp", devices=2, num_sanity_val_steps=0)
        trainer.fit(GathersInValidation(), loader(2, 2), loader(8, 34))
        results.append(float(trainer.callback_metrics["mean"]))
    return results, {event.kind for event in guard.events if event.rank == rank}


def test_a_validation_step_with_a_collective_runs_whole():
    (_, healthy), ((free, limited), kinds) = run_ranks(validate_with_a_collective)
    assert (limited, healthy, "oom_recovered" in kinds) == (free, set(), True)


def recomputed():
    rank, make = connect(), partial(Deep, extra=partial(nn.BatchNorm1d, 5))
    free, model = make(None), make(10_000 if rank else None)
    train(free)
    train(model, OOMRecovery())
    return float((weights(model) - weights(free)).abs().max())


def test_one_rank_recomputes_batch_norm():
    assert max(run_ranks(recomputed)) < 1e-10


def without_targets():
    rank, gaps = connect(), []
    for views, accumulate in [(False, 1), (True, 1), (False, 3)]:
        options = {
            "find_unused_parameters": True,
            "gradient_as_bucket_view": views,
            "accumulate": accumulate,
            # Only rank 1 reaches the expert; with accumulation, in a batch that is not synced.
            "data": routed_batches(routes=rank == 1),
        }
        free, model, meter = Routed(None), Routed(None), LimitedSteps()
        train(free, meter, **options)
        limit = LimitedSteps(0.7 * meter.peak_bytes if rank else math.inf, start=2)
        train(model, limit, OOMRecovery(), **options)
        gaps.append(float((weights(model) - weights(free)).abs().max()))
    return max(gaps)


@pytest.mark.slow
def test_a_parameter_that_only_rows_without_targets_reach_is_reduced():
    assert max(run_ranks(without_targets)) < 1e-10


class Gathers(Net):
    def training_step(self, batch, batch_idx):
        self.all_gather(batch[0].mean())
        return super().training_step(batch, batch_idx)


class ByList(Net):
    def __init__(self, limit):
        super().__init__(limit)
        self.penalised = [self.first.weight]

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.penalised[0].square().sum()


class ReducesInBackward(Net):
    def forward(self, x):
        z = super().forward(x)
        if z.requires_grad:
            z.register_hook(lambda grad: dist.all_reduce(grad.sum()))
        return z


def doomed(make, fault, options):
    rank = connect()
    guard, model = OOMRecovery(), make(Limit(*fault) if rank == 1 else Limit())
    try:
        train(model, guard, **options)
    except Exception as error:
        return type(error).__name__, str(error), model.global_step
    finally:
        # The process ending is what frees the other rank.
        if rank == 1:
            dist.destroy_process_group()


@pytest.mark.parametrize(
    ("make", "fault", "options", "reason"),
    [
        (Gathers, (3,), {}, "collective"),
        (ReducesInBackward, (3,), {}, "collective"),
        (Net, (3,), {"static_graph": True}, "static_graph"),
        (ByList, (3, "backward"), {}, "from their modules"),
        (Net, (0, "backward"), {}, "A single row failed too"),
    ],
)
def test_what_cannot_recover_raises_at_once_and_no_rank_steps(
    make, fault, options, reason, tmp_path
):
    waiting, failing = run_ranks(doomed, make, fault, options, timeout=60)
    assert failing[0] == "OutOfMemoryError"
    assert reason in failing[1]
    assert waiting[2] == failing[2] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["memguard-oom-step=0-rank=1.ckpt"]


def spawned(port):
    os.environ.update(MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    guard, free, model = MemGuard(), Net(), Net(Limit(3, "backward"))
    quiet_trainer(strategy="ddp_fork", devices=2).fit(free, loader(8))
    quiet_trainer(guard, strategy="ddp_spawn", devices=2).fit(model, loader(8))
    ranks = {event.rank for event in guard.events if event.kind == "oom_recovered"}
    return float((weights(model) - weights(free)).abs().max()), ranks


def forked_and_doomed(port):
    os.environ.update(MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    with contextlib.suppress(torch.multiprocessing.ProcessRaisedException):
        quiet_trainer(MemGuard(), strategy="ddp_fork", devices=2).fit(Net(Limit(0)), loader(8))


def test_a_launched_rank_that_gives_up_saves_its_checkpoint(tmp_path):
    run_isolated(forked_and_doomed, free_port())
    assert list(tmp_path.glob("memguard-oom-step=0-rank=*.ckpt"))


@pytest.mark.slow
def test_ddp_spawn():
    gap, ranks = run_isolated(spawned, free_port())
    assert gap < 1e-10
    assert ranks == {0, 1}


class Coupled(Net):
    """Deep enough for offloading, with negatives gathered from all ranks."""

    def __init__(self):
        super().__init__(middle=lambda: nn.Sequential(*(mlp_block() for _ in range(8))))

    def training_step(self, batch, batch_idx):
        z = self(batch[0])[:, 0]
        return (z @ self.all_gather(z, sync_grads=True).flatten(0, 1).T).logsumexp(1).mean()


def mlp_block():
    return nn.Sequential(nn.Linear(6, 48), nn.Tanh(), nn.Linear(48, 6))


class Sharded(Coupled):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for part in (*self.middle, self):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def one_rank_capped(make):
    """The second rank has half of the memory that its steps need. The fifth batch is larger."""
    rank, results = connect(), []
    data = as_loader([*loader(4, 20), *loader(1, 100), *loader(2, 20)])

    def run(limit, *callbacks):
        strategy = "ddp"
        if make is Sharded:
            strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        model, options = make(), {"devices": 2, "use_distributed_sampler": False}
        trainer, before = (
            quiet_trainer(limit, *callbacks, strategy=strategy, **options),
            collectives(),
        )
        trainer.fit(model, data)
        results.append(collectives() - before)
        return [getattr(p, "_local_tensor", p).detach() for p in model.parameters()]

    free, guard = run(gauge := LimitedSteps()), OOMRecovery()
    capped = run(LimitedSteps(gauge.peak_bytes / 2 if rank else math.inf), guard)
    events = {(event.kind, event.step, event.rank) for event in guard.events}
    return all(map(torch.equal, free, capped)), results[1] - results[0], events


@pytest.mark.parametrize(
    "make", [Coupled, pytest.param(Sharded, marks=[pytest.mark.slow, needs_fsdp2])]
)
def test_a_step_with_collectives_is_recovered_by_one_rank_alone(make):
    first, second = run_ranks(one_rank_capped, make)
    assert first[:2] == second[:2] == (True, 0)
    assert second[2] == {("offload_enabled", 4, 1), ("oom_recovered", 4, 1)}


class DoomedShards(Sharded):
    def on_train_batch_start(self, batch, batch_idx):
        self.limit.rows = 0 if self.current_epoch else None


def sharded_and_doomed():
    guard = MemGuard()
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    options = {"devices": 2, "max_epochs": 2, "enable_checkpointing": True}
    with contextlib.suppress(torch.OutOfMemoryError):
        quiet_trainer(guard, strategy=strategy, **options).fit(DoomedShards(), loader(4))
    return messages(guard, "oom_fatal")


@pytest.mark.slow
@needs_fsdp2
def test_a_sharded_run_that_gives_up_names_its_last_checkpoint():
    (report,) = run_ranks(sharded_and_doomed)[0]
    assert "One rank cannot save a sharded run alone" in report
    assert "epoch=0-step=2.ckpt" in report


class Skipping(Synced):
    """On the second rank the third batch cannot run. Its twin gives that batch no weight."""

    def __init__(self, phase):
        super().__init__(Limit(phase=phase or "forward"))
        self.phase = phase

    def training_step(self, batch, batch_idx):
        is_doomed = self.global_rank == 1 and batch_idx == 2
        self.limit.rows = 0 if is_doomed and self.phase else None
        return super().training_step(batch, batch_idx) * (not is_doomed)


def skipping():
    connect()
    results = []
    for phase, options in [
        ("forward", {}),
        ("forward", {"find_unused_parameters": True}),
        ("backward", {"accumulate": 2}),
    ]:
        free, model, guard = Skipping(None), Skipping(phase), OOMRecovery(max_skipped_batches=1)
        added = train(model, guard, epochs=1, **options) - train(free, epochs=1, **options)
        results.append((float((weights(model) - weights(free)).abs().max()), added))
    return results, kinds(guard)["batch_skipped"]


def test_a_rank_that_skips_its_batch_stays_in_step_with_the_others():
    for results, skips in run_ranks(skipping, timeout=60):
        assert (results, skips) == ([(pytest.approx(0, abs=1e-10), 0)] * 3, 1)
