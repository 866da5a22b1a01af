"""What `_compat/exchange.py` and the bundle assume of torch and Lightning."""

import pytest
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.demos.boring_classes import BoringModel

from tests.support.trainers import quiet_trainer


def test_the_default_store_is_that_of_the_process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        default = dist.distributed_c10d._get_default_store()
        assert not default.check(["key"])
        default.set("key", b"\0\xff")
        assert (default.check(["key"]), default.get("key")) == (True, b"\0\xff")
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork", "ddp"])
def test_only_launchers_with_a_parent_collect_extra_results(strategy):
    trainer = quiet_trainer(strategy=strategy, devices=2)
    launcher = trainer.strategy.launcher
    if strategy == "ddp":
        assert not hasattr(launcher, "get_extra_results")
    else:
        extra = {**launcher.get_extra_results(trainer), "ours": None}
        launcher.update_main_process_results(trainer, extra)
        assert "ours" not in trainer.callback_metrics


def test_lightning_skips_a_batch_hook_that_is_none():
    callback = Callback()
    for name in dir(Callback):
        if "_batch_" in name or name.startswith(("on_before_", "on_after_")):
            setattr(callback, name, None)
    trainer = quiet_trainer(callback, fast_dev_run=True)
    trainer.fit(BoringModel())
    trainer.test(BoringModel())
    assert len(trainer.predict(BoringModel())) == trainer.global_step == 1
