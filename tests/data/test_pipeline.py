import dataclasses
import doctest
import importlib
import subprocess
import sys
from collections.abc import Iterable

import numpy as np
import pytest

from restrike.data import Pipeline, ops, readers

READER = readers.arrays(x=np.arange(10))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size=0 .* at least 1"),
        ({"batch_size": 2.0}, "batch_size=2.0 is a float"),
        ({"batch_size": True}, "batch_size=True is a bool"),
        ({"seed": -1}, "seed=-1 is out of range"),
        ({"seed": None}, "seed=None"),
        ({"shuffle": "no"}, "shuffle='no'"),
        ({"num_threads": -1}, "num_threads=-1"),
        ({"prefetch": -1}, "prefetch=-1"),
        ({"last_batch": "pad"}, "last_batch='pad' .* 'partial', 'drop', 'fill'"),
        ({"ops": ops.Decode()}, "Pass a list"),
        ({"ops": [ops.Decode]}, r"ops\[0\] is the class Decode"),
        ({"ops": [ops.Decode(), 3]}, r"ops\[1\]=3 is not callable"),
        ({"reader": "photos"}, r"readers.file\('photos'\)"),
        ({"reader": {"x": np.arange(3)}}, "readers.arrays"),
        ({"reader": np.arange(3)}, "readers.arrays"),
        ({"reader": iter([])}, "must have __len__ and __getitem__"),
        ({"reader": []}, "has no samples"),
    ],
)
def test_bad_settings_are_refused_at_construction(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Pipeline(**{"reader": READER, **arguments})


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"batch_size": None}, {}, "has no batch_size"),
        ({}, {"output": "tensorflow"}, "output='tensorflow'"),
        ({}, {"shard_id": 2, "num_shards": 2}, "shard_id=2 .* from 0 to 1"),
        ({}, {"num_shards": 0}, "num_shards=0"),
        ({}, {"output": "numpy", "device": "cpu"}, "device='cpu'"),
        ({"last_batch": "drop"}, {"num_shards": 3}, "4 x 3 = 12 samples, and the reader has 10"),
    ],
)
def test_an_iterator_that_cannot_work_is_refused(settings, arguments, message):
    pipeline = Pipeline(READER, batch_size=4).replace(**settings)
    with pytest.raises(ValueError, match=message):
        pipeline.iterator(**arguments)


def test_a_pipeline_is_immutable_and_replace_gives_a_checked_copy():
    steps = []
    pipeline = Pipeline(READER, steps, batch_size=4)
    steps.append(ops.Decode())
    with pytest.raises(dataclasses.FrozenInstanceError):
        pipeline.batch_size = 2
    assert len(list(pipeline.replace(batch_size=2).iterator("numpy"))) == 5
    assert len(list(pipeline.iterator("numpy"))) == 3
    with pytest.raises(ValueError, match="batch_size=0"):
        pipeline.replace(batch_size=0)


def test_numpy_pipelines_import_no_heavy_library():
    script = """
import sys
from collections.abc import Iterable
from restrike.data import Pipeline, ops, readers

iterator = Pipeline(readers.arrays(x=[1, 2]), [lambda sample, rng: sample], batch_size=2).iterator("numpy")
iterator.load_state_dict(iterator.state_dict())
print(next(iterator)["x"].tolist())
print({"torch", "pytorch_lightning", "lightning", "jax", "nvidia", "cv2", "simplejpeg", "PIL"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["[1, 2]", "set()"]


@pytest.mark.parametrize(
    "module",
    [
        "fingerprint",
        "order",
        "pipeline",
        "ops.crops",
        "ops.flip",
        "ops.normalize",
        "ops.pad",
        "ops.resize",
        "readers.array_reader",
        "readers.dataset_reader",
        "readers.mix_reader",
        "readers.tar_reader",
        "readers.weighted_reader",
    ],
)
def test_docstring_examples_run(module):
    result = doctest.testmod(importlib.import_module(f"restrike.data.{module}"))
    assert result.attempted > 0
    assert result.failed == 0


def test_a_loop_over_a_pipeline_says_to_make_an_iterator():
    pipeline = Pipeline(READER, batch_size=2)
    for use in (list, lambda each: next(iter(each)), lambda each: each[0]):
        with pytest.raises(TypeError, match=r"for batch in pipeline\.iterator\(\)"):
            use(pipeline)
    assert not isinstance(pipeline, Iterable) and not hasattr(pipeline, "__iter__")
