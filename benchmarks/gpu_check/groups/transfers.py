"""What crosses between the host and the GPU: batches one way, and snapshots the other."""

from collections import UserDict
from functools import partial

import torch
from gpu_check import models
from gpu_check.runs import never_waits

from restrike.checkpoints.snapshot import SnapshotBuffers
from restrike.plugins import SingleDevicePlugin


def stage_equals_host(setting):
    """The GPU is kept busy, so the host frees each batch long before it is read."""
    pipeline, backend = models.pipeline(setting.size(1021, 13), 4, side=128), getattr(torch, setting.device)
    with backend.stream(backend.Stream()), pipeline.iterator(device=setting.device) as iterator:
        busy, copies = torch.ones(setting.size((2048, 2048), (2, 2)), device=setting.device), []
        for batch in iterator:
            busy @ busy @ busy
            copies.append({name: value.clone() for name, value in batch.items()})
    backend.synchronize()
    assert {value.device.type for batch in copies for value in batch.values()} == {setting.device}
    with pipeline.iterator() as on_host:
        torch.testing.assert_close(copies, list(on_host), rtol=0, atol=0, check_device=False)
    return f"{len(copies)} batches, bit for bit"


class Encoding(UserDict):
    """As a tokenizer's `BatchEncoding`, which has more than its items."""

    word_ids = None

    def to(self, device):
        self.data = {name: value.to(device) for name, value in self.items()}
        return self


def batch_arrives_whole(setting):
    encoding = Encoding(words=torch.arange(3))
    encoding.word_ids = [0, 0, 1]
    encoding, rows = SingleDevicePlugin(setting.device).batch_to_device([encoding, torch.ones(1).expand(2)])
    assert (encoding.word_ids, encoding["words"].tolist(), rows.tolist()) == ([0, 0, 1], [0, 1, 2], [1, 1])
    assert encoding["words"].device.type == rows.device.type == setting.device
    return "with its class and attributes"


def snapshot_is_pinned(setting):
    """Memory that was unmapped while still pinned could not be pinned again at that address."""
    weights = torch.rand(setting.size(2**26, 2**12) + 1, device=setting.device)
    for _ in range(3):
        copy = SnapshotBuffers().take(weights.add_(1)).load()
        assert copy.is_pinned() == setting.on_gpu, "The driver refused to pin it."
        assert torch.equal(copy, weights.cpu())
        del copy
    return f"{4 * len(weights)} bytes, taken and given back 3 times"


def checks(setting):
    def steps(make_data):
        return never_waits(setting, models.Classifier(models.ResNet(setting.size(32, 2))), make_data(32, 4))

    return {
        "the GPU stage gives the host's batches": partial(stage_equals_host, setting),
        "a batch of another class arrives whole": partial(batch_arrives_whole, setting),
        "steps from a DataLoader": partial(steps, models.loader),
        "steps from a Pipeline": partial(steps, models.pipeline),
        "a background save's snapshot is pinned": partial(snapshot_is_pinned, setting),
    }
