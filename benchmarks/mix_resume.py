"""Time from `fit(ckpt_path=...)` to the first batch, 90% into an epoch of a mixture of 100 million samples.

Training that far would take hours, so the checkpoint is one of step 1 with its data position moved there. Building the
mix is timed too.
"""

import statistics
import tempfile
import time

import torch
from common import quietly, report
from resume_cost import FLAGS, Model, Numbers

from restrike import Trainer
from restrike.data import Pipeline, readers

SIZES, WEIGHTS, ROWS = (75_000_000, 24_000_000, 1_000_000), (6, 3, 1), 256
POSITION = sum(SIZES) * 9 // 10


class Noting(Model):
    def training_step(self, batch):
        self.indices = batch["index"].tolist()
        return super().training_step(batch)


def pipeline():
    return Pipeline(readers.mix([Numbers(size) for size in SIZES], WEIGHTS), batch_size=ROWS, shuffle=True)


def move_position(state):
    if isinstance(state, dict) and {"iterator", "samples"} <= state.keys():
        state["samples"] = POSITION
    elif isinstance(state, dict | list):
        for value in state.values() if isinstance(state, dict) else state:
            move_position(value)


def main():
    with pipeline().iterator("numpy") as iterator:
        iterator.seek(0, POSITION)
        expected = next(iterator)["index"].tolist()
    seconds = []
    with tempfile.TemporaryDirectory() as folder, quietly():
        trainer, path = Trainer(max_steps=1, **FLAGS), f"{folder}/90.ckpt"
        trainer.fit(Noting(), pipeline())
        trainer.save_checkpoint(path)
        checkpoint = torch.load(path, weights_only=True)
        move_position(checkpoint["restrike"])
        torch.save(checkpoint, path)
        for _ in range(5):
            model, trainer, begin = Noting(), Trainer(max_steps=2, **FLAGS), time.perf_counter()
            trainer.fit(model, pipeline(), ckpt_path=path)
            seconds.append(model.first_batch_at - begin)
            assert model.indices == expected, "the resume did not start at the saved position"
    report("Resume 90% into a mix of 100 million samples", statistics.median(seconds), "limit", 1, "s", at_most=1)


if __name__ == "__main__":
    main()
