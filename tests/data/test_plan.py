"""Built-in ops are planned once and run on bare images or whole stacks. That must change no result and no error."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from restrike.data import Pipeline, ops, readers
from restrike.data.generators import batch_generators
from support import sweeps

quick = settings(derandomize=True, deadline=None, max_examples=sweeps.examples(200), database=None)
sides = st.integers(1, 14)
sizes = st.tuples(sides, sides)
moves = st.one_of(
    st.builds(ops.Pad, sizes, fill=st.integers(0, 1), centered=st.booleans()),
    st.builds(ops.RandomCrop, st.tuples(st.integers(1, 7), st.integers(1, 7))),
    st.builds(ops.CenterCrop, st.integers(1, 7)),
    st.builds(ops.RandomFlip, st.sampled_from([0, 0.5, 1]), vertical=st.booleans()),
)
others = st.one_of(st.builds(ops.Resize, sizes), st.builds(ops.RandomResizedCrop, sizes), st.just(ops.ColorJitter(1)))
endings = st.sampled_from([[], [ops.Normalize(0.4, 0.3)], [ops.Normalize((0.1, 0.2, 0.3), (0.3, 0.2, 0.7))]])


def one_by_one(reader, steps, seed, epoch):
    """The images that calling each op gives, with the generator that the manual describes."""
    images = []
    for index in range(len(reader)):
        sample, rng = dict(reader[index]), np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch, index)))
        for step in steps:
            sample = step(sample, rng)
        images.append(sample["image"])
    return np.stack(images)


def assert_as_one_by_one(reader, steps, seed, threads, device):
    pipeline = Pipeline(reader, steps, batch_size=4, shuffle=True, seed=seed, num_threads=threads)
    with pipeline.iterator("torch" if device else "numpy", device=device) as iterator:
        iterator.seek(3)
        try:
            expected = one_by_one(reader, steps, seed, 3)
        except (TypeError, ValueError) as error:
            with pytest.raises(RuntimeError, match=r"ops\[\d\] \(\w+\) failed on sample") as raised:
                list(iterator)
            assert str(error) in str(raised.value)
            return
        for batch in iterator:
            images, index = np.asarray(batch["image"]), np.asarray(batch["index"])
            assert list(batch) == ["image", "label", "index"]
            assert images.dtype == expected.dtype.newbyteorder("=")
            assert images.flags.c_contiguous
            assert np.array_equal(images, expected[index])
            assert np.array_equal(batch["label"], index * 2)


@quick
@given(
    st.tuples(st.integers(5, 12), st.integers(5, 12), st.sampled_from([(), (1,), (3,), (3,), (4,), (2,)])),
    st.sampled_from(["uint8", "uint8", "float32", "float64", "int16", "int64", "bool"]),
    st.lists(moves, max_size=4) | st.lists(moves | others, max_size=3),
    endings,
    st.integers(0, 2**64 - 1),
    st.sampled_from([None, 0, 2]),
    st.sampled_from([None, None, "cpu"]),
)
def test_arrays_get_the_pixels_of_each_op_in_turn(shape, dtype, steps, ending, seed, threads, device):
    images = np.random.default_rng(0).integers(0, 256, (7, *shape[:2], *shape[2])).astype(dtype)
    before = images.copy()
    assert_as_one_by_one(readers.arrays(image=images, label=np.arange(7) * 2), steps + ending, seed, threads, device)
    assert np.array_equal(images, before)


@quick
@given(st.lists(moves | others, max_size=3), endings, st.integers(0, 99), st.sampled_from([None, "cpu"]))
def test_files_get_the_pixels_of_each_op_in_turn(texture, steps, ending, seed, device):
    # These are too small to be decoded at a reduced scale, which gives other pixels than resizing the whole image.
    files = [
        cv2.imencode(kind, texture(11, 13, 2, seed))[1].tobytes() for seed, kind in enumerate([".jpg", ".png"] * 3)
    ]
    reader = [{"image": file, "label": 2 * index} for index, file in enumerate(files)]
    assert_as_one_by_one(reader, [ops.Decode(), *steps, *ending], seed, 2, device)


@pytest.mark.parametrize("side", [32, 100, 180])
def test_a_large_batch_is_normalised_as_its_images_are(side):
    images = np.random.default_rng(0).integers(0, 256, (50, side, side, 3), np.uint8)
    reader, steps = readers.arrays(image=images), [ops.RandomFlip(), ops.Normalize((0.1, 0.2, 0.3), 0.3)]
    (batch,) = Pipeline(reader, steps, batch_size=50).iterator("numpy")
    assert np.array_equal(batch["image"], one_by_one(reader, steps, 0, 0))


def test_a_subclass_of_an_op_keeps_its_own_behaviour():
    class Corner(ops.RandomCrop):
        def call_deferred(self, sample, rng):
            return {**sample, "image": sample["image"][:2, :2]}

    images = np.arange(5 * 36, dtype=np.uint8).reshape(5, 6, 6)
    (batch,) = Pipeline(readers.arrays(image=images), [Corner(2)], batch_size=5).iterator("numpy")
    assert np.array_equal(batch["image"], images[:, :2, :2])


def test_a_sample_that_fails_is_read_once():
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    reader = Counting([{"image": np.zeros((2, 2), np.uint8)}])
    with pytest.raises(RuntimeError, match="too small"):
        next(Pipeline(reader, [ops.RandomCrop(3)], batch_size=1, num_threads=0).iterator("numpy"))
    assert reader.reads == 1


@quick
@given(
    st.integers(0, 2**64 - 1),
    st.integers(0, 99) | st.integers(2**32 - 2, 2**32 + 1),
    st.lists(st.integers(0, 2**32 - 1), min_size=1) | st.lists(st.integers(0, 2**40), min_size=1),
)
def test_the_generators_of_a_batch_are_numpys(seed, epoch, draws):
    expected = [np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(epoch, draw))).state for draw in draws]
    assert [rng.bit_generator.state for rng in batch_generators(seed, epoch, np.array(draws))] == expected


@pytest.mark.parametrize("encoded", [False, True])
def test_a_reader_may_reuse_its_arrays(encoded):
    class Reusing:
        image, label = np.zeros((4, 4, 3), np.uint8), np.zeros(2)

        def __len__(self):
            return 6

        def __getitem__(self, index):
            self.image[:] = self.label[:] = index
            return {"image": cv2.imencode(".png", self.image)[1] if encoded else self.image, "label": self.label}

    steps = [ops.Decode()] * encoded + [ops.RandomCrop(2)]
    (batch,) = Pipeline(Reusing(), steps, batch_size=6, num_threads=0).iterator("numpy")
    assert batch["image"].reshape(6, -1).T.tolist() == [list(range(6))] * 12
    assert batch["label"].T.tolist() == [list(range(6))] * 2
