"""What recovery assumes of Lightning's and torch's private names."""

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loops.optimization.automatic import _AutomaticOptimization
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection

from lightning_memguard import OOMRecovery
from lightning_memguard._compat import allocator_settings, tensors
from lightning_memguard._compat.failure_phase import places_of
from lightning_memguard._compat.logs import SUMS_STATE
from lightning_memguard._compat.loops import loader_batch_size
from lightning_memguard._compat.modules import BUILT_IN_ATTRIBUTES
from lightning_memguard.recovery.gradients.ledgers import (
    Counts,
    HookLedger,
    VersionLedger,
    dropping_first,
)
from tests.support.isolation import run_isolated
from tests.support.steps import Net, as_loader, fit, loader


@pytest.mark.parametrize(
    ("owner", "name"),
    [(_AutomaticOptimization, "_make_closure"), (_ResultCollection, "update_metrics")],
)
def test_a_moved_name_stops_the_run_at_set_up(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    model = Net()
    with pytest.raises(RuntimeError, match=rf"{name}.*supports Lightning 2\.4 to"):
        fit(model, None, OOMRecovery())
    assert model.limit.passes == []


def test_a_changed_signature_stops_the_run_at_set_up(monkeypatch):
    monkeypatch.setattr(_AutomaticOptimization, "_make_closure", lambda self, optimizer, kwargs: 0)
    with pytest.raises(RuntimeError, match="_make_closure"):
        fit(Net(), None, OOMRecovery())


@pytest.mark.parametrize(
    ("hook", "places"),
    [
        ("on_before_batch_transfer", {"transfer"}),
        ("on_after_batch_transfer", {"transfer"}),
        ("training_step", {"optimizer"}),
        ("on_before_backward", {"optimizer"}),
        ("on_after_backward", {"optimizer", "after_backward"}),
        ("on_before_optimizer_step", {"optimizer", "before_update"}),
    ],
)
def test_a_traceback_shows_where_lightning_was(hook, places):
    def fail(*_, **__):
        raise KeyError

    with pytest.raises(KeyError) as raised:
        fit(type("Fails", (Net,), {hook: fail})())
    assert places_of(raised.value) == places


def test_the_loader_s_batch_size_is_known_for_full_batches():
    sizes = []

    class Asks(Net):
        def on_train_batch_start(self, *_):
            sizes.append(loader_batch_size(self.trainer))

    fit(Asks(), loader(3))
    fit(Asks(), as_loader(list(loader(2))))
    assert sizes == [11, 11, None, None, None]


@pytest.mark.parametrize("reduce_fx", ["mean", "sum", "max"])
def test_logging_a_value_rebinds_only_the_known_attributes(reduce_fx):
    results = _ResultCollection(training=True)
    results.log("training_step", "x", torch.tensor(1.0), on_step=True, reduce_fx=reduce_fx)
    (sums,) = results.values()
    before, value = dict(vars(sums)), sums.value.clone()
    results.update_metrics("training_step.x", torch.tensor(5.0), 3)
    changed = {name for name, now in vars(sums).items() if now is not before[name]}
    assert {"value"} <= changed <= set(SUMS_STATE)
    assert before["value"] == value


def test_versions_and_hooks_count_the_same_additions_and_a_mask_drops_them():
    parameters = [torch.ones(2, requires_grad=True) for _ in range(3)]
    sum(parameters).sum().backward()
    versions, hooks = VersionLedger(parameters), HookLedger(parameters)
    with dropping_first(parameters, Counts({1: 1})):
        for _ in range(2):
            (parameters[0] + parameters[1]).sum().backward()
    assert versions.received() == hooks.received() == {0: 2, 1: 1}
    assert hooks.visited() == {0: 2, 1: 2}
    assert [p.grad[0].item() for p in parameters] == [3, 2, 1]


def test_an_alias_shares_storage_gradient_and_hooks():
    parameter = torch.nn.Parameter(torch.ones(2))
    parameter.register_hook(lambda grad: 10 * grad)
    parameter.grad = torch.ones(2)
    alias = tensors.alias_of(parameter)
    alias.sum().backward()
    assert alias.data_ptr() == parameter.data_ptr()
    assert parameter.grad.tolist() == [11, 11]


def test_lightning_s_own_attributes_are_known():
    assert vars(LightningModule()).keys() <= BUILT_IN_ATTRIBUTES


def test_only_an_optimizer_s_own_code_counts_as_its_update():
    class Fails(torch.optim.SGD):
        def step(self, closure):
            closure()
            raise KeyError

    model = Net()
    model.configure_optimizers = lambda: Fails(model.parameters())
    with pytest.raises(KeyError) as raised:
        fit(model)
    assert places_of(raised.value) == {"optimizer", "update"}


def test_ddp_has_the_methods_that_a_traceback_is_searched_for():
    assert {"_pre_forward", "_post_forward"} <= vars(
        torch.nn.parallel.DistributedDataParallel
    ).keys()


def set_and_get():
    allocator_settings.set_allocator_settings("max_split_size_mb:128,expandable_segments:True")
    return allocator_settings.allocator_settings()


@pytest.mark.skipif(torch.__version__ < "2.12", reason="the getter came with torch 2.12")
def test_the_allocator_takes_and_gives_back_its_settings():
    assert run_isolated(set_and_get) == "max_split_size_mb:128,expandable_segments:True"
