"""The figures of `preflight` against real fits."""

import dataclasses
import gc

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_memguard import preflight
from lightning_memguard.probes.data_cap import host_cap, return_freed_memory
from lightning_memguard.units import GIB, MIB
from tests.forecast.models import (
    FAMILIES,
    LanguageModel,
    Lstm,
    Mlp,
    ResNet,
    padded,
    peak_of_a_fit,
    with_estimate,
)
from tests.support.isolation import run_isolated
from tests.support.trainers import quiet_trainer

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:.*no `val_dataloader`")]


def bytes_by_kind(result):
    return result.breakdown.groupby("kind")["bytes"].sum()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_peak_and_the_largest_batch_size_are_those_of_a_fit(family):
    peak = peak_of_a_fit(family(), family.loader(16), family.loader(16))
    limit = 2 * peak
    result = preflight(quiet_trainer(), family(), family.loader(16), family.loader(16), limit=limit)
    assert result.fits
    assert result.peak_bytes == pytest.approx(peak, rel=0.1)
    assert result.breakdown["bytes"].sum() == result.peak_bytes
    at_the_largest = peak_of_a_fit(family(), family.loader(result.max_batch_size))
    assert 0.85 * limit < at_the_largest <= limit


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bf16-mixed"},
        {"precision": "64-true"},
        {"accumulate_grad_batches": 3, "gradient_clip_val": 1.0},
    ],
    ids=str,
)
def test_the_trainers_options_count(options):
    peak = peak_of_a_fit(Mlp(192), Mlp.loader(192, batches=6), **options)
    result = preflight(quiet_trainer(**options), Mlp(192), Mlp.loader(192, batches=6))
    assert result.peak_bytes == pytest.approx(peak, rel=0.1)


def test_a_wide_model_has_its_peak_in_the_optimizer():
    model = Mlp(512)
    weights = sum(each.nbytes for each in model.parameters())
    result, estimate = with_estimate(quiet_trainer(), model, Mlp.loader(4), limit="3MiB")
    kinds = bytes_by_kind(result)
    assert (result.fits, result.limit_bytes, result.max_batch_size) == (False, 3 * MIB, 0)
    assert kinds["weights"] == kinds["gradients"] == weights
    assert kinds["optimizer state"] == pytest.approx(2 * weights, rel=0.001)
    assert result.peak_bytes == pytest.approx(peak_of_a_fit(model, Mlp.loader(4)), rel=0.1)
    assert estimate.site.phase == "update"
    moment = result.breakdown.query("layer == 'net.2' and source == 'exp_avg'").iloc[0]
    assert (moment["shape"], moment["dtype"]) == ((512, 512), "float32")
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.fits = True


def test_validation_can_be_the_peak():
    loaders = Mlp.loader(8), [Mlp.loader(8), Mlp.loader(4096, whole=True)]

    class TwoLoaders(Mlp):
        def validation_step(self, batch, index, dataloader_idx):
            self.loss(batch)

    result, estimate = with_estimate(quiet_trainer(), TwoLoaders(), *loaders, limit="1MiB")
    assert result.peak_bytes == pytest.approx(peak_of_a_fit(TwoLoaders(), *loaders), rel=0.1)
    assert not result.fits
    assert result.max_batch_size == pytest.approx(630, rel=0.1)
    assert estimate.site.phase == "evaluation"


def test_validation_outputs_that_pile_up_are_counted_for_the_whole_epoch():
    class Keeps(Mlp):
        def __init__(self):
            super().__init__()
            self.outputs = []

        def validation_step(self, batch, index):
            self.outputs.append(self.net(batch))

    loaders = Mlp.loader(4), Mlp.loader(256, batches=40)
    result = preflight(quiet_trainer(), Keeps(), *loaders, limit="1MiB")
    assert result.peak_bytes == pytest.approx(peak_of_a_fit(Keeps(), *loaders), rel=0.1)
    assert bytes_by_kind(result)["kept by your objects"] == pytest.approx(40 * 256 * 256, rel=0.03)


def test_long_rows_can_need_more_than_the_batch_with_the_most_elements():
    class Attention(Mlp):
        def loss(self, batch):
            keys = self.net(batch)
            return (keys @ keys.mT).softmax(-1).square().mean()

    batches = DataLoader([torch.ones(40, 16, 8), torch.ones(1, 600, 8)] * 2, batch_size=None)
    result, estimate = with_estimate(quiet_trainer(), Attention(), batches)
    assert result.peak_bytes == pytest.approx(peak_of_a_fit(Attention(), batches), rel=0.1)
    assert estimate.samples.train[0].value.shape == (1, 600, 8)


def test_in_batch_negatives_grow_with_the_square_of_the_batch_size():
    class Contrastive(Mlp):
        def loss(self, batch):
            keys = self.net(batch)
            return F.cross_entropy(keys @ keys.T, torch.arange(len(keys)))

    result = preflight(quiet_trainer(), Contrastive(), Mlp.loader(32), limit="8MiB")
    peak = peak_of_a_fit(Contrastive(), Mlp.loader(result.max_batch_size))
    assert 0.85 * 8 * MIB < peak <= 8 * MIB


def test_a_loop_over_rows_is_extrapolated():
    class Loops(Mlp):
        def loss(self, batch):
            return sum(self.net(row.expand(512, -1)).square().mean() for row in batch)

    result = preflight(quiet_trainer(), Loops(), Mlp.loader(6), limit="8MiB")
    peak = peak_of_a_fit(Loops(), Mlp.loader(result.max_batch_size))
    assert 0.85 * 8 * MIB < peak <= 8 * MIB


@pytest.mark.parametrize(
    ("options", "times_the_weights"),
    [({}, 4 + 3 * 1.125), ({"save_weights_only": True}, 6), ({"save_top_k": 0}, 6)],
)
def test_the_checkpoint_that_lightning_builds_in_memory_counts(options, times_the_weights):
    model = Mlp(512)
    weights = sum(each.nbytes for each in model.parameters())
    trainer = quiet_trainer(ModelCheckpoint(**options), enable_checkpointing=True)
    result = preflight(trainer, model, Mlp.loader(4), limit=int(6.5 * weights))
    assert result.peak_bytes / weights == pytest.approx(times_the_weights, rel=0.02)
    assert (result.fits, result.max_batch_size > 0) == (bool(options), bool(options))


@pytest.mark.parametrize(
    ("loading", "options", "shape"),
    [
        ({}, {}, (1, 64)),
        ({"sampler": range(9)}, {}, (8, 64)),
        ({"sampler": range(9), "drop_last": True}, {}, (8, 64)),
        ({"sampler": range(9)}, {"limit_train_batches": 1}, (8, 64)),
        ({"sampler": WeightedRandomSampler([1] * 8 + [1e-9], 9)}, {}, (8, 64)),
        ({}, {"strategy": "ddp", "devices": 2}, (8, 64)),
    ],
)
def test_the_longest_row_counts_in_a_full_batch_if_the_order_can_change(loading, options, shape):
    texts = [torch.arange(length) for length in [2] * 8 + [64]]
    data = DataLoader(texts, 8, collate_fn=padded, **loading)
    tensors = preflight(quiet_trainer(**options), LanguageModel(), data).breakdown
    assert (shape[0] * shape[1], 1000) == tensors["shape"][0]


def test_samples_that_are_joined_end_to_end_are_not_taken_for_padded():
    graphs = [torch.ones(nodes, 8) for nodes in [100] * 8 + [1000]]
    data = DataLoader(graphs, 8, sampler=range(9), collate_fn=torch.cat)
    assert preflight(quiet_trainer(), Mlp(), data).breakdown["shape"][0] == (1700, 64)


def test_ddp_adds_its_buckets():
    alone = preflight(quiet_trainer(), Mlp(512), Mlp.loader(4))
    rank = preflight(quiet_trainer(strategy="ddp", devices=2), Mlp(512), Mlp.loader(4))
    assert rank.peak_bytes - alone.peak_bytes == bytes_by_kind(alone)["weights"]


def under_a_real_cap(family, model_options, loader_options, share):
    gc.freeze()
    return_freed_memory()  # oneDNN stays on, and has to survive.
    model, loader = family(**model_options), family.loader(**loader_options)
    peak = peak_of_a_fit(family(**model_options), loader)
    before = [each.clone() for each in model.state_dict().values()]
    preflight(quiet_trainer(), Mlp(), Mlp.loader(2))  # What it imports must not count.
    gc.collect()
    with host_cap(int(share * peak)):
        result, estimate = with_estimate(quiet_trainer(), model, loader, limit="24GiB")
    assert all(map(torch.equal, before, model.state_dict().values()))
    assert (result.fits, result.limit_bytes) == (True, 24 * GIB)
    quiet_trainer(limit_train_batches=1).fit(model, family.loader(3))
    return result.peak_bytes / peak, estimate.method


def with_a_checkpoint_under_a_cap():
    gc.freeze()
    return_freed_memory()
    model, trainer = Mlp(2048), quiet_trainer(enable_checkpointing=True)
    weights = sum(each.nbytes for each in model.parameters())
    preflight(trainer, Mlp(), Mlp.loader(2))
    with host_cap(weights):
        result = preflight(trainer, model, Mlp.loader(8))
    return result.fits, result.peak_bytes / weights


def test_the_checkpoint_also_counts_when_only_shapes_can_run():
    assert run_isolated(with_a_checkpoint_under_a_cap) == (False, pytest.approx(7.375, rel=0.01))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "model_options", "loader_options", "method"),
    [
        (LanguageModel, {}, {"rows": 48}, "extrapolated"),
        (ResNet, {}, {"rows": 128, "side": 32}, "extrapolated"),
        (Lstm, {"width": 64}, {"rows": 384, "length": 32}, "extrapolated"),
        (LanguageModel, {"vocabulary": 8000}, {"rows": 1, "length": 512}, "shapes"),
        (Mlp, {"width": 2048}, {"rows": 8}, "shapes"),
    ],
)
def test_a_step_too_large_for_this_machine(family, model_options, loader_options, method):
    ratio, found = run_isolated(under_a_real_cap, family, model_options, loader_options, 0.4)
    assert found == method
    assert ratio == pytest.approx(1, abs=0.1)
