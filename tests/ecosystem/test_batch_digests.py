"""The self-check reads the batch classes of other libraries."""

import pytest
import torch

from restrike.data.sources.digest import batch_digests

pytestmark = pytest.mark.slow


def encoding(n):
    return pytest.importorskip("transformers").BatchEncoding({"input_ids": [[1, n]]}, tensor_type="pt")


def graphs(n):
    data = pytest.importorskip("torch_geometric.data")
    graph = data.Data(x=torch.ones(4, 2), edge_index=torch.tensor([[0, 1], [1, n]]))
    return data.Batch.from_data_list([graph, graph])


def graphs_of_several_types(n):
    data = pytest.importorskip("torch_geometric.data")
    graph = data.HeteroData()
    graph["paper"].x, graph["paper", "cites", "paper"].edge_index = torch.ones(4, 2), torch.tensor([[0, 1], [1, n]])
    return data.Batch.from_data_list([graph, graph])


def meta_tensor(n):
    return pytest.importorskip("monai.data").MetaTensor(torch.tensor([1.0, n]), meta={"id": id(object())})


def boxes(n):
    return pytest.importorskip("torchvision.tv_tensors").BoundingBoxes(
        [[0, 0, 1, n]], format="XYXY", canvas_size=(4, 4)
    )


@pytest.mark.parametrize("make", [encoding, graphs, graphs_of_several_types, meta_tensor, boxes])
def test_the_digest_follows_the_content(make):
    first, again, other = (batch_digests(batch) for batch in [make(2), make(2), make(3)])
    assert first == again and first.content != other.content
