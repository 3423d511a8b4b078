"""`ops.Transform` and seeded data sets with plain functions. The libraries are in tests/ecosystem."""

import random
import threading
import warnings
from functools import partial

import numpy as np
import pytest
import torch

from restrike.data import Pipeline, ops, readers, stack
from support import sweeps
from support.batches import by_index, global_states
from support.runs import Recorder, assert_resumes_from_everywhere, scramble

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 8, 3), np.uint8)
SHARED = np.random.default_rng()


def draws():
    return np.array([torch.rand(()).item(), np.random.rand(), np.random.randn(), random.random(), random.gauss(0, 1)])


def noise(sample):
    return {**sample, "noise": draws()}


def noisy(*steps, **settings):
    return Pipeline(readers.arrays(image=PIXELS), steps or [ops.Transform(noise)], **{"batch_size": 4, **settings})


def apply(transform, sample, **options):
    return ops.Transform(transform, **options)(sample, np.random.default_rng(0))


class Augmented:
    def __init__(self):
        self.own = random.Random()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"noise": np.append(draws(), self.own.random())}


@pytest.mark.parametrize(
    "make",
    [
        noisy,
        lambda **settings: Pipeline(readers.dataset(Augmented(), seeded=True), **{"batch_size": 4, **settings}),
    ],
)
@pytest.mark.parametrize(
    "layout", [{"num_threads": 3}, {"batch_size": 2, "shards": 3}, {"shuffle": True}, sweeps.slow({"num_workers": 2})]
)
def test_a_samples_draws_depend_only_on_seed_epoch_and_index(make, layout):
    layout = dict(layout)
    shards = layout.pop("shards", 1)
    expected = by_index(make(num_threads=0), "noise", epochs=2)
    scramble()
    assert by_index(make(**layout), "noise", epochs=2, shards=shards) == expected
    values = [value for row in [*expected.values(), *by_index(make(seed=1), "noise").values()] for value in row]
    assert len(set(values)) == len(values)


@pytest.mark.parametrize("threads", [None, 0, 2])
def test_the_training_loop_draws_what_it_would_without_the_pipeline(threads):
    def loop(batches):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        return [draws().tolist() for _ in batches]

    before = torch.get_num_threads()
    with noisy(num_threads=threads).iterator() as batches:
        assert loop(batches) == loop(range(3))
    assert torch.get_num_threads() == before


def test_training_with_dropout_resumes_exactly(tmp_path):
    def mix(samples):
        batch = stack(samples)
        return {**batch, "x": batch["x"] * np.random.beta(1, 1)}

    jitter = ops.Transform(lambda x: x + torch.randn(4).numpy(), field="x", takes="array")
    reader = readers.arrays(x=PIXELS[:, 0, :4, 0].astype(np.float32) / 255, y=np.arange(12) % 2)
    train = Pipeline(reader, [jitter], batch_size=4, shuffle=True, collate=mix)
    assert_resumes_from_everywhere(partial(Recorder, lambda: train), tmp_path, max_epochs=2)


def test_an_error_leaves_the_generators_as_they_were():
    before = global_states()
    with pytest.raises(RuntimeError, match=r"ops\[0\] \(Transform\) failed on sample 0: ZeroDivisionError"):
        next(noisy(ops.Transform(lambda image: draws() + 1 // 0)).iterator())
    assert global_states() == before


def test_torch_sums_as_it_does_in_a_worker():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert apply(lambda sample: {"threads": torch.get_num_threads()}, {}) == {"threads": 1}
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


class Held:
    __slots__ = ("generators",)

    def __init__(self):
        self.generators = {"image": np.random.RandomState(3), "mask": np.random.RandomState(3)}

    def __call__(self, sample, closed):
        own = [generator.rand() for generator in self.generators.values()]
        return {"noise": np.array([*own, SHARED.random(), torch.rand((), generator=closed).item()])}


def test_generators_that_it_holds_are_seeded_and_put_back():
    def pipeline(**settings):
        closed = torch.Generator()
        closed.seed()
        return noisy(ops.Transform(partial(Held(), closed=closed)), **settings)

    state = SHARED.bit_generator.state
    rows = by_index(pipeline(), "noise")
    assert SHARED.bit_generator.state == state
    SHARED.random()
    assert by_index(pipeline(shuffle=True), "noise") == rows
    assert all(image == mask for image, mask, *_ in rows.values())
    assert len({value for row in rows.values() for value in row}) == 3 * len(rows)


def test_a_transform_inside_a_plain_op_is_found():
    inner, threads = ops.Transform(noise), set()

    def wrapper(sample, rng):
        threads.add(threading.current_thread())
        return inner(sample, rng)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert by_index(noisy(wrapper, num_threads=2), "noise") == by_index(noisy(), "noise")
    assert threads == {threading.current_thread()}


def test_one_that_cannot_be_found_refuses_to_run_in_a_thread():
    pipeline = noisy(lambda sample, rng: ops.Transform(noise)(sample, rng), num_threads=2)
    with pytest.raises(RuntimeError, match="List it there, or pass num_threads=0"):
        next(pipeline.iterator())


def test_a_seeded_data_set_inside_a_mixture_differs_each_time_that_it_is_drawn():
    reader = readers.mix([readers.dataset(Augmented(), seeded=True)], num_samples=24)
    first, second = (next(Pipeline(reader, batch_size=24, num_threads=n).iterator("numpy"))["noise"] for n in (0, 2))
    assert (first == second).all() and len(np.unique(first)) == first.size


def test_an_op_is_given_the_sample_and_its_generator():
    def op(fields, generator):
        return {"both": (fields["x"], type(generator))}

    assert apply(op, {"x": 1, "image": PIXELS[0]}) == {"both": (1, np.random.Generator)}
    assert apply(lambda s: {"y": s["x"]}, {"x": 1}) == {"y": 1}
    assert apply(lambda wave: wave[::-1], {"audio": np.arange(3)}, field="audio")["audio"].tolist() == [2, 1, 0]
    with pytest.raises(TypeError, match=r"takes='array'.*'sample'"):
        apply(lambda s: {"y": s["x"]}, {"x": 1, "image": PIXELS[0]})


FLIPS = {
    "pil": lambda image: image.transpose(0),
    "tensor": lambda image: image.flip(-1),
    "array": lambda image: image[:, ::-1],
}


@pytest.mark.parametrize("takes", FLIPS)
@pytest.mark.parametrize("image", [PIXELS[0], PIXELS[0, ..., 0], PIXELS[0, ..., :1], PIXELS[0, :3, :3]])
def test_the_image_keeps_its_layout(takes, image):
    np.testing.assert_array_equal(
        apply(FLIPS[takes], {"image": image}, takes=takes)["image"], image[:, ::-1], strict=True
    )
    planes = apply(FLIPS[takes], {"image": image}, takes=takes, channels_first=True)["image"]
    np.testing.assert_array_equal(planes, np.atleast_3d(image)[:, ::-1].transpose(2, 0, 1), strict=True)


@pytest.mark.parametrize("options", [{"takes": "tensor"}, {}])
def test_after_normalize_the_channels_stay_first(options):
    flip = ops.Transform(lambda image: image[..., list(range(7, -1, -1))], **options)
    flipped, plain = (next(noisy(ops.Normalize(0.5, 0.2), *more).iterator())["image"] for more in ([flip], []))
    assert torch.equal(flipped, plain.flip(-1))


def test_a_pil_transform_that_edits_in_place_leaves_the_cache_alone(photos):
    def mark(image):
        image.putpixel((0, 0), tuple(255 - value for value in image.getpixel((0, 0))))
        return image

    steps = [ops.Decode(cache_bytes=2**24), ops.CenterCrop(8), ops.RandomFlip(1)]
    pipeline = Pipeline(readers.file(photos), steps, batch_size=12)
    expected = next(pipeline.iterator("numpy"))["image"]
    expected[:, 0, 0] = 255 - expected[:, 0, 0]
    rows = by_index(pipeline.replace(ops=[*steps, ops.Transform(mark, takes="pil")]), "image", epochs=2)
    assert list(rows.values()) == expected.tolist() * 2


def test_several_images_become_views_by_size():
    result = apply(lambda image: [image, image[:2], image[::-1]], {"image": PIXELS[0]})
    assert (result["image"].shape, result["image_1"].shape) == ((2, 6, 8, 3), (1, 2, 8, 3))


def test_targets_are_never_left_behind_silently():
    rng = np.random.default_rng(0)
    boxes = {"image": PIXELS[0], "boxes": np.ones((1, 4)), "box_format": "xywh"}
    for sample in (boxes, ops.DeclareMask()({"image": PIXELS[0], "mask": PIXELS[0, ..., 0]}, rng)):
        with pytest.raises(ValueError, match=r"would leave \['(boxes|mask)'\] behind.*keep_targets=True"):
            apply(FLIPS["array"], sample)
        assert apply(np.invert, sample, keep_targets=True).keys() == sample.keys()
        with pytest.raises(ValueError, match="changed the image's size"):
            apply(lambda image: image[1:], sample, keep_targets=True)
    reader = readers.arrays(image=PIXELS, mask=PIXELS[..., 0])
    with pytest.warns(UserWarning, match="'mask' looks like a mask"):
        next(Pipeline(reader, [ops.Transform(FLIPS["array"])], batch_size=2).iterator())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.Transform([abs]), "Pass one instance"),
        (lambda: ops.Transform(torch.nn.Identity), "Pass one instance"),
        (lambda: ops.Transform(abs, takes="PIL"), "takes='PIL' is not known"),
        (lambda: apply(abs, {"image": b"jpeg"}), r"Put ops.Decode\(\) before"),
        (lambda: apply(lambda image: None, {"image": PIXELS[0]}), "returned NoneType, not an image"),
        (lambda: apply(abs, {"x": 1}, field="y"), "no field 'y'"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("steps", "is_told"),
    [
        ([ops.DeclareMask(), ops.Transform(np.copy)], True),
        ([ops.DeclareKeypoints(), ops.Views([ops.Transform(np.copy)], 2)], True),
        ([ops.DeclareMask(), ops.Transform(np.copy, keep_targets=True)], False),
        ([ops.DeclareMask(), ops.Pad(9)], False),
        ([ops.Transform(np.copy)], False),
    ],
)
def test_a_position_of_0_2_0_is_told_that_padded_targets_are_corrected(steps, is_told):
    iterator = noisy(*steps).iterator()
    state = {**iterator.state_dict(), "consumed": 4}
    old = {key: state[key] for key in ("format", "epoch", "consumed", "seed", "shuffle", "fingerprint")}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        iterator.load_state_dict(state)
        assert not caught
        iterator.load_state_dict(old)
    assert ["saved by Restrike 0.2.0" in str(one.message) for one in caught] == [True] * is_told
    assert iterator.consumed == 4 and (state == old) != is_told
