import copy
import pickle
import random

import numpy as np
import pandas as pd
import psutil
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from lightning_memguard import MemoryMonitor, load_run
from lightning_memguard.probes import cgroup, host, process
from lightning_memguard.units import MIB
from tests.callbacks.models import Model, Reporter, Steps, loader
from tests.support.trainers import quiet_trainer


def places(monitor):
    return list(monitor.history()[["stage", "step"]].itertuples(index=False, name=None))


def test_samples_come_after_the_first_step_at_the_interval_and_at_epoch_ends():
    monitor = MemoryMonitor()
    trainer = quiet_trainer(monitor, log_every_n_steps=3, max_epochs=2, num_sanity_val_steps=3)
    trainer.fit(Model(), loader(4), loader(3))
    assert places(monitor) == [
        *[("train", 0), ("train", 2), ("validate", 3), ("validate", 3), ("train", 3)],
        *[("train", 5), ("validate", 7), ("validate", 7), ("train", 7)],
    ]
    assert list(monitor.history().epoch) == [0] * 5 + [1] * 4
    assert monitor.events == []


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 3}, {"max_steps": 9}])
def test_values_lie_on_the_step_axis_of_self_log(tmp_path, options):
    logger = CSVLogger(tmp_path)
    trainer = quiet_trainer(
        MemoryMonitor(), logger=logger, log_every_n_steps=2, max_epochs=2, **options
    )
    trainer.fit(Model(), loader(7), loader(1))
    trainer.test(Model(), loader(1), verbose=False)
    table = pd.read_csv(f"{logger.log_dir}/metrics.csv")
    theirs = table.dropna(subset=["loss", "epoch_loss", "score"], how="all")
    assert list(table.dropna(subset="memory/host_rss_mib").step) == list(theirs.step)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_a_run_without_training_is_sampled(stage):
    monitor = MemoryMonitor()
    getattr(quiet_trainer(monitor, log_every_n_steps=2), stage)(Model(), loader(5))
    assert places(monitor) == [(stage, 0)] * 3
    first = monitor.history().iloc[0]
    assert first.parameters_mib * MIB == 80
    assert first.filter(like="footprint").dropna().index.tolist() == [
        "footprint_before_setup_mib",
        "footprint_model_on_device_mib",
        "footprint_after_forward_mib",
    ]


def test_an_interval_of_zero_leaves_the_first_step_and_the_epoch_end():
    monitor = MemoryMonitor()
    quiet_trainer(monitor, log_every_n_steps=0).fit(Model(), loader(4))
    assert places(monitor) == [("train", 0), ("train", 3)]


def test_host_memory_follows_an_allocation():
    monitor, kept = MemoryMonitor(), []
    grow = LambdaCallback(on_train_batch_start=lambda *_: kept.append(torch.ones(8 * MIB)))
    quiet_trainer(grow, monitor, log_every_n_steps=1).fit(Model(), loader(3))
    history = monitor.history()
    assert history.host_rss_mib[2] - history.host_rss_mib[1] == pytest.approx(32, abs=4)
    assert (history.host_available_mib <= history.host_limit_mib).all()
    assert not history.columns.str.startswith(("device_", "board_", "workers_")).any()


def test_workers_count_with_their_share_and_not_their_rss():
    monitor = MemoryMonitor()
    quiet_trainer(monitor).fit(Model(), loader(3, num_workers=2, multiprocessing_context="fork"))
    first = monitor.history().iloc[0]
    assert 1 < first.workers_pss_mib < first.host_rss_mib


def test_the_jobs_limit_bounds_what_is_available(monkeypatch):
    monkeypatch.setattr(host, "job_memory", lambda: cgroup.JobMemory(100 * MIB, 70 * MIB, 0))
    monitor = MemoryMonitor()
    quiet_trainer(monitor).fit(Model(), loader(1))
    assert monitor._history.peaks()["host_limit_mib"] == 100
    assert monitor._history.peaks()["host_available_mib"] == 30


def test_gauges_join_the_row_and_win_over_the_probes():
    class Limited(Reporter):
        def _gauges(self):
            return {**super()._gauges(), "host_limit_mib": 123.0}

    monitor = MemoryMonitor()
    quiet_trainer(monitor, Limited(), log_every_n_steps=1).fit(Model(), loader(3))
    assert list(monitor.history().micro_batch_rows) == [8, 8, 4, 4]
    assert set(monitor.history().host_limit_mib) == {123.0}


def test_offloading_and_skips_reach_the_history_the_logger_and_the_run_files(tmp_path):
    class Offloading(Reporter):
        def _gauges(self):
            return {"offloaded_mib": 1.5 * (self.rows < 8), "skipped_batches_count": 8 - self.rows}

    monitor, logger = MemoryMonitor(), CSVLogger(tmp_path)
    quiet_trainer(monitor, Offloading(), logger=logger, log_every_n_steps=1).fit(Model(), loader(3))
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv").dropna(subset="memory/host_rss_mib")
    logged = logged.ffill().rename(columns=lambda key: key.removeprefix("memory/"))
    for table in (monitor.history(), logged, load_run(monitor._folder).samples):
        assert list(table.offloaded_mib) == [0, 0, 1.5, 1.5]
        assert list(table.skipped_batches_count) == [0, 0, 4, 4]


def test_a_failing_probe_is_reported_once_and_spares_the_others(monkeypatch):
    def fail():
        raise OSError("no /proc")

    monkeypatch.setattr(host, "machine_memory", fail)
    monitor = MemoryMonitor()
    trainer = quiet_trainer(monitor, log_every_n_steps=1)
    trainer.fit(Model(), loader(3))
    (notice,) = monitor.events
    assert "could not read the host's limit (OSError: no /proc)" in notice.message
    assert trainer.global_step == 3
    assert monitor.history().host_rss_mib.count() == 4


def test_the_death_of_a_worker_is_not_taken_for_a_failing_probe(monkeypatch):
    errors = [RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed.")]

    def interrupted():
        if errors:
            raise errors.pop()

    monkeypatch.setattr(process, "shared_memory", interrupted)
    with pytest.raises(RuntimeError, match="killed by signal"):
        quiet_trainer(MemoryMonitor()).fit(Model(), loader(1))


def test_training_and_the_random_generators_are_untouched():
    def train(*callbacks):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        model = Model(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()))
        quiet_trainer(*callbacks, log_every_n_steps=1).fit(model, loader(3), loader(1))
        return model.net[0].weight.tolist(), torch.rand(1), np.random.rand(), random.random()

    assert train(MemoryMonitor()) == train()


def test_it_pickles_at_any_time_fits_again_and_leaves_no_file_open(tmp_path):
    monitor, copies = pickle.loads(pickle.dumps(MemoryMonitor())), []
    during = LambdaCallback(on_train_epoch_end=lambda *_: copies.append(pickle.dumps(monitor)))
    quiet_trainer(monitor, during).fit(Model(), loader(2))
    # The deep copy comes last, since it adds its samples to the original too.
    for again in (pickle.loads(copies[0]), monitor, copy.deepcopy(monitor)):
        quiet_trainer(again).fit(Model(), loader(3))
        assert list(again.history().step) == [0, 1, 0, 2]
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


def test_it_works_under_the_other_namespace(tmp_path):
    class OtherModel(Steps, pytorch_lightning.LightningModule):
        pass

    monitor, logger = MemoryMonitor(), pytorch_lightning.loggers.CSVLogger(tmp_path)
    quiet_trainer(monitor, namespace=pytorch_lightning, logger=logger).fit(OtherModel(), loader(2))
    assert pd.read_csv(f"{logger.log_dir}/metrics.csv")["memory/host_rss_mib"].count() == 1
    assert monitor.events == []


def test_history_before_a_run_is_empty():
    assert MemoryMonitor().history().empty


def test_a_wrong_option_names_the_valid_values():
    with pytest.raises(ValueError, match="run_files must be one of True, False"):
        MemoryMonitor(run_files="yes")
