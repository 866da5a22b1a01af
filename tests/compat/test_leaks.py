"""The private names behind LeakDetector."""

import multiprocessing

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

from lightning_memguard._compat import graphs
from lightning_memguard._compat.running_loop import (
    compiled_graphs,
    loader_worker_pids,
    logged_metrics,
    running_loaders,
    running_worker_pools,
)
from tests.support.isolation import run_isolated
from tests.support.torch_features import needs_visible_saved_tensors
from tests.support.trainers import quiet_trainer


def saved_by(node):
    return list(graphs.saved_values(node, graphs.saved_fields(type(node))))


def test_nodes_are_numbered_in_order_and_end_in_their_leaves():
    leaf = torch.ones(3, requires_grad=True)
    newer = graphs.node_of(leaf.exp().sum())
    older = newer.next_functions[0][0]
    accumulate = older.next_functions[0][0]
    assert graphs.sequence_number(newer) == graphs.sequence_number(older) + 1
    assert graphs.sequence_number(accumulate) == graphs.LEAF_AGE
    assert saved_by(accumulate)[0] is leaf


@needs_visible_saved_tensors
def test_saved_tensors_show_until_backward_frees_them():
    result = torch.ones(3, requires_grad=True).exp()
    (saved,) = saved_by(result.grad_fn)
    assert graphs.storage_of(saved)[0] == graphs.storage_of(result[1:])[0]
    result.sum().backward()
    assert not any(isinstance(value, torch.Tensor) for value in saved_by(result.grad_fn))


def test_each_recompilation_is_counted():
    before = compiled_graphs()
    compiled = torch.compile(lambda rows: rows + 1, backend="eager", dynamic=False)
    for rows in (2, 3, 2):
        compiled(torch.ones(rows))
    assert compiled_graphs() == before + 2


def test_a_module_keeps_its_members_in_these_tables():
    assert vars(torch.nn.Module()).keys() >= graphs.MODULE_TABLES


def observe_a_fit():
    seen = {}
    train, validation = TensorDataset(torch.ones(2, 1)), TensorDataset(torch.ones(3, 1))

    class Lit(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.mean = torch.nn.Linear(1, 1), MeanMetric()

        def observe(self, stage):
            (pool,) = running_worker_pools(self.trainer)
            children = {child.pid for child in multiprocessing.active_children()}
            seen[stage] = (
                len(children & set(pool.pids)),
                len(pool.dataset),
                pool.persistent,
                {len(loader) for loader in running_loaders(self.trainer)},
                logged_metrics(self.trainer),
                len(children & loader_worker_pids(self.trainer)),
            )

        def training_step(self, batch):
            self.mean.update(1.0)
            self.log("mean", self.mean)
            self.observe("train")
            return self.layer(batch[0]).sum()

        def validation_step(self, batch):
            self.observe("validate")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet_trainer().fit(
        Lit(),
        DataLoader(train, num_workers=2, persistent_workers=True, multiprocessing_context="fork"),
        DataLoader(validation, num_workers=1, multiprocessing_context="fork"),
    )
    return seen


def test_the_running_loop_shows_its_workers_loaders_and_metrics():
    assert run_isolated(observe_a_fit) == {
        "train": (2, 2, True, {2}, {"mean"}, 2),
        "validate": (1, 3, False, {2, 3}, {"mean"}, 3),
    }
