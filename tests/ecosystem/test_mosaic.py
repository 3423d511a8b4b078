"""Mosaic's `StreamingDataset` resumes exactly, in its own loader and in torch's."""

import os
import shutil
import tempfile

import pytest
import torch
from torch.utils.data import DataLoader

from support.streams import FAST_FORWARD, Case, across_layouts, assert_streams_resume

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
}


@pytest.fixture
def data(tmp_path):
    with streaming.MDSWriter(out=str(tmp_path / "data"), columns={"id": "int"}, size_limit=1024) as writer:
        for number in range(18):
            writer.write({"id": number})
    return tmp_path / "data"


def test_streams(data, tmp_path):
    assert_streams_resume(CASES, data, tmp_path / "runs")


def on_all_ranks(data, rows, **options):
    local = [tempfile.mkdtemp(dir=data.parent)]
    shutil.copytree(data, local[0], dirs_exist_ok=True)
    if torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(local)
    dataset = streaming.StreamingDataset(local=local[0], shuffle=True, batch_size=rows, shuffle_block_size=8)
    return streaming.StreamingDataLoader(dataset, batch_size=rows, **options)


def test_two_ranks(data, tmp_path):
    def make(data):
        os.environ.update(RANK=os.environ["LOCAL_RANK"], WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")  # as torchrun sets them
        return on_all_ranks(data, 2)

    assert_streams_resume({"own loader": Case(make)}, data, tmp_path / "runs", ranks=2)


@pytest.mark.parametrize("workers", [0, 2])
def test_another_number_of_ranks_or_batch_size(workers, data, tmp_path):
    def make(rows):
        return on_all_ranks(data, rows, num_workers=workers)

    unbroken, _ = across_layouts(make, tmp_path / "unbroken", [(2, 2, None)])
    # The last stop is at the end of the first epoch.
    epochs, said = across_layouts(make, tmp_path / "resumed", [(2, 2, 0), (1, 6, 0), (2, 3, 2), (1, 4, None)])
    assert [len(step) for step in epochs[0]] == [4, 6, 6, 2] and not said
    assert sorted(index for step in epochs[0] for index in step) == list(range(18))
    assert epochs[1] == unbroken[1]
