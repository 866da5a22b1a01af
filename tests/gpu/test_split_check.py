"""The check of a split, with a GPU's rounding and kernels."""

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from lightning_memguard import OOMRecovery
from tests.gpu.capped import assert_recovered, free_and_capped, sized, was_split
from tests.support import mock_cuda
from tests.support.isolation import run_isolated
from tests.support.steps import as_loader, distance

pytestmark = pytest.mark.gpu
WIDTH = 64


def random_batches(*shape):
    generator = torch.Generator().manual_seed(0)
    return as_loader([torch.randn(shape, generator=generator) for _ in range(3)])


class Trained(pl.LightningModule):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def own_negatives(views):
    """Each row has an anchor, a positive and two negatives, so rows are independent."""
    scores = (views[:, 1:] @ views[:, 0, :, None])[..., 0] / 0.05
    return -scores.log_softmax(-1)[:, 0].mean()


def in_batch_negatives(views):
    scores = views[:, 0] @ views[:, 1].T / 0.05
    return F.cross_entropy(scores, torch.arange(len(views), device=views.device))


def small_balance_loss(views):
    load = views[:, 0, :8].mul(20).softmax(-1).mean(0)
    return own_negatives(views) + 0.001 * 8 * load.square().sum()


class Encoder(Trained):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.loss = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(12)), loss

    def training_step(self, hidden, batch_idx):
        for layer in self.layers:
            hidden = hidden + F.gelu(layer(hidden)).tanh()
        return self.loss(F.normalize(hidden.mean(2), dim=-1))


def old_switch(*_):
    torch.set_float32_matmul_precision("high")


def new_switch(*_):
    torch.backends.cuda.matmul.fp32_precision = "tf32"


def under_tf32(switch):
    """For each loss: whether it was split, and its error as a share of the update."""
    data, found = random_batches(32, 4, sized(real=1024, mock=32), WIDTH), []
    # Lightning's set-up reads the old switch once, which raises after a new one has been set.
    tf32 = LambdaCallback(on_train_start=switch)
    for loss in (own_negatives, in_batch_negatives, small_balance_loss):
        guard = OOMRecovery()
        free, model = free_and_capped(lambda loss=loss: Encoder(loss), data, guard, tf32)
        error = distance(model, free) / distance(free, Encoder(loss))
        assert_recovered(guard)
        found.append((was_split(guard), error))
    matmul = torch.backends.cuda.matmul
    return found, matmul.allow_tf32 if switch is old_switch else matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("switch", [old_switch, new_switch])
def test_tf32_gives_no_false_alarm_and_hides_no_small_term(switch):
    if switch is new_switch and torch.__version__ < "2.9":
        pytest.skip("the new switches came with torch 2.9")
    # In a process of its own, since the two sets of switches must not meet.
    ((is_split, error), *coupled), is_still_on = run_isolated(under_tf32, switch)
    assert is_split
    assert error < 0.02
    for is_split, error in coupled:
        assert not is_split
        assert error == 0
    assert is_still_on


class Flex(Trained):
    """Learns a slope for each head, which only `score_mod` sees."""

    def __init__(self, attend):
        super().__init__()
        torch.manual_seed(0)
        self.attend, self.slopes = attend, nn.Parameter(torch.full((2,), 0.01))
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(12))

    def training_step(self, batch, batch_idx):
        slopes = self.slopes
        heads = self.layers[0](batch).unflatten(-1, (2, -1)).transpose(1, 2).contiguous()
        mixed = self.attend(heads, heads, heads, lambda s, b, h, q, k: s + slopes[h] * (k - q))
        hidden = mixed.transpose(1, 2).flatten(2)
        for layer in self.layers[1:]:
            hidden = hidden + F.gelu(layer(hidden)).tanh()
        return (hidden - batch).square().mean()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.real_gpu)])
def test_a_parameter_that_flex_attention_captures_gets_its_gradient(is_compiled):
    attend = torch.compile(flex_attention) if is_compiled else flex_attention
    data = random_batches(*sized(real=(1024, 128), mock=(64, 32)), WIDTH)
    guard = OOMRecovery()
    free, model = free_and_capped(lambda: Flex(attend), data, guard, share=0.7)
    assert_recovered(guard)
    moved = (free.slopes - 0.01).abs().max()
    assert (model.slopes - free.slopes).abs().max() < 0.01 * moved
    assert distance(model, free) < 0.01 * distance(free, Flex(attend))


def test_a_hugging_face_model_under_bf16_is_split_with_no_warning():
    transformers = pytest.importorskip("transformers")
    if not (mock_cuda.is_loaded() or torch.cuda.is_bf16_supported(including_emulation=False)):
        pytest.skip("needs a GPU with bf16")
    rows, length, words = sized(real=(64, 256, 8192), mock=(16, 64, 4096))

    class Llama(Trained):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": words}
            config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
            self.model = transformers.LlamaForCausalLM(config)

        def training_step(self, batch, batch_idx):
            return self.model(**batch).loss

    torch.manual_seed(0)
    tokens = torch.randint(words, (3, rows, length))
    masks = torch.arange(length) < torch.randint(2, length + 1, (3, rows, 1))
    data = [
        {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
        for ids, mask in zip(tokens, masks, strict=True)
    ]
    guard = OOMRecovery()
    free, model = free_and_capped(Llama, as_loader(data), guard, precision="bf16-mixed")
    assert was_split(guard)
    assert_recovered(guard)
    assert distance(model, free) < 0.05 * distance(free, Llama())
