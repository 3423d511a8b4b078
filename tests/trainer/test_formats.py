"""Files that released versions wrote. They must open, whole, for ever: add to them, never replace one.

Each was saved by `write`, inside an epoch and with gradients half accumulated. Beside it is what its run did next.
"""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from support import loaders
from support.runs import Recorder, run

FORMATS = Path(__file__).parent / "formats"
OPTIONS = {"accumulate_grad_batches": 2, "val_check_interval": 2, "hooks": ["on_train_batch_end"]}


def every_kind_of_source():
    return {
        "pipeline": loaders.pipeline(),
        "shuffled": loaders.shuffled(),
        "sampler": DataLoader(loaders.Noisy(), batch_sampler=loaders.RememberingBatchSampler()),
        "stateful": loaders.ContinuingLoader(),
        "stream": DataLoader(loaders.SizedStream(), batch_size=4),
    }


MODULE = partial(Recorder, every_kind_of_source)


def summary(done, after=0):
    steps = [entry for entry in done.trace[after:] if entry[0] == "train"]
    return {"samples": [step[5] for step in steps], "losses": [step[7] for step in steps], "ending": done.ending}


def write(folder, name):
    unbroken = run(MODULE, folder, **OPTIONS)
    path, done = unbroken.saves[2]
    (FORMATS / f"{name}.ckpt").write_bytes(path.read_bytes())
    (FORMATS / f"{name}.json").write_text(json.dumps(summary(unbroken, done)) + "\n")


@pytest.mark.skipif(
    torch.__version__ < "2.13", reason="the files hold the optimizer state and dropout of a newer torch"
)
@pytest.mark.parametrize("name", ["format-1", "format-1-revision-1", "format-2", "format-3"])
def test_a_released_format_resumes(name, tmp_path):
    resumed = run(MODULE, tmp_path, resume=FORMATS / f"{name}.ckpt", most=0, **OPTIONS)
    found, expected = json.loads(json.dumps(summary(resumed))), json.loads((FORMATS / f"{name}.json").read_text())
    assert found["samples"] == expected["samples"] and len(found["samples"]) == 7
    assert any("Restrike 0.1.0" in warning for warning in resumed.warnings) == (name == "format-1")
    # Another processor may round differently.
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
