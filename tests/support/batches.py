"""Reads a pipeline into plain values, and looks at the global generators."""

import json
import random

import numpy as np
import torch

from restrike import LightningModule
from support.runs import BARE


def by_index(pipeline, field, *, epochs=1, shards=1):
    """{(epoch, index): that row of `field`}, over all shards."""
    rows = {}
    for shard in range(shards):
        with pipeline.iterator("numpy", shard, shards) as batches:
            for epoch in range(epochs):
                for batch in batches:
                    pairs = zip(batch["index"].tolist(), batch[field].tolist(), strict=True)
                    rows.update({(epoch, index): row for index, row in pairs})
    return rows


def global_states():
    numpy = np.random.get_state()
    return random.getstate(), numpy[1].tolist(), numpy[2:], torch.get_rng_state().tolist()


class ShapeRecorder(LightningModule):
    shapes = None

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        ShapeRecorder.shapes = {field: tuple(value.shape) for field, value in batch.items()}
        return self.weight + 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def shapes_from_config(train, folder):
    """Those of the first batch under `restrike fit`, where `train` is the config of the pipeline."""
    from restrike.cli import main

    config = {
        "model": {"class_path": f"{__name__}.ShapeRecorder"},
        "data": {"class_path": "PipelineDataModule", "init_args": {"train": train}},
        "trainer": {**BARE, "max_steps": 1, "default_root_dir": str(folder)},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    assert main(["fit", "-c", str(folder / "config.yaml")]) == 0
    return ShapeRecorder.shapes
