"""Reads a pipeline into plain values, and looks at the global generators."""

import os
import random

import numpy as np
import torch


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


def scramble():
    """As in a new process."""
    seed = int.from_bytes(os.urandom(4), "little")
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
