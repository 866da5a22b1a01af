import os

import torch
import torch.distributed as dist
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy

from lightning_memguard import MemoryMonitor, load_run
from lightning_memguard._compat import exchange
from lightning_memguard.units import MIB
from tests.callbacks.models import Model, Reporter, loader
from tests.support.isolation import run_isolated
from tests.support.ranks import run_ranks
from tests.support.torch_features import needs_fsdp2
from tests.support.trainers import quiet_trainer


def collectives_in_a_fit(root, *callbacks):
    def count():
        return dist.group.WORLD._get_sequence_number_for_group() if dist.is_initialized() else 0

    options = {"strategy": "ddp", "devices": 2, "log_every_n_steps": 1}
    before = count()
    quiet_trainer(*callbacks, logger=CSVLogger(root), **options).fit(Model(), loader(8), loader(2))
    return count() - before


def fits_with_and_without_a_monitor(root):
    monitor = MemoryMonitor()
    counts = [collectives_in_a_fit(root), collectives_in_a_fit(root, monitor, Reporter(rank=1))]
    return counts, monitor._folder, set(monitor.history()["rank"])


def test_ranks_share_a_folder_and_add_no_collective(tmp_path):
    results = run_ranks(fits_with_and_without_a_monitor, tmp_path)
    for rank, ((without, with_monitor), folder, ranks) in enumerate(results):
        assert with_monitor == without > 0
        assert folder == tmp_path / "lightning_logs/version_1/memguard"
        assert ranks == {rank}
    run = load_run(folder)
    assert run.samples.groupby("rank").size().to_dict() == {0: 7, 1: 7}
    assert list(run.events["rank"]) == [1]


def fit_with_a_monitor_on_rank_zero(root):
    exchange.PATIENCE_SECONDS = 0  # For the other rank's events, which never come.
    monitors = [MemoryMonitor()] if os.environ["RANK"] == "0" else []
    collectives_in_a_fit(root, *monitors)
    return [len(load_run(monitor._folder).samples) for monitor in monitors]


def test_a_monitor_on_rank_zero_alone_does_not_hang(tmp_path):
    assert run_ranks(fit_with_a_monitor_on_rank_zero, tmp_path) == [[7], []]


def forked_fit(root):
    monitor, strategy = MemoryMonitor(), DDPStrategy(start_method="fork")
    trainer = quiet_trainer(monitor, strategy=strategy, devices=2, default_root_dir=root)
    trainer.fit(Model(), loader(6))
    return list(monitor.history().step), monitor._folder


def test_the_parent_of_launched_ranks_gets_the_history(tmp_path):
    assert run_isolated(forked_fit, tmp_path) == ([0, 2], tmp_path / "memguard/version_0")


def sharded_fit(root):
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    class Sharded(Model):
        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    monitor = MemoryMonitor()
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    trainer = quiet_trainer(monitor, strategy=strategy, devices=2, default_root_dir=root)
    trainer.fit(Sharded(torch.nn.Linear(4, 4)), loader(4))
    return monitor._history.peaks(), monitor.events


@needs_fsdp2
def test_a_sharded_model_counts_this_ranks_shard(tmp_path):
    for peaks, events in run_ranks(sharded_fit, tmp_path):
        assert events == []
        assert peaks["parameters_mib"] * MIB == peaks["gradients_mib"] * MIB == 40
        assert peaks["optimizer_state_mib"] * MIB == 2 * 40 + 2 * 4
