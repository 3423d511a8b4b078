"""What Restrike assumes about DALI's private names, where a change upstream would raise no error."""

import numpy as np
import pytest

from restrike.data.dali import compat

dali = pytest.importorskip("nvidia.dali")
SETTINGS = {"batch_size": 2, "num_threads": 1, "device_id": None, "seed": 0}


def test_settings_reach_the_pipeline(samples):
    pipe = samples(2).file().graph(**SETTINGS)
    compat.apply_settings(pipe, {"batch_size": 3, "num_threads": 2, "device_id": 1, "seed": 7})
    assert (pipe.max_batch_size, pipe.num_threads, pipe.device_id, pipe.seed) == (3, 2, 1, 7)


def test_a_readers_arguments_can_be_read_and_replaced(samples):
    pipe = samples(3).file({"stick_to_shard": True}).graph(**SETTINGS)
    (reader,) = (op for op in compat.operators_of(pipe) if op.takes("pad_last_batch"))
    assert (reader.name, reader.kind, reader.arguments["stick_to_shard"]) == ("Reader", "readers__File", True)
    reader.set_arguments({**reader.arguments, "pad_last_batch": True})
    pipe.build()
    assert pipe.reader_meta("Reader")["pad_last_batch"]


def test_a_tfrecord_reader_keeps_its_features_apart():
    from nvidia.dali import tfrecord

    features = {"label": tfrecord.FixedLenFeature([1], tfrecord.int64, -1)}
    node = dali.fn.readers.tfrecord(path="none", index_path="none", features=features)["label"]
    assert list(node.source._op._features) == ["label"]


@pytest.mark.parametrize(("source", "restorable"), [(lambda info: np.zeros(1), True), (lambda: np.zeros(1), False)])
def test_an_external_source_is_described(source, restorable):
    pipe = dali.pipeline_def(lambda: dali.fn.external_source(source, batch=False))(**SETTINGS)
    (op,) = compat.operators_of(pipe)
    assert (op.kind, op.external_source()) == ("ExternalSource", (source, restorable))


@pytest.mark.parametrize("auto_reset", [False, True])
def test_dalis_own_iterator_is_recognised_and_read(samples, auto_reset):
    iterator = samples(7).ready_built(shard=(1, 2), auto_reset=auto_reset)
    assert compat.ITERATOR_BASE_CLASS in [f"{base.__module__}.{base.__qualname__}" for base in type(iterator).__mro__]
    built = compat.BuiltIterator(iterator)
    assert (built.resets_itself, built.last_batch_policy, built.num_pipelines) == (auto_reset, "PARTIAL", 1)
    assert (built.samples, built.num_shards, built.shard_sizes, built.shard_size) == (7, 2, [3, 4], 4)
    assert built.pads_last_batch and not built.sticks_to_shard
