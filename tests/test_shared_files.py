"""Run files, the report and the loggers hold no exception text and no key of a dict or a batch."""

import base64
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader

from lightning_memguard import LeakDetector, MemGuard
from tests.end_to_end.conftest import _quick  # noqa: F401
from tests.support.trainers import quiet_trainer

SECRET = "customer-5521@example.org"
FULL = "CUDA out of memory. Tried to allocate 2.00 MiB."


class Private(LightningModule):
    """Has the secret as a key of its batches and of its own dicts, and goes wrong on cue."""

    def __init__(self, trouble):
        super().__init__()
        self.net, self.trouble = torch.nn.Linear(4, 4), trouble
        self.seen, self.cache = {SECRET: [], "other": []}, {SECRET: torch.ones(2**20)}

    def train_dataloader(self):
        rows = 5 if self.trouble is unsplittable_batch else 8
        batch = {"x": torch.ones(8, 4), SECRET: torch.ones(rows, 8)}
        return DataLoader([batch] * (40 if self.trouble is leak else 4), batch_size=None)

    def training_step(self, batch, batch_idx):
        loss = self.net(batch["x"]).square().mean()
        return self.trouble(self, len(batch["x"]), batch_idx, loss) or loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fail_if(condition, text=FULL):
    if condition and torch.is_grad_enabled():
        raise torch.OutOfMemoryError(text)


def own_error(model, rows, index, loss):
    return {}[SECRET] if index else None


def error_on_a_micro_batch(model, rows, index, loss):
    if rows < 8:
        raise ValueError(f"no pair for {SECRET}")
    fail_if(index == 2)


def fatal_error_with_data(model, rows, index, loss):
    fail_if(index == 2, f"{FULL} While reading {SECRET}")


def unsplittable_batch(model, rows, index, loss):
    fail_if(index == 2)


def side_effect(model, rows, index, loss):
    model.seen[SECRET].append(rows)
    fail_if(index == 2 and rows > 4)


def new_key(model, rows, index, loss):
    model.cache[f"{SECRET}/{index}"] = {SECRET: rows}
    fail_if(index >= 2 and rows > 4)


def output_that_does_not_merge(model, rows, index, loss):
    fail_if(index == 2 and rows > 4)
    return {"loss": loss, SECRET: torch.tensor(float(rows)).sqrt()}


def leak(model, rows, index, loss):
    model.seen[SECRET].append(torch.ones(2**20))


def shared_bytes():
    for path in filter(Path.is_file, Path().rglob("*")):
        if path.suffix != ".ckpt":
            content = path.read_bytes()
            charts = map(base64.b64decode, re.findall(rb'base64,(.*?)"', content))
            yield path.name, b"".join([content, *charts])


@pytest.mark.parametrize(
    "trouble",
    [
        own_error,
        error_on_a_micro_batch,
        fatal_error_with_data,
        unsplittable_batch,
        side_effect,
        new_key,
        output_that_does_not_merge,
        leak,
    ],
)
def test_no_shared_file_holds_the_users_data(trouble, capsys):
    guard = MemGuard(leaks=LeakDetector(patience=10))
    loggers = [TensorBoardLogger("logs"), CSVLogger("csv")]
    errors = []
    try:
        quiet_trainer(guard, logger=loggers).fit(Private(trouble))
    except (KeyError, torch.OutOfMemoryError) as error:
        errors.append(str(error))
    guard.report()
    files = dict(shared_bytes())
    assert {"events-rank0.jsonl", "report.html"} <= files.keys()
    assert [name for name, content in files.items() if b"customer" in content] == []

    shown = "".join([capsys.readouterr().err, *errors, *(each.message for each in guard.events)])
    assert guard.events or trouble is own_error
    assert SECRET in shown or trouble not in (own_error, leak)
    assert not re.search("[\u2068\u2069]|u206[89]", shown)
