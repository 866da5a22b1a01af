"""Real CUDA failures, under a cap on the allocator."""

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_memguard import OOMRecovery
from lightning_memguard._compat.allocator_settings import has_expandable_segments
from lightning_memguard.probes.overflow import overflow_bytes
from lightning_memguard.recovery import fallbacks
from lightning_memguard.units import MIB
from tests.end_to_end.test_watched_steps import Gan, rows
from tests.gpu.capped import CUDA, assert_recovered, ballast, cap, free_and_capped, sized, was_split
from tests.support.steps import as_loader, distance, fit, kinds, messages

pytestmark = pytest.mark.gpu
HIDDEN_BYTES = sized(real=512 * MIB, mock=20 * MIB)
LONG_ROW = (1, HIDDEN_BYTES // (512 * 4), 8)


class Wide(pl.LightningModule):
    """Its hidden layer takes HIDDEN_BYTES: two are live in forward, three in backward."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)).to(dtype)

    def loss(self, z):
        return z.to(self.net[0].weight.dtype).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(self.net(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def batches(shape, dtype=torch.float32, count=4):
    generator = torch.Generator().manual_seed(0)
    return as_loader([torch.randn(shape, dtype=dtype, generator=generator) for _ in range(count)])


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("layers", [1.55, 2.65], ids=["forward", "backward"])
def test_a_real_failure_ends_on_the_same_weights_and_frees_its_memory(layers, accumulate):
    data = batches((16, HIDDEN_BYTES // (16 * 512 * 8), 8), torch.float64)
    options = {"accumulate_grad_batches": accumulate}
    free, model, guard = Wide(torch.float64), Wide(torch.float64), OOMRecovery()
    fit(free, data, **CUDA, **options)
    with cap(layers * HIDDEN_BYTES), pytest.raises(torch.OutOfMemoryError):
        fit(Wide(torch.float64), data, **CUDA, **options)
    held = []
    look = LambdaCallback(
        on_train_batch_end=lambda *_: held.append(torch.cuda.memory_allocated() + overflow_bytes())
    )
    with cap(layers * HIDDEN_BYTES):
        fit(model, data, guard, look, **CUDA, **options)
    assert distance(model, free) < 1e-10
    assert_recovered(guard)
    assert was_split(guard), guard.events
    assert max(held) - min(held) < HIDDEN_BYTES / 4


class Tuned(Wide):
    """Its weights take HIDDEN_BYTES. It validates, and draws samples in a hook."""

    def __init__(self):
        super().__init__()
        layers = [nn.Linear(512, 512) for _ in range(min(HIDDEN_BYTES // MIB, 16))]
        self.table = nn.Embedding(HIDDEN_BYTES // (512 * 4), 512)
        self.net = nn.Sequential(self.net[0], *layers, self.net[2])

    def forward(self, batch):
        return self.net(batch) + self.table.weight[: batch.shape[1], :8]

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch) - batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(self(batch) + self.table.weight.cos().mean()), batch_size=1)

    def val_dataloader(self):
        return batches((1, 16, 8), count=1)

    def on_train_epoch_end(self):
        self.sample = self.table.weight.detach().repeat(2, 1).sin().square().mean().item()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


@pytest.mark.parametrize("limit", [cap, pytest.param(ballast, marks=pytest.mark.whole_card)])
def test_optimizer_state_validation_and_a_hook_that_do_not_fit_give_the_same_results(limit):
    guard, data = OOMRecovery(), batches((2, 16, 8), count=3)
    logged = []
    look = LambdaCallback(
        on_validation_end=lambda trainer, _: logged.append(
            trainer.callback_metrics["val_loss"].item()
        )
    )
    free, model = free_and_capped(Tuned, data, guard, look, share=0.4, limit=limit)
    assert_recovered(guard)
    assert distance(model, free) < 1e-6
    assert (logged[1], model.sample) == pytest.approx((logged[0], free.sample))
    assert overflow_bytes() == 0


def test_a_row_whose_single_tensors_do_not_fit_stays_in_full_precision():
    guard = OOMRecovery()
    free, model = free_and_capped(Wide, batches(LONG_ROW, count=2), guard, share=0.25)
    assert_recovered(guard, "offload_enabled")
    assert distance(model, free) < 1e-6


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_without_offloading_that_row_runs_in_half_precision(precision, monkeypatch):
    """One operator of its backward pass needs all three copies of the hidden layer."""
    if precision == "fp16":
        monkeypatch.setattr(fallbacks, "has_native_bf16", lambda _: False)
    elif not fallbacks.has_native_bf16(torch.device("cuda")):
        pytest.skip("needs a GPU with bf16")
    data, free, model, guard = (
        batches(LONG_ROW, count=2),
        Wide(),
        Wide(),
        OOMRecovery(offload=False),
    )
    fit(free, data, **CUDA)
    with cap(2.35 * HIDDEN_BYTES):
        fit(model, data, guard, **CUDA)
    assert precision in messages(guard, "amp_enabled")[0]
    assert 0 < distance(model, free) < 0.2 * distance(free, Wide())


def test_bce_loss_undoes_the_switch():
    class Binary(Wide):
        def loss(self, z):
            return F.binary_cross_entropy(z.sigmoid(), torch.ones_like(z))

    data, guard = batches(LONG_ROW, count=1), OOMRecovery(offload=False)
    fit(Binary(), data, **CUDA)
    with (
        cap(2.35 * HIDDEN_BYTES),
        pytest.raises(torch.OutOfMemoryError, match="unsafe to autocast"),
    ):
        fit(Binary(), data, guard, **CUDA)
    assert set(kinds(guard)) - {"notice"} == {"oom_fatal"}
    assert guard.state_dict().get("amp") is None


def test_a_batch_that_nothing_can_fit_is_skipped_and_leaves_no_trace():
    first, last = batches((1, 16, 8), count=2)
    huge = torch.ones(LONG_ROW)
    free, model, guard = Wide(), Wide(), OOMRecovery(offload=False, max_skipped_batches=1)
    fit(free, as_loader([first, last]), **CUDA)
    with cap(0.4 * HIDDEN_BYTES):
        fit(model, as_loader([first, huge, last]), guard, **CUDA)
    assert set(kinds(guard)) - {"notice"} == {"batch_skipped"}
    assert distance(model, free) == 0


WIDTH = 64
ROWS = sized(real=2**17, mock=2048)


class Deep(pl.LightningModule):
    """Twelve layers, none of them in a block that activation checkpointing could wrap."""

    def __init__(self, middle=nn.Tanh):
        super().__init__()
        torch.manual_seed(0)
        layers = [(nn.Linear(WIDTH, WIDTH), middle(), nn.GELU()) for _ in range(12)]
        self.net = nn.Sequential(*sum(layers, ()))

    def training_step(self, batch, batch_idx):
        return (self.net(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def batch_norm():
    return nn.BatchNorm1d(WIDTH)


def test_batch_norm_is_offloaded_and_ends_on_the_same_bits():
    guard, data = OOMRecovery(), batches((ROWS, WIDTH), count=3)
    free, model = free_and_capped(lambda: Deep(batch_norm), data, guard)
    assert_recovered(guard, "offload_enabled")
    assert distance(model, free) == 0


def test_one_long_row_is_offloaded_in_full_precision():
    guard = OOMRecovery()
    free, model = free_and_capped(Deep, batches((1, ROWS, WIDTH), count=2), guard)
    assert_recovered(guard, "offload_enabled")
    assert distance(model, free) == 0


@pytest.mark.parametrize(("strict", "event"), [(True, "offload_enabled"), (False, "random_split")])
def test_only_strict_mode_keeps_dropout_s_masks(strict, event):
    guard, data = OOMRecovery(strict=strict), batches((ROWS, WIDTH), count=3)
    free, model = free_and_capped(lambda: Deep(nn.Dropout), data, guard)
    assert_recovered(guard, event)
    assert (distance(model, free) == 0) is strict


def test_manual_optimization_ends_on_the_same_bits():
    guard, data = OOMRecovery(), rows(*[sized(real=2**18, mock=4096)] * 3)
    free, model = free_and_capped(Gan, data, guard)
    assert_recovered(guard, "offload_enabled")
    assert distance(model, free) == 0


class Recurrent(Deep):
    """cuDNN keeps a state of its own for dropout, which is seeded anew by a rollback."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, 8, num_layers=2, dropout=0.3, batch_first=True)

    def training_step(self, batch, batch_idx):
        states, _ = self.lstm(batch)
        return super().training_step(batch + states.mean(-1, keepdim=True), batch_idx)


@pytest.mark.real_gpu
@pytest.mark.parametrize("options", [{}, {"strict": True}, {"offload": "always", "strict": True}])
def test_a_cudnn_lstm_with_dropout_keeps_its_masks_or_says_so(options):
    """The first batch fits, so the failure finds cuDNN's state in mid-stream."""
    data = as_loader(
        [*batches((8, 16, WIDTH), count=1), *batches((ROWS // 16, 16, WIDTH), count=2)]
    )
    guard = OOMRecovery(**options)
    try:
        free, model = free_and_capped(Recurrent, data, guard)
    except torch.OutOfMemoryError:
        assert options == {"strict": True}
        assert "strict=True" in messages(guard, "oom_fatal")[0]
        return
    assert kinds(guard)["oom_recovered"]
    assert distance(model, free) == 0 or (not options and kinds(guard)["random_split"])


class Fragments(Wide):
    """Leaves 1,000 MiB free in blocks of 250 MiB, each pinned by a neighbour, then wants 400."""

    def training_step(self, batch, batch_idx):
        def block(mib):
            return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")

        segments = [block(260) for _ in range(4)]
        del segments
        pairs = [(block(250), block(10)) for _ in range(4)]
        pins = [pin for _, pin in pairs]
        del pairs
        wanted = block(400)
        del pins, wanted
        return self.loss(self.net(batch))


def test_fragmentation_switches_expandable_segments_on_until_the_run_ends():
    data, guard, were_on = batches((4, 8, 8)), OOMRecovery(offload=False), []
    look = LambdaCallback(on_train_batch_end=lambda *_: were_on.append(has_expandable_segments()))
    fit(free := Wide(), data, **CUDA)
    with cap(1300 * MIB):
        fit(model := Fragments(), data, guard, look, **CUDA)
    assert_recovered(guard)
    assert any("expandable segments" in event.message for event in guard.events)
    assert (were_on, has_expandable_segments()) == ([True] * 4, False)
    assert distance(model, free) == 0
