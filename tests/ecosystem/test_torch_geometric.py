"""Small graphs through PyG's own DataLoader, a random transform, and layers that are sized by the first batch."""

from functools import partial

import pytest
import torch

from support.hidden import EACH_BATCH, Fits
from support.new_process import assert_resumes_in_new_process

pyg = pytest.importorskip("torch_geometric")
pytestmark = pytest.mark.slow


def ring(size):
    nodes = torch.arange(size)
    points = torch.stack([nodes.sin(), nodes.cos()], 1)
    return pyg.data.Data(pos=points, edge_index=torch.stack([nodes, nodes.roll(1)]), y=torch.tensor([size % 2]))


def loader(workers):
    rings = pyg.data.InMemoryDataset(transform=pyg.transforms.RandomJitter(0.1))
    rings.data, rings.slices = rings.collate([ring(size) for size in range(3, 15)])
    return pyg.loader.DataLoader(rings, 4, shuffle=True, num_workers=workers)


def gcn():
    return pyg.nn.GCN(-1, 8, num_layers=2, out_channels=2, dropout=0.2, norm="batch_norm")


def loss(net, batch):
    edges, _ = pyg.utils.dropout_edge(batch.edge_index, 0.2)
    return torch.nn.functional.cross_entropy(pyg.nn.global_mean_pool(net(batch.pos, edges), batch.batch), batch.y)


@pytest.mark.parametrize("workers", [0, 2])
def test_it_resumes(workers, tmp_path):
    assert_resumes_in_new_process(partial(Fits, partial(loader, workers), gcn, loss), tmp_path, saves=[4], **EACH_BATCH)
