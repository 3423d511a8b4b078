import numpy as np
import pytest
import torch

from restrike.data import Pipeline, readers


def unchanged(sample, rng):
    return sample


def batch_of(samples, ops=(), output="numpy", **options):
    with Pipeline(samples, ops, batch_size=len(samples)).iterator(output, **options) as iterator:
        return next(iterator)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 2], torch.int64),
        ([0.5, 1.5], torch.float32),
        ([0, 0.5], torch.float32),
        ([True, False], torch.bool),
        ([np.float64(0.1), np.float64(2)], torch.float64),
        ([np.uint8(1), np.uint8(2)], torch.uint8),
        ([np.array([1, 2], ">i4"), np.array([3, 4], ">i4")], torch.int32),
        ([torch.ones(2, requires_grad=True), torch.zeros(2)], torch.float32),
    ],
)
def test_numbers_and_arrays_are_stacked(values, dtype):
    batch = batch_of([{"x": value} for value in values], output="torch")
    assert (batch["x"].dtype, batch["index"].dtype) == (dtype, torch.int64)
    assert batch["x"].tolist() == [value.tolist() if hasattr(value, "tolist") else value for value in values]


@pytest.mark.parametrize("values", [["a", "bc"], [b"a\0", b""], [None, "a"], [[1], [2, 3]], [{"a": 1}, {"b": 2}]])
def test_other_values_come_as_a_list(values):
    assert batch_of([{"x": value} for value in values], output="torch")["x"] == values


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"x": np.zeros(3)}, r"field 'x'.*\(2,\) in sample 0 .*\(3,\) in sample 1.*ops.Resize"),
        ({"x": 0.0}, "a float in sample 1"),
        ({"x": None}, "a NoneType in sample 1"),
        ({"y": np.zeros(2)}, r"sample 0, which has the fields \['x'\], with sample 1, which has \['y'\]"),
        ({"x": np.zeros(2), "index": 7}, "'index' of sample 1 clashes"),
    ],
)
def test_samples_that_do_not_stack_are_named(second, message):
    with pytest.raises(ValueError, match=message):
        batch_of([{"x": np.zeros(2)}, second])


def test_an_integer_too_large_for_int64_is_named():
    with pytest.raises(ValueError, match=r"field 'x'.* in sample 1 does not fit int64"):
        batch_of([{"x": 1}, {"x": 2**70}])


def test_a_reader_may_give_its_own_index_if_it_agrees():
    assert batch_of([{"index": 0}, {"index": 1}])["index"].tolist() == [0, 1]


@pytest.mark.parametrize("ops", [[], [unchanged]])
def test_held_batches_keep_their_values_and_are_aligned(ops):
    data = np.arange(900, dtype=np.float32).reshape(300, 3)
    held = list(Pipeline(readers.arrays(x=data), ops, batch_size=2, num_threads=2).iterator())
    assert np.array_equal(torch.cat([batch["x"] for batch in held]), data)
    assert {tensor.data_ptr() % 64 for batch in held for tensor in batch.values()} == {0}
    # torch can resize only the memory that it allocated, which a copy would be.
    with pytest.raises(RuntimeError, match="not resizable"):
        held[0]["x"].untyped_storage().resize_(0)


def test_edits_in_place_do_not_reach_the_users_data():
    def edit(sample, rng):
        sample["x"] += 1
        sample.get("tags", []).append("seen")
        return sample

    array, tensor = np.zeros((2, 3)), torch.zeros(2, 3)
    samples = [{"x": array[0], "tags": []}, {"x": tensor[1], "tags": []}]
    for reader in (readers.arrays(x=array), readers.arrays(x=tensor), readers.dataset(samples), samples):
        assert batch_of(reader, [edit])["x"].tolist() == [[1, 1, 1]] * 2
        batch_of(reader)["x"] += 1
    assert not array.any()
    assert not tensor.any()
    assert samples[0]["tags"] == []


def test_ops_run_in_turn_and_share_one_generator():
    def draw(name):
        return lambda sample, rng: {**sample, name: torch.tensor(rng.random()), "trail": sample["trail"] + name}

    batch = batch_of([{"trail": ""}], [draw("a"), draw("b")])
    assert batch["trail"] == ["ab"]
    assert batch["a"][0] != batch["b"][0]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_device_moves_the_arrays(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    batch = batch_of([{"x": 1.0, "name": "a"}], output="torch", device=device)
    assert (batch["x"].device.type, batch["index"].device.type, batch["name"]) == (device, device, ["a"])


def test_jax_output_holds_the_values_or_refuses():
    jax = pytest.importorskip("jax")
    batch = batch_of([{"x": np.float32([1, 2]), "y": 3}], output="jax", device=jax.devices()[0])
    assert all(isinstance(array, jax.Array) for array in batch.values())
    assert (batch["x"].tolist(), batch["y"].tolist(), batch["index"].tolist()) == ([[1, 2]], [3], [0])
    with pytest.raises(OverflowError, match="field 'y' holds int64 values"):
        batch_of([{"y": 2**40}], output="jax")
