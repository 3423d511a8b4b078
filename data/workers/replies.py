"""What a worker sends back: a batch or an error, and the warnings that came with it."""

import contextlib
import io
import os
import pickle
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from restrike.data.buffers import aligned_empty
from restrike.data.workers.arrays import tensor_as_array
from restrike.data.workers.channel import Channel
from restrike.data.workers.memory import MIN_SHARED_BYTES, Borrower, Lender

_BYTE = np.dtype(np.uint8)
#: The message, category, file, line and module of a warning.
Warned = tuple[str, type[Warning], str, int, str]


class Reply(NamedTuple):
    value: Any
    error: BaseException | None = None
    warnings: Sequence[Warned] = ()


class WorkerTraceback(Exception):
    """The first cause of an error from a worker. It shows where in the worker the error arose."""


class ReplyWriter:
    def __init__(self, channel: Channel, lender: Lender, classes: list[type]) -> None:
        self._channel, self._lender = channel, lender
        self._class_numbers = {id(kind): number for number, kind in enumerate(classes)}
        self._classes = classes  # keeps those ids in use

    def send(self, value: object, error: BaseException | None = None, warnings: Sequence[Warned] = ()) -> None:
        buffers: list[pickle.PickleBuffer] = []
        try:
            body = self._dumps((value, error and self._chain(error), warnings), buffers)
        except Exception as cause:
            error = TypeError(
                f"A worker cannot send its batch, which cannot be pickled ({cause}). "
                "Let the samples hold plain values, or pass num_workers=0."
            )
            body = self._dumps((None, self._chain(error), ()), buffers := [])
        places = [self._place(buffer.raw()) for buffer in buffers]
        new, freed = self._lender.end_batch()
        self._channel.send(pickle.dumps((list(new), freed, places, body)))
        for descriptor in new.values():
            self._channel.send_file(descriptor)
            os.close(descriptor)

    def _place(self, data: memoryview) -> bytes | tuple[int, int, int]:
        place = self._lender.lend(np.frombuffer(data, _BYTE)) if len(data) >= MIN_SHARED_BYTES else None
        return bytes(data) if place is None else (*place, len(data))

    def _dumps(self, value: object, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
        stream = io.BytesIO()
        pickler = _Pickler(stream, pickle.HIGHEST_PROTOCOL, None if buffers is None else buffers.append)
        pickler.class_numbers = self._class_numbers
        pickler.dump(value)
        return stream.getvalue()

    def _chain(self, error: BaseException) -> list[tuple[list[bytes], str]]:
        """The error and its causes. Each has its text, and the ways to rebuild it, the best first."""
        errors = [error]
        while (cause := errors[-1].__cause__) is not None and cause not in errors:
            errors.append(cause)
        errors.append(WorkerTraceback(f"in process {os.getpid()}\n{''.join(traceback.format_exception(error))}"))
        chain = []
        for each in errors:
            ways = []
            # Pickle calls the class with `args`, which many classes do not take.
            for way in (each, (type(each), each.args, vars(each)), (type(each), (str(each),), {})):
                with contextlib.suppress(Exception):
                    ways.append(self._dumps(way))
            chain.append((ways, str(each)))
        return chain


class ReplyReader:
    def __init__(self, channel: Channel, borrower: Borrower) -> None:
        self._channel, self._borrower = channel, borrower
        self.classes: list[type] = []

    def receive(self) -> Reply:
        new, freed, places, body = pickle.loads(self._channel.receive())
        for number in new:
            self._borrower.add(number, self._channel.receive_file())
        for number in freed:
            self._borrower.remove(number)
        blocks: dict[int, np.ndarray] = {}
        buffers = []
        for place in places:
            if isinstance(place, bytes):
                buffers.append(aligned_empty((len(place),), _BYTE))
                buffers[-1].data[:] = place
            else:
                number, offset, size = place
                if number not in blocks:
                    blocks[number] = self._borrower.borrow(number)
                buffers.append(blocks[number][offset : offset + size])
        try:
            value, chain, warnings = self._loads(body, buffers)
        except Exception as error:
            return Reply(None, error)
        cause = None
        for ways, text in reversed(chain or ()):
            rebuilt = self._rebuilt(ways, text)
            rebuilt.__cause__, cause = cause, rebuilt
        return Reply(value, cause, warnings)

    def _loads(self, body: bytes, buffers: Sequence[np.ndarray] = ()) -> Any:
        unpickler = _Unpickler(io.BytesIO(body), buffers=buffers)
        unpickler.classes = self.classes
        return unpickler.load()

    def _rebuilt(self, ways: list[bytes], text: str) -> BaseException:
        for way in ways:
            with contextlib.suppress(Exception):
                error = self._loads(way)
                if isinstance(error, tuple):
                    kind, args, attributes = error
                    error = kind.__new__(kind)
                    error.args = args
                    vars(error).update(attributes)
                if str(error) == text:
                    return error
        return RuntimeError(text)


class _Pickler(cloudpickle.Pickler):
    class_numbers: dict[int, int]

    def persistent_id(self, value: object) -> int | None:
        # Sent by value, a class of the script would have its methods replaced in the parent by the worker's copies.
        return self.class_numbers.get(id(value))

    def reducer_override(self, value: object) -> object:
        return tensor_as_array(value) or super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    classes: list[type]

    def persistent_load(self, number: int) -> type:
        return self.classes[number]
