import contextlib
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from restrike.data import Pipeline, ops, readers

NORMALIZE = ops.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def training(photos, **options):
    steps = [ops.Decode(), ops.RandomResizedCrop((16, 24)), ops.RandomFlip(), NORMALIZE]
    return Pipeline(readers.file(photos), steps, **{"batch_size": 5, "shuffle": True, "num_threads": 2, **options})


def assert_same(actual, expected):
    for batch, reference in zip(actual, expected, strict=True):
        assert batch.keys() == reference.keys()
        for field, tensor in batch.items():
            assert tensor.is_contiguous()
            torch.testing.assert_close(tensor.cpu(), reference[field], rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("num_threads", [0, 2])
def test_batches_equal_the_hosts_bit_for_bit_and_resume(photos, device, num_threads):
    expected = list(training(photos).iterator())
    with training(photos, num_threads=num_threads).iterator(device=device) as iterator:
        first = next(iterator)
        state = iterator.state_dict()
        assert_same([first, *iterator], expected)
        assert (state["consumed"], first["image"].device.type) == (5, device)
        next(iterator)
        iterator.load_state_dict(state)
        assert_same(list(iterator), expected[1:])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "dtypes", [["uint8", "uint8"], ["float32", "float32"], ["uint8", "uint16"], ["uint16", "uint8"]]
)
@pytest.mark.parametrize("channels", [(), (1,), (3,)])
def test_any_pixels_are_normalised_as_on_the_host(device, dtypes, channels):
    samples = [
        {"image": np.random.default_rng(0).integers(0, 256, (6, 7, *channels)).astype(dtype)} for dtype in dtypes
    ]
    pipeline = Pipeline(samples, [ops.Normalize(0.3, 0.7)], batch_size=2, num_threads=0)
    assert_same(pipeline.iterator(device=device), pipeline.iterator())


@pytest.mark.gpu
def test_batches_survive_a_busy_consumer_stream():
    images = np.arange(64, dtype=np.uint8).reshape(64, 1, 1, 1) * np.ones((256, 256, 3), np.uint8)
    pipeline = Pipeline(readers.arrays(image=images), [ops.Normalize(0, 1)], batch_size=4, num_threads=2)
    busy, levels = torch.ones(4096, 4096, device="cuda"), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in pipeline.iterator(device="cuda"):
            busy @ busy  # The host runs ahead, and frees each batch long before the GPU has read it.
            levels.append((batch["image"] * 255).round().mean((1, 2, 3)))
        assert torch.cat(levels).tolist() == pytest.approx(range(64))


class SimulatedCuda:
    """Stands in for CUDA's streams and pinned memory on the CPU, and notes what is asked of them."""

    def __init__(self, monkeypatch):
        self.copies, self.waits, self.recorded, self.pinned = [], [], [], []
        self.sent, self.local = threading.Semaphore(0), threading.local()
        empty, tensor = torch.empty, torch.tensor

        def empty_on_host(shape, *, dtype, device, pin_memory=False):
            made = empty(shape, dtype=dtype)
            if pin_memory:
                self.pinned.append(made)
            return made

        def copy(source, device, non_blocking=False):
            pinned = any(source.data_ptr() == each.data_ptr() for each in self.pinned)
            self.copies.append((source.dtype, str(device), pinned, non_blocking, getattr(self.local, "stream", None)))
            return source.clone()

        monkeypatch.setattr(torch, "empty", empty_on_host)
        monkeypatch.setattr(torch, "tensor", lambda values, device: tensor(values))
        monkeypatch.setattr(torch.Tensor, "to", copy)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: self.recorded.append(tensor.dtype))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
        monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "stream", self.stream)
        for name in ("Stream", "current_stream"):
            monkeypatch.setattr(torch.cuda, name, lambda device: self)

    @contextlib.contextmanager
    def stream(self, stream):
        self.local.stream = "side"
        yield
        self.local.stream = None

    def record_event(self):
        self.sent.release()
        return "arrived"

    def wait_event(self, event):
        self.waits.append(event)


def test_pixels_cross_early_as_uint8_from_pinned_memory_on_a_side_stream(photos, monkeypatch):
    expected = next(training(photos).iterator())
    with monkeypatch.context() as patch:
        cuda = SimulatedCuda(patch)
        with training(photos, prefetch=1).iterator(device="cuda") as iterator:
            batch = next(iterator)
            assert all(cuda.sent.acquire(timeout=20) for _ in ("this batch", "the next"))
    assert set(cuda.copies) == {(dtype, "cuda:1", True, True, "side") for dtype in (torch.uint8, torch.int64)}
    assert (cuda.waits, cuda.recorded) == (["arrived"], [torch.uint8, torch.int64, torch.int64])
    assert_same([batch], [expected])


@pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")
def test_workers_buffers_are_pinned_while_they_exist_and_copied_on_a_side_stream(photos, monkeypatch):
    pipeline = training(photos, num_threads=0, batch_size=4)
    pipeline = pipeline.replace(ops=[ops.Decode(), ops.RandomResizedCrop(96), NORMALIZE])
    expected, registered, sources = list(pipeline.iterator()), {}, []
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: registered.update({address: size}) or 0,
        cudaHostUnregister=registered.pop,
    )
    with monkeypatch.context() as patch:
        cuda = SimulatedCuda(patch)
        copy = torch.Tensor.to

        def noting_copy(source, device):
            if source.dtype == torch.uint8:
                sources.append((registered.get(source.data_ptr()), threading.current_thread()))
            return copy(source, device)

        patch.setattr(torch.cuda, "cudart", lambda: runtime)
        patch.setattr(torch.Tensor, "to", noting_copy)
        with pipeline.replace(num_workers=1).iterator(device="cuda") as iterator:
            batches = list(iterator)
    assert {size for size, _ in sources} == {4 * 96 * 96 * 3} and not registered
    assert threading.current_thread() not in [thread for _, thread in sources]
    assert {stream for *_, stream in cuda.copies} == {"side"}
    assert_same(batches, expected)


@pytest.mark.parametrize(("device", "message"), [("gpu", "not a torch device"), ("cuda:99", "is not there")])
def test_a_device_that_cannot_be_used_is_refused_at_once(photos, device, message):
    with pytest.raises(ValueError, match=f"device='{device}' .*{message}"):
        training(photos).iterator(device=device)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_large_buffers_are_reused_only_when_nothing_refers_to_them(device):
    data = np.arange(40, dtype=np.float32)[:, None] * np.ones(2**18, np.float32)
    held, addresses = [], set()
    for number, batch in enumerate(
        Pipeline(readers.arrays(x=data), batch_size=1, num_threads=0).iterator(device=device)
    ):
        with pytest.raises(RuntimeError, match="not resizable"):  # A copy made by torch would be.
            batch["x"].untyped_storage().resize_(0)
        addresses.add(batch["x"].data_ptr())
        if number % 10 == 0:
            held.append(batch["x"][0, -3:].numpy())
    assert [view.tolist() for view in held] == [[number] * 3 for number in (0, 10, 20, 30)]
    assert len(addresses) <= 7
    assert {address % 64 for address in addresses} == {0}
