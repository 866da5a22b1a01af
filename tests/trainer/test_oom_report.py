"""The report on a fatal OOM says where it was raised, what held the memory, and what follows.

With `--mock-cuda` the limit is the real CUDA allocator's, and otherwise `MemoryLimit`.
"""

import contextlib
import gc
import io
import os
import re
import sys
import traceback
import weakref
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from lightning_memguard import MemGuard, OOMRecovery
from lightning_memguard.probes.data_cap import host_cap, prepare_host
from lightning_memguard.trainer.oom_report import holders
from lightning_memguard.units import MIB, parse_bytes
from tests.support import mock_cuda
from tests.support.isolation import run_isolated
from tests.support.memory_limit import MemoryLimit
from tests.support.torch_features import needs_visible_saved_tensors
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:You're resuming", "ignore:.*no `val_dataloader`")

DEVICE = "cuda" if mock_cuda.is_loaded() else "cpu"
FLOATS_IN_A_MIB = MIB // 4


class Small(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Linear(8, 8)

    def training_step(self, batch, index):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Wide(Small):
    """It has `layers` MiB of weights."""

    def __init__(self, layers=8, **adam):
        super().__init__()
        self.adam = adam
        self.net = nn.Sequential(nn.Linear(8, 512), *(nn.Linear(512, 512) for _ in range(layers)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-4, **self.adam)


def batches(count, rows=4):
    return DataLoader(torch.linspace(0, 1, count * rows * 8).view(-1, 8), rows)


def report_of(guard):
    (message,) = (event.message for event in guard.events if event.kind == "oom_fatal")
    return message


def advice(report):
    return [line.strip() for line in report.partition("best first:\n")[2].splitlines()]


def table(report):
    """The MiB of each row, by its name."""
    rows = re.findall(r"^ +([\d.]+ [KM]iB) +\d+%  (.*)$", report, re.MULTILINE)
    return {name: round(parse_bytes(size) / MIB, 1) for size, name in rows}


@pytest.fixture(autouse=True)
def _without_other_tests_globals(monkeypatch):
    for name in list(sys.modules):
        if name != __name__ and name.rpartition(".")[2].startswith("test_"):
            monkeypatch.delitem(sys.modules, name)


def limit(mib):
    if DEVICE == "cpu":
        return MemoryLimit(mib * MIB)
    gc.collect()
    return mock_cuda.tensor_limit(torch.cuda.memory_allocated() + mib * MIB)


def die(model, loaders=None, call="fit", **options):
    guard = OOMRecovery(amp=False, offload=False)
    with pytest.raises((RuntimeError, MemoryError)):
        getattr(quiet_trainer(guard, **options), call)(model, *(loaders or [batches(3)]))
    return report_of(guard)


def die_at(limit_mib, make, *args, **kwargs):
    with limit(limit_mib):
        return die(make(), *args, **kwargs)


class KeepsLogits(Small):
    def __init__(self):
        super().__init__()
        self.logits = []

    def validation_step(self, batch, index):
        self.logits.append(self.net(batch)[:, :1].repeat(1, FLOATS_IN_A_MIB // 4))

    test_step = validation_step


@pytest.mark.parametrize("call", ["fit", "test"])
def test_outputs_that_pile_up_in_a_few_batches(call):
    loaders = [batches(2), batches(20)] if call == "fit" else [batches(20)]
    report = die_at(7.2, KeepsLogits, loaders, call=call)
    assert table(report)["kept by your objects"] == table(report)["KeepsLogits.logits"] == 7
    assert "saved activations" not in table(report)
    assert [line.split()[0] for line in advice(report)] == ["KeepsLogits.logits"]


class AsksForTooMuch(Small):
    def __init__(self):
        super().__init__()
        self.table = torch.zeros(FLOATS_IN_A_MIB)

    def on_train_epoch_end(self):
        torch.empty(2**50)


def test_a_holder_that_is_small_beside_the_request_is_not_blamed():
    guard = OOMRecovery()
    with pytest.raises(RuntimeError, match="allocate"):
        quiet_trainer(guard).fit(AsksForTooMuch(), batches(1))
    assert ["shape" in line for line in advice(report_of(guard))] == [True, True]


class Joins(Small):
    def on_train_start(self):
        self.logits = [torch.ones(16 * FLOATS_IN_A_MIB, device=self.device) for _ in range(5)]

    def on_train_epoch_end(self):
        with host_cap(20 * MIB) if DEVICE == "cpu" else limit(20):
            torch.cat(self.logits)


def die_of_a_cat():
    return die(Joins())


def test_a_cat_at_the_end_of_an_epoch():
    report = run_isolated(die_of_a_cat)
    first, line, *_ = report.splitlines()
    assert first.endswith("out of memory in Joins.on_train_epoch_end.")
    assert re.fullmatch(r"At .*test_oom_report\.py:\d+: torch\.cat\(self\.logits\)", line)
    assert "Tried" not in report
    assert advice(report)[0].startswith("Joins.logits holds 80 MiB in 5 tensors")


class Pixels(Small):
    def __init__(self):
        super().__init__()
        self.auroc = torchmetrics.classification.BinaryAUROC(validate_args=False)

    def validation_step(self, batch, index):
        scores = torch.rand(FLOATS_IN_A_MIB // 4, device=self.device)
        self.auroc.update(scores, (scores > 0.5).long())

    def on_validation_epoch_end(self):
        self.auroc.compute()


def test_a_metric_that_is_computed_at_the_end_of_an_epoch():
    report = die_at(8, Pixels, [batches(2), batches(8)])
    assert table(report)["Pixels.auroc"] == 6
    assert re.search("It needed .* for auroc", report)
    assert re.match(r"Pixels\.auroc .*BinaryAUROC\(thresholds=", advice(report)[0])
    assert ("compute_on_cpu" in report) == (DEVICE == "cuda")


def test_the_optimizers_state_against_its_temporaries():
    state, temporaries = (die_at(mib, lambda: Wide(foreach=True)) for mib in (28, 36))
    assert advice(state)[0].startswith("Adam's state does not fit")
    assert "fused=True" not in state
    assert advice(temporaries)[0].startswith("Adam(..., fused=True)  # or foreach=False")
    assert table(temporaries)["optimizer state"] == 16.1


class CopiesToMove(Wide):
    """Its move allocates also from the CPU to the CPU."""

    def _apply(self, function):
        return super()._apply(lambda weight: function(weight.clone()))


def test_an_option_that_is_set_is_not_advised():
    report = die_at(33, lambda: Wide(foreach=False))
    assert table(report)["optimizer state"] == 16.1
    assert "foreach" not in report
    model = CopiesToMove().bfloat16()
    report = die_at(2, lambda: model, precision="bf16-true")
    assert re.match(r"The weights .* 4\.02 MiB", advice(report)[0])
    assert "bf16" not in report


def test_weights_that_do_not_fit_the_device():
    model = CopiesToMove()
    report = die_at(4, lambda: model)
    assert "while the weights were moved" in report.splitlines()[0]
    assert re.match(r"The weights .* 8.03 MiB.*bf16-true", advice(report)[0])
    assert ("fsdp" in report) == (DEVICE == "cuda")


def fine_tune():
    model = Wide()
    loaded = {"state_dict": {k: v.to(DEVICE, copy=True) for k, v in model.state_dict().items()}}
    model.load_state_dict(loaded["state_dict"])
    return die(model)


def test_a_loaded_checkpoint_that_stays_alive_in_the_callers_variable():
    with limit(20):
        report = fine_tune()
    assert table(report)["fine_tune().loaded"] == 8
    assert re.match(r"fine_tune\(\)\.loaded .* a loaded checkpoint", advice(report)[0])


class LanguageModel(Small):
    def __init__(self):
        super().__init__()
        self.net = nn.Embedding(8, 64)
        self.lm_head = nn.Linear(64, 4000, bias=False)

    def training_step(self, tokens, index):
        return F.cross_entropy(self.lm_head(self.net(tokens)).flatten(0, 1), tokens.flatten())


@pytest.mark.parametrize("limit_mib", [12, 24])
def test_logits_that_dominate_one_long_row(limit_mib):
    texts = [torch.ones(length, dtype=torch.long) for length in (8, 9, 1024)]
    report = die_at(limit_mib, LanguageModel, [DataLoader(texts, 1)])
    assert advice(report)[0].startswith("The logits of lm_head")
    assert "Shorten or crop" in advice(report)[1]


class Convolutions(Small):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 16, 1), nn.Softmax(1), nn.Conv2d(16, 16, 1))


class Attention(Small):
    def training_step(self, batch, index):
        x = self.net(batch)
        scores = x @ x.mT
        return (scores.softmax(-1) @ x).mean()


@pytest.mark.parametrize(
    ("model", "shape", "is_attention"),
    [(Convolutions, (1, 1, 256, 256), False), (Attention, (1, 1024, 8), True)],
)
def test_square_tensors_are_attention_only_beside_a_batched_product(model, shape, is_attention):
    report = die_at(6 if is_attention else 10, model, [DataLoader(torch.ones(shape))])
    assert advice(report)
    assert ("attention scores" in "".join(advice(report))) == is_attention


class RaisesByHand(Small):
    def training_step(self, batch, index):
        raise MemoryError("patient 4711")


def die_for_no_reason(folder):
    guard = MemGuard(recovery=OOMRecovery(amp=False))
    with pytest.raises(MemoryError):
        quiet_trainer(guard, default_root_dir=folder).fit(RaisesByHand(), batches(1))
    return report_of(guard)


def test_a_failure_that_nothing_explains_gets_its_line_and_no_advice(tmp_path):
    report = run_isolated(die_for_no_reason, tmp_path)
    assert advice(report) == []
    assert report.splitlines()[-1].startswith("Nothing that was measured explains")
    assert re.search(r"At .*test_oom_report\.py:\d+: raise MemoryError", report)
    (stored,) = tmp_path.rglob("events-rank0.jsonl")
    assert "oom_fatal" in stored.read_text()
    assert "4711" not in stored.read_text()


def test_the_callers_variables_are_neither_kept_nor_changed():
    def run(keeps_locals):
        model = RaisesByHand()
        weight, arguments = weakref.ref(model.net.weight), locals() if keeps_locals else {}
        with contextlib.suppress(MemoryError):
            quiet_trainer(OOMRecovery(amp=False)).fit(model, batches(1))
        del model
        gc.collect()
        return weight() is not None, "keeps_locals" in arguments

    assert run(keeps_locals=False) == (False, False)
    assert run(keeps_locals=True) == (True, True)


def test_the_frames_that_a_notebook_keeps(monkeypatch):
    def cell():
        activations = torch.ones(8 * FLOATS_IN_A_MIB, device=DEVICE)
        raise KeyError(activations.shape)

    with limit(10):
        try:
            cell()
        except KeyError:
            monkeypatch.setattr(sys, "last_traceback", sys.exc_info()[2].tb_next, raising=False)
        report = die(Wide(1))
    assert table(report)["sys.last_traceback"] == 8
    assert advice(report)[0].startswith("sys.last_traceback")


class Long(torch.utils.data.Dataset):
    def __init__(self, length, floats=0):
        self.length, self.data = length, torch.ones(floats)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        raise MemoryError


def die_of_the_data(length, floats):
    prepare_host()
    guard, data = OOMRecovery(), DataLoader(Long(length, floats), shuffle=True)
    with pytest.raises((RuntimeError, MemoryError)), host_cap(100 * MIB):
        quiet_trainer(guard, accelerator="cpu").fit(Small(), data)
    return advice(report_of(guard))


@pytest.mark.parametrize(
    ("length", "floats", "first"),
    [(6_000_000, 0, "RandomSampler("), (1, 64 * FLOATS_IN_A_MIB, "Long.data holds 64 MiB. Map it")],
)
def test_a_dataset_that_is_too_long_or_too_large(length, floats, first):
    (only,) = run_isolated(die_of_the_data, length, floats)
    assert only.startswith(first)


class CapAt(pl.Callback):
    def __init__(self, stack, step, mib):
        self.stack, self.step, self.mib = stack, step, mib

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            gc.collect()
            self.stack.enter_context(host_cap(self.mib * MIB))


class FailsToSave(Small):
    failures = 0

    def on_save_checkpoint(self, checkpoint):
        if self.failures:
            self.failures -= 1
            raise MemoryError


@pytest.mark.filterwarnings("ignore:Be aware that when using")
def test_running_out_while_lightning_saves_a_checkpoint_loses_nothing(tmp_path):
    guard, free, doomed, resumed = OOMRecovery(), FailsToSave(), FailsToSave(), FailsToSave()
    options = {"max_epochs": 2, "default_root_dir": tmp_path, "accelerator": "cpu"}
    quiet_trainer(**options).fit(free, batches(3))
    doomed.failures, callbacks = 1, (guard, ModelCheckpoint(save_last=True))
    with pytest.raises(MemoryError):
        quiet_trainer(*callbacks, enable_checkpointing=True, **options).fit(doomed, batches(3))
    (path,) = tmp_path.rglob("memguard-oom*.ckpt")
    quiet_trainer(OOMRecovery(), **options).fit(resumed, batches(3), ckpt_path=path)
    torch.testing.assert_close(resumed.state_dict(), free.state_dict(), rtol=0, atol=0)
    assert report_of(guard).splitlines()[0].endswith("out of memory while a checkpoint was saved.")


class Resumes(Wide):
    configure_optimizers = Small.configure_optimizers

    def on_load_checkpoint(self, checkpoint):
        self.loaded = checkpoint

    def on_train_start(self):
        if hasattr(self, "loaded"):
            raise MemoryError


def die_after_resuming(folder):
    os.chdir(folder)
    guard, first = OOMRecovery(), quiet_trainer()
    first.fit(Resumes(32), batches(1))
    first.save_checkpoint("last.ckpt")
    with pytest.raises(MemoryError):
        quiet_trainer(guard, max_epochs=2).fit(Resumes(32), batches(1), ckpt_path="last.ckpt")
    return report_of(guard)


@pytest.mark.cpu_only
def test_a_checkpoint_that_the_model_keeps_after_resuming(tmp_path):
    # In its own process: a holder is named only if it is large beside the process's memory.
    lines = "\n".join(advice(run_isolated(die_after_resuming, tmp_path))[:2])
    assert re.search(r"Resumes\.loaded holds .* a loaded checkpoint", lines)
    assert re.search(r"\(\)\.first holds .* Release it", lines)


class KeepsGraphs(Small):
    def __init__(self):
        super().__init__()
        self.losses = []

    def on_train_batch_end(self, outputs, batch, index):
        self.losses.append(
            (self.net(batch).mean() * torch.ones(FLOATS_IN_A_MIB // 2)).square().sum()
        )


def die_of_small_allocations():
    prepare_host()
    guard = OOMRecovery(amp=False, offload=False)
    with pytest.raises((RuntimeError, MemoryError)), contextlib.ExitStack() as stack:
        quiet_trainer(guard, CapAt(stack, 2, 48), accelerator="cpu").fit(
            KeepsGraphs(), batches(200)
        )
    return report_of(guard)


@needs_visible_saved_tensors
def test_holders_are_found_with_no_host_memory_left():
    first = advice(run_isolated(die_of_small_allocations))[0]
    assert re.match(r"KeepsGraphs\.losses holds .* Store tensor\.detach", first)


def die_with_no_memory_for_the_search():
    guard = OOMRecovery(amp=False)
    model = RaisesByHand()
    model.outputs = [torch.ones(64 * FLOATS_IN_A_MIB)]
    search = mock.patch.object(holders, "take_snapshot", side_effect=MemoryError)
    with search, pytest.raises(MemoryError):
        quiet_trainer(guard, accelerator="cpu").fit(model, batches(1))
    return advice(report_of(guard))


def test_the_models_attributes_are_named_even_if_the_search_runs_out_of_memory():
    (only,) = run_isolated(die_with_no_memory_for_the_search)
    assert only.startswith("RaisesByHand.outputs holds 64 MiB")


class Doomed(Small):
    def __init__(self):
        super().__init__()
        self.outputs = [torch.ones(FLOATS_IN_A_MIB)]

    def on_train_epoch_end(self):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")


@pytest.mark.cpu_only
def test_the_report_is_printed_once(capsys):
    with pytest.raises(torch.OutOfMemoryError) as raised:
        quiet_trainer(MemGuard()).fit(Doomed(), batches(2))
    uncaught = io.StringIO()
    traceback.print_exception(raised.value, file=uncaught)
    printed = capsys.readouterr().err
    assert "The exception lists" in printed
    assert (printed + uncaught.getvalue()).count("By kind:") == 1
