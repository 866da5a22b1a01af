"""The wording of `preflight`'s table. Other tests compare its figures."""

import lightning.pytorch as pl
import pytest
from torch import nn

from lightning_memguard import MemGuard, preflight
from lightning_memguard.units import MIB, format_bytes
from tests.forecast.models import Mlp
from tests.support.trainers import quiet_trainer

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:.*no `val_dataloader`")]


class Deep(Mlp):
    def __init__(self, norm):
        super().__init__()
        self.net.extend([each for _ in range(8) for each in (norm(64), nn.Tanh())])


class Keeps(Mlp):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def validation_step(self, batch, index):
        self.outputs.append(self.net(batch))


class Upload(pl.Callback):
    def on_train_batch_end(self, *_):
        raise AssertionError("a callback ran")


def test_the_table_is_printed(capsys):
    result = preflight(
        quiet_trainer(Upload(), pl.callbacks.EarlyStopping("loss"), MemGuard()),
        Mlp(512),
        Mlp.loader(4),
        limit="8MiB",
    )
    lines = str(result).splitlines()
    assert capsys.readouterr().out == f"{result}\n"
    peak = f"{format_bytes(result.peak_bytes)} of 8 MiB ({result.peak_bytes / (8 * MIB):.0%})"
    assert lines[:3] == [
        f"Fits: the peak is {peak}, in the optimizer's update.",
        "Measured on the largest batch (4 x 8).",
        "By kind:",
    ]
    assert (
        f"       1 MiB {MIB / result.peak_bytes:4.0%}  net.2 (weight), 512 x 512 float32" in lines
    )
    assert lines[-3:] == [
        f"The largest batch size for training is {result.max_batch_size} (now 4).",
        "Scanned all 3 training batches.",
        "Callbacks were not run, so the peak leaves out Upload.",
    ]


@pytest.mark.parametrize(
    ("model", "loaders", "limit", "outlook"),
    [
        (Mlp(512), [(4,)], "3MiB", "The model's state is too large at any batch size."),
        (Keeps(), [(4,), (256, 40, True)], "1MiB", "Your objects keep 2.4"),
        (Mlp(), [(8,), (4096, 3, True)], "1MiB", "MemGuard would run validation in micro-batches"),
        (Deep(nn.LayerNorm), [(1024, 3, True)], "3MiB", "MemGuard would run it as about 2 micro-"),
        (Deep(nn.BatchNorm1d), [(1024, 3, True)], "3MiB", "MemGuard would run the batch whole"),
    ],
    ids=["state", "kept", "validation", "splittable", "batch norm"],
)
def test_what_recovery_would_do(model, loaders, limit, outlook):
    result = preflight(
        quiet_trainer(), model, *(Mlp.loader(*each) for each in loaders), limit=limit
    )
    assert str(result).splitlines()[-1 - len(loaders)][: len(outlook)] == outlook
