from pathlib import Path

import pandas as pd
import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from lightning_memguard import MemoryMonitor, load_run
from tests.callbacks.models import Model, Reporter, loader
from tests.support.trainers import quiet_trainer


def folder_of_a_fit(monitor=None, **options):
    monitor = monitor or MemoryMonitor()
    quiet_trainer(monitor, **options).fit(Model(), loader(1))
    return monitor._folder


def test_the_files_hold_the_history_and_the_events_of_all_calls_of_a_trainer(tmp_path):
    monitor, reporter = MemoryMonitor(), Reporter()
    trainer = quiet_trainer(monitor, reporter, logger=CSVLogger(tmp_path), log_every_n_steps=2)
    trainer.fit(Model(), loader(4))
    trainer.predict(Model(), loader(1))
    run = load_run(tmp_path / "lightning_logs/version_0/memguard")
    pd.testing.assert_frame_equal(run.samples, monitor.history())
    assert list(run.events.message) == [f"step 2: {Reporter.MESSAGE}"]
    assert run.endings == {0: "finished"}


def test_runs_without_a_logger_each_get_a_folder_under_the_root(tmp_path):
    monitor = MemoryMonitor()
    folders = [folder_of_a_fit(monitor, default_root_dir=tmp_path / "root") for _ in range(2)]
    assert folders == [tmp_path / "root/memguard/version_0", tmp_path / "root/memguard/version_1"]
    assert [len(load_run(folder).samples) for folder in folders] == [2, 2]


@pytest.mark.filterwarnings("ignore:Experiment logs directory")
def test_runs_with_one_log_folder_do_not_mix(tmp_path):
    folders = [folder_of_a_fit(logger=CSVLogger(tmp_path, "", "job")) for _ in range(2)]
    assert folders == [tmp_path / "job/memguard", tmp_path / "job/memguard_1"]


def test_remote_logs_leave_the_files_on_this_machine(tmp_path):
    remote = f"memory://{tmp_path.name}"
    local = folder_of_a_fit(logger=CSVLogger(remote), default_root_dir=f"file://{tmp_path}/root")
    assert local == tmp_path / "root/memguard/version_0"
    assert folder_of_a_fit(default_root_dir=remote) == tmp_path / "memguard/version_0"


def test_nothing_is_written_when_switched_off_or_in_a_fast_dev_run(tmp_path):
    assert folder_of_a_fit(MemoryMonitor(run_files=False)) is None
    assert folder_of_a_fit(fast_dev_run=True) is None
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_cannot_be_made_gives_one_warning(tmp_path):
    (tmp_path / "memguard").touch()
    monitor = MemoryMonitor()
    with pytest.warns(UserWarning, match="cannot write its run files") as caught:
        folder_of_a_fit(monitor)
    assert sum("run files" in str(warning.message) for warning in caught) == 1
    assert len(monitor.history()) == 2


def test_events_before_set_up_and_after_teardown_are_kept():
    class Early(Reporter):
        def setup(self, trainer, pl_module, stage):
            self._emit(trainer, "notice", "early")

    class Late(Reporter):
        def teardown(self, trainer, pl_module, stage):
            self._emit(trainer, "notice", "late")

    monitor = MemoryMonitor()
    quiet_trainer(Early(), monitor, Late()).fit(Model(), loader(1))
    assert list(load_run(monitor._folder).events.message) == ["step 0: early", "step 1: late"]


def test_an_error_in_the_first_step_leaves_the_footprint_so_far():
    def fail(*_):
        raise MemoryError("full")

    monitor = MemoryMonitor()
    with pytest.raises(MemoryError):
        quiet_trainer(monitor, LambdaCallback(on_before_backward=fail)).fit(Model(), loader(1))
    run, line = load_run(monitor._folder), fail.__code__.co_firstlineno + 1
    assert run.endings == {0: f"MemoryError: raised in fail ({Path(__file__).name}, line {line})"}
    assert run.samples.footprint_after_forward_mib[0] > 0
