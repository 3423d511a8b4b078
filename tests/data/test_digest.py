from dataclasses import dataclass

import numpy as np
import pytest
import torch

from restrike.data.sources.digest import batch_digest


@dataclass
class Custom:
    inputs: torch.Tensor


@pytest.mark.parametrize(
    "batch",
    [
        lambda n: n,
        lambda n: [str(n), b"text"],
        lambda n: torch.tensor(n),
        lambda n: torch.tensor([[1, n], [2, 3]], dtype=torch.bfloat16)[:1, 1],
        lambda n: {"a": (np.array([n]), np.array(["name"], dtype=object)), 1: None},
        lambda n: Custom(torch.tensor([float(n)], requires_grad=True)),
        lambda n: (n, torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.empty(0)),
    ],
)
def test_equal_batches_have_one_digest_and_others_another(batch):
    assert batch_digest(batch(5)) == batch_digest(batch(5)) != batch_digest(batch(6))


def test_paths_and_the_order_of_keys_do_not_count():
    assert batch_digest({"x": 1, "y": 2, "path": "/a/1"}) == batch_digest({"y": 2, "x": 1, "path": "/b/1"})
