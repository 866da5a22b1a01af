"""Batches as libraries make them: graphs, and metadata beside the tensors."""

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.steps import Limit, Net, assert_exact, kinds, loader, token_mean
from tests.support.trainers import quiet_trainer


def test_metadata_is_passed_on_whole_and_a_table_of_rows_is_cut():
    class Named(Net):
        def training_step(self, batch, batch_idx):
            x = batch["x"] * batch["columns"].get_loc("b")
            scale = torch.tensor(batch["table"].scale.to_numpy(), device=x.device)
            return token_mean(self(x * scale[:, None, None]), batch["y"])

    extra = {
        "columns": pd.Index(["a", "b"], dtype=object),
        "table": pd.DataFrame({"scale": range(11)}),
    }
    batches = [{"x": x, "y": y, **extra} for x, y in loader()]
    guard, *_ = assert_exact(Named, Limit(3), DataLoader(batches, batch_size=None, collate_fn=dict))
    assert set(kinds(guard)) == {"oom_recovered"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_pytorch_geometric_s_batches_are_split_by_graph():
    geometric = pytest.importorskip("torch_geometric")

    class Graphs(Net):
        def __init__(self, limit):
            super().__init__(limit)
            self.convolution, self.last = (
                geometric.nn.GCNConv(3, 6).double(),
                nn.Linear(6, 1).double(),
            )

        def forward(self, graphs):
            graphs.x = 2 * graphs.x  # A step may rebind its batch's fields.
            nodes = self.convolution(graphs.x, graphs.edge_index).tanh()
            return self.last(self.limit(geometric.nn.global_mean_pool(nodes, graphs.x_batch)))[:, 0]

        def training_step(self, graphs, batch_idx):
            return (self(graphs) - graphs.y).square().mean()

        def validation_step(self, graphs, batch_idx):
            self.log("loss", self.training_step(graphs, batch_idx), batch_size=graphs.num_graphs)

    torch.manual_seed(0)
    data = [
        geometric.data.Data(torch.randn(n, 3).double(), torch.randint(n, (2, 9)), y=torch.randn(1))
        for n in torch.randint(3, 9, (22,)).tolist()
    ]
    graphs = geometric.loader.DataLoader(data, 11, follow_batch=["x"])
    guard, model, free = assert_exact(Graphs, Limit(4), graphs)
    model.limit.without_grad = 4
    found = quiet_trainer(guard).validate(model, graphs, verbose=False)
    assert found == [pytest.approx(quiet_trainer().validate(free, graphs, verbose=False)[0])]
    # Pooling reads the number of graphs, and the whole batch never ran to be compared.
    assert set(kinds(guard)) == {"oom_recovered", "unverified_split"}
