"""lightly's memory banks are non-persistent buffers."""

from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from support.hidden import EACH_BATCH, Fits
from support.new_process import assert_resumes_in_new_process

modules = pytest.importorskip("lightly.models.modules")
losses = pytest.importorskip("lightly.loss")
pytestmark = pytest.mark.slow

ROWS = torch.linspace(-1, 1, 12 * 4).reshape(12, 4).sin()


def moco():
    return torch.nn.ModuleDict(
        {
            "head": modules.MoCoProjectionHead(4, 8, 4),
            "neighbours": modules.NNMemoryBankModule((16, 4)),
            "contrast": losses.NTXentLoss(memory_bank_size=(16, 4)),
        }
    )


def loss(net, batch):
    query, key = (net["head"](batch + torch.randn_like(batch) / 10) for _ in range(2))
    return net["contrast"](query, net["neighbours"](key.detach(), update=True))


def test_it_resumes(tmp_path):
    module = partial(Fits, lambda: DataLoader(ROWS, 4, shuffle=True), moco, loss)
    assert_resumes_in_new_process(module, tmp_path, saves=[4], **EACH_BATCH)
