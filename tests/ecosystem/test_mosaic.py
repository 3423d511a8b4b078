"""Mosaic's `StreamingDataset` resumes exactly, in its own loader and in torch's."""

import shutil
import tempfile

import pytest
from torch.utils.data import DataLoader

from support.streams import FAST_FORWARD, Case, assert_streams_resume

streaming = pytest.importorskip("streaming")
pytestmark = pytest.mark.slow

WORKERS, PERSISTENT = {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}


def case(says=FAST_FORWARD, flags=None, loader=None, **options):
    def make(data):
        local = tempfile.mkdtemp(dir=data.parent)  # no two data sets may have one folder
        shutil.copytree(data, local, dirs_exist_ok=True)
        dataset = streaming.StreamingDataset(local=local, shuffle=True, batch_size=4, shuffle_block_size=8)
        return (loader or streaming.StreamingDataLoader)(dataset, batch_size=4, **options)

    return Case(make, says, flags or {})


CASES = {
    "own loader": case(None),
    "limited": case(None, {"limit_train_batches": 3}),
    "replayed": case(None, {"resume_data": "replay"}),
    "workers": case(None, **WORKERS),
    "persistent workers": case(**PERSISTENT),
    "DataLoader": case(loader=DataLoader),
    "DataLoader, workers": case(loader=DataLoader, **WORKERS),
}


def test_streams(tmp_path):
    with streaming.MDSWriter(out=str(tmp_path / "data"), columns={"id": "int"}, size_limit=1024) as writer:
        for number in range(18):
            writer.write({"id": number})
    assert_streams_resume(CASES, tmp_path / "data", tmp_path / "runs")
