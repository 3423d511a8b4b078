"""`ops.Transform` and `collate` on real DDP ranks."""

import random
from functools import partial

import numpy as np
import pytest
import torch

from restrike.data import Pipeline, ops, readers, stack
from support.ranks import ddp, on_ranks
from support.runs import Recorder, run

SIZE = 13  # The last step leaves one rank a filler.


def jitter(x):
    return x + torch.randn(4).numpy() + np.float32(np.random.rand() + random.random())


def mix(samples, rng):
    batch = stack(samples)
    share = np.float32(np.random.beta(1, 1) * torch.rand(()).item())
    return {**batch, "x": share * batch["x"] + (1 - share) * rng.permutation(batch["x"])}


def pipeline(workers):
    reader = readers.arrays(x=np.random.default_rng(0).random((SIZE, 4), np.float32), y=np.arange(SIZE) % 2)
    steps = [ops.Transform(jitter, field="x", takes="array")]
    return Pipeline(reader, steps, batch_size=3, shuffle=True, collate=mix, num_workers=workers)


def module(workers):
    return Recorder(partial(pipeline, workers), partial(pipeline, 0))


@pytest.mark.slow
def test_new_ranks_go_on_as_the_unbroken_run(tmp_path):
    flags = {"hooks": ["on_train_batch_end"], **ddp(2)}

    def part(name, workers, **options):
        def work():
            done = run(partial(module, workers), tmp_path / name, **flags, **options)
            assert not done.warnings
            return done.trace, done.ending, [length for _, length in done.saves]

        return on_ranks(2, work)

    unbroken = part("unbroken", 0)
    part("stopped", 0, max_steps=5)
    for save, workers in [(1, 1), (4, 0)]:
        resumed = part(f"from {save}", workers, resume=tmp_path / "stopped" / f"{save}.ckpt")
        for (trace, ending, saves), (later_trace, later_ending, _) in zip(unbroken, resumed, strict=True):
            assert (later_trace, later_ending) == (trace[saves[save] :], ending)
    for rank, (trace, _, _) in enumerate(unbroken):
        alone = pipeline(0).iterator(shard_id=rank, num_shards=2, filler=True)
        expected = [(batch["index"].tolist(), batch["x"].tolist()) for _ in range(2) for batch in alone]
        assert [entry[5:7] for entry in trace if entry[0] == "train"] == expected
