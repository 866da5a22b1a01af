"""docs/metrics.md is true: its YAML runs under LightningCLI, and it lists the keys that exist."""

import re
import sys
from pathlib import Path

from lightning.pytorch.cli import LightningCLI

from lightning_memguard import MemGuard
from tests.callbacks.models import Model, loader
from tests.support.trainers import quiet_trainer

MANUAL = (Path(__file__).parents[2] / "docs/metrics.md").read_text(encoding="utf-8")
(BUNDLED,) = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)
ONE_BY_ONE = """
trainer:
  callbacks:
    - {class_path: lightning_memguard.MemoryMonitor, init_args: {run_files: false}}
    - {class_path: lightning_memguard.OOMRecovery, init_args: {min_micro_batch: 2}}
    - {class_path: lightning_memguard.LeakDetector, init_args: {min_growth: 64MiB}}
    - {class_path: lightning_memguard.HostGuard, init_args: {limit: 64GiB}}
    - {class_path: lightning_memguard.StallWatchdog, init_args: {timeout: 900}}
"""


class Configured(Model):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return loader(2)


def fit_from(config, monkeypatch):
    """The package's callbacks, after `fit --config` has run and saved its own configuration."""
    Path("fit.yaml").write_text(config)
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "fit.yaml"])
    defaults = {"accelerator": "cpu", "max_epochs": 1, "enable_progress_bar": False}
    trainer = LightningCLI(
        Configured, trainer_defaults=defaults, seed_everything_default=False
    ).trainer
    assert trainer.global_step == 2
    assert "lightning_memguard." in Path(trainer.log_dir, "config.yaml").read_text()
    return [each for each in trainer.callbacks if each.__module__.startswith("lightning_memguard")]


def test_memguard_is_configured_from_yaml(monkeypatch):
    (guard,) = fit_from(BUNDLED, monkeypatch)
    members = {type(member).__name__: member for member in (guard, *guard._bundled)}
    assert "LeakDetector" not in members
    assert members["HostGuard"]._limit_bytes == 64 * 2**30
    assert not guard.history().empty


def test_each_callback_is_configured_from_yaml(monkeypatch):
    monitor, _, leaks, host, stall = fit_from(ONE_BY_ONE, monkeypatch)
    assert monitor._folder is None
    assert "recoveries_count" in monitor.history()
    assert (leaks._min_growth, host._limit_bytes, stall._timeout_s) == (64 * 2**20, 64 * 2**30, 900)


def test_the_manual_lists_every_column_of_a_guarded_run():
    guard = MemGuard(summary=False)
    quiet_trainer(guard).fit(Model(), loader(2))
    assert {"micro_batch_rows", "recoveries_count", "amp_flag"} <= set(guard.history().columns)
    assert [name for name in guard.history().columns if f"`{name}`" not in MANUAL] == []
