"""Runs the code of docs/recipes.md, freely and under a limit on live bytes."""

import functools
import math
import re
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader

from lightning_memguard.recovery import fallbacks
from tests.support.memory_limit import LimitedSteps, MemoryLimit
from tests.support.ranks import run_ranks
from tests.support.steps import as_loader, kinds, messages
from tests.support.torch_features import needs_fsdp2

pytestmark = [pytest.mark.cpu_only, pytest.mark.slow]

PAGE = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text()
RECIPES = dict(re.findall(r"^## ([^\n]*).*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
SHARED = RECIPES.pop("What they share")
WIDTH, WORDS = 16, 32
EXACT_EVENTS = {"oom_recovered", "recompute_enabled", "offload_enabled"}
SPLIT, WHOLE = r"as \d+ micro-batches", "whole, with"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(fallbacks, "WAIT_S", 0)


class Run(NamedTuple):
    weights: torch.Tensor
    guard: object
    limit: LimitedSteps


def run(code, make, limit_bytes=math.inf, **names):
    """Execute a recipe on the `net` and the `loader` that `make` gives."""
    torch.manual_seed(0)
    (net, loader), limit, guards = make(), LimitedSteps(limit_bytes), []

    def small_trainer(self, callbacks=(), init=Trainer.__init__, **options):
        guards.extend(callbacks)
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        small = {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": False}
        limits = [limit] if guards == list(callbacks) else []  # Not on preflight's own Trainer.
        init(self, callbacks=[*limits, *callbacks], **{**quiet, **small, **options})

    on_cpu = functools.partialmethod(Fabric.__init__, accelerator="cpu")
    with (
        mock.patch.object(Trainer, "__init__", small_trainer),
        mock.patch.object(Fabric, "__init__", on_cpu),
    ):
        exec(SHARED + code, {"__name__": "recipe", "net": net, "loader": loader, **names})
    values = [getattr(value, "_local_tensor", value) for value in net.state_dict().values()]
    weights = torch.cat([value.flatten().double() for value in values])
    return Run(weights, guards[0] if guards else None, limit)


def assert_recovers(code, make, how, share=0.5):
    free = run(code, make)
    limited = run(code, make, share * free.limit.peak_bytes)
    reports = messages(limited.guard, "oom_recovered")
    assert re.search(WHOLE, reports[0])  # Nothing is known about the first step.
    assert re.search(how, reports[-1])
    assert set(kinds(limited.guard)) <= EXACT_EVENTS
    # A step moves a weight by 1e-3, and a Llama computes its norms in float32.
    assert (limited.weights - free.weights).abs().max() <= (1e-6 if how == SPLIT else 0)


def mlp(middle=nn.Tanh, depth=10):
    layers = [(nn.Linear(WIDTH, WIDTH), middle(), nn.GELU()) for _ in range(depth)]
    return nn.Sequential(*sum(layers, ())).double()


def rows(*counts):
    return as_loader([torch.randn(count, WIDTH).double() for count in counts or (512, 512)])


def llama(layers=2):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "vocab_size": WORDS}
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_attention_heads=2, **sizes)
    torch.manual_seed(0)  # The first import may have drawn.
    return transformers.LlamaForCausalLM(config).double()


def test_fine_tuning_with_lora():
    pytest.importorskip("peft")

    def batch():
        tokens, mask = (
            torch.randint(WORDS, (8, 24)),
            torch.arange(24) < torch.randint(8, 25, (8, 1)),
        )
        labels = tokens.masked_fill(~mask | (torch.arange(24) < 4), -100)
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}

    code = RECIPES["Fine-tuning with LoRA"]
    assert_recovers(code, lambda: (llama(), as_loader([batch(), batch()])), SPLIT)


def test_packed_rows():
    def batch():
        positions = torch.cat([torch.arange(length) for length in (40, 25, 63)])[None]
        tokens = torch.randint(WORDS, positions.shape)
        labels = tokens.masked_fill(positions == 0, -100)
        return {"input_ids": tokens, "position_ids": positions, "labels": labels}

    assert_recovers(RECIPES["Packed rows"], lambda: (llama(6), as_loader([batch()] * 2)), WHOLE)


def pairs():
    return {
        "tokens": torch.randint(WORDS, (8, 2, 24)),
        "is_answer": torch.arange(24) >= torch.randint(4, 20, (8, 2, 1)),
        "reference": torch.randn(8, 2).double() - 40,
    }


def test_dpo():
    assert_recovers(RECIPES["DPO"], lambda: (llama(), as_loader([pairs(), pairs()])), SPLIT)


def test_dpo_with_stacked_answers():
    stacked = {name: value.transpose(0, 1).flatten(0, 1) for name, value in pairs().items()}
    code = RECIPES["DPO"].replace(
        "tokens = batch",
        "batch = {k: torch.stack(v.chunk(2), 1) for k, v in batch.items()}; tokens = batch",
    )
    assert_recovers(code, lambda: (llama(6), as_loader([stacked])), WHOLE)


def test_contrastive_training():
    def make():
        return mlp(), as_loader([list(rows(128, 128)) for _ in range(2)])

    assert_recovers(RECIPES["Contrastive training"], make, WHOLE)


def test_gans():
    def make():
        parts = {"generator": mlp(lambda: nn.BatchNorm1d(WIDTH)), "critic": mlp(depth=2)}
        return nn.ModuleDict(parts), rows()

    assert_recovers(RECIPES["GANs"], make, "offloaded")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("count", "how"), [(8, SPLIT), (1, WHOLE)])
def test_graphs(count, how):
    geometric = pytest.importorskip("torch_geometric")

    def graph(nodes):
        features, target = torch.randn(nodes, 3).double(), torch.randn(1, 1).double()
        return geometric.data.Data(features, torch.randint(nodes, (2, nodes)), y=target)

    def make():
        graphs = [graph(nodes // count) for nodes in torch.randint(400, 500, (2 * count,)).tolist()]
        net = geometric.nn.GIN(3, WIDTH, num_layers=8, out_channels=1, act="tanh").double()
        return net, geometric.loader.DataLoader(graphs, count)

    assert_recovers(RECIPES["Graphs"], make, how, share=0.4)


def one_rank_limited():
    def make():
        return nn.Sequential(*(mlp(depth=2) for _ in range(6))), rows(*[512] * 4)

    free = run(RECIPES["FSDP"], make)
    is_short = torch.distributed.get_rank() == 1
    limited = run(RECIPES["FSDP"], make, free.limit.peak_bytes / 2 if is_short else math.inf)
    return torch.equal(limited.weights, free.weights), limited.limit.failures > 0


@needs_fsdp2
def test_fsdp():
    assert run_ranks(one_rank_limited) == [(True, False), (True, True)]


def test_fabric():
    def make():
        return mlp(lambda: nn.BatchNorm1d(WIDTH)), rows()

    with MemoryLimit() as gauge:
        free = run(RECIPES["Fabric"], make)
    with MemoryLimit(gauge.peak_bytes / 2) as limit:
        limited = run(RECIPES["Fabric"], make)
    assert limit.failures
    assert torch.equal(limited.weights, free.weights)


def test_reproducible_runs():
    assert_recovers(RECIPES["Reproducible runs"], lambda: (mlp(nn.Dropout), rows()), WHOLE)


def test_alerts():
    def make():
        return mlp(depth=1), as_loader([torch.randn(1, n, WIDTH).double() for n in (4, 4096, 4)])

    sent = []
    run(RECIPES["Alerts"], make, 2**16, notify=sent.append)
    assert sent == []  # Overflow memory has served the long batch.
    code = RECIPES["Alerts"].replace("OOMRecovery(", "OOMRecovery(offload=False, ")
    run(code, make, 2**16, notify=sent.append)
    (text,) = sent
    assert text.startswith("rank 0, step 1: skipped batch 1")


def test_a_check_before_launch():
    def make(batch_size=2048):
        return mlp(), DataLoader(torch.randn(2 * batch_size, WIDTH).double(), batch_size)

    code = RECIPES["A check before launch"]
    checked, plain = run(code, make), run("Trainer().fit(Base(net), loader)", make)
    assert torch.equal(checked.weights, plain.weights)
    limit_bytes = plain.limit.peak_bytes // 2
    with pytest.raises(SystemExit, match="largest batch size") as stop:
        run(code.replace('"22GiB"', str(limit_bytes)), make)
    size = int(re.search(r"\d+", str(stop.value))[0])
    smaller = run("Trainer().fit(Base(net), loader)", lambda: make(size))
    assert 0.7 * limit_bytes < smaller.limit.peak_bytes <= limit_bytes


@pytest.mark.parametrize("title", RECIPES)
def test_each_recipe_has_a_test(title):
    assert f"test_{re.sub('[ -]', '_', title.lower())}" in globals()
