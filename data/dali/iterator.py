"""A position in a DALI graph, and the batches from there on."""

import base64
import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from restrike.data import checks
from restrike.data.dali.batches import as_batch
from restrike.data.dali.building import Facts, build, build_and_survey
from restrike.data.errors import ResumeError
from restrike.data.fingerprint import describe_change
from restrike.data.outputs import check_output

if TYPE_CHECKING:
    from restrike.data.dali.pipeline import DALIPipeline

_STATE_FORMAT = 1
_STATE_KEYS = ("format", "first_epoch", "epoch", "batches", "dali", "layout", "fingerprint")


@dataclass(frozen=True)
class _Position:
    first_epoch: int  # the one that the graph was built for
    epoch: int
    batches: int = 0
    checkpoint: bytes | None = None  # DALI's own; None before the first batch

    @property
    def turn(self) -> int:
        return self.epoch - self.first_epoch


class DALIIterator:
    """Yields one shard's batches, with the epochs of a `PipelineIterator`. Made by `DALIPipeline.iterator`."""

    def __init__(
        self, pipeline: "DALIPipeline", output: str, shard_id: int, num_shards: int, device: Any, filler: bool
    ) -> None:
        if pipeline.batch_size is None:
            raise ValueError("This DALIPipeline has no batch_size. Pass one, or use pipeline.replace(batch_size=...).")
        check_output(output, device)
        self.pipeline, self.output, self.device, self.filler = pipeline, output, device, filler
        self.shard_id, self.num_shards = checks.shard(shard_id, num_shards)
        self._position = _Position(0, 0)
        self._pipe: Any = None
        self._known: Facts | None = None

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def num_samples(self) -> int:
        """Samples in the data, over all shards."""
        return self._facts.epochs.size

    @property
    def remaining(self) -> int:
        """Batches that this shard still yields in this epoch."""
        return max(len(self) - self._position.batches, 0)

    def __len__(self) -> int:
        """Batches that this shard yields in the whole of this epoch."""
        return self._facts.epochs.length(self._position.turn)

    def __iter__(self) -> "DALIIterator":
        if self._position.batches and not self.remaining:
            self._roll_over()
        return self

    def __next__(self) -> dict[str, Any]:
        if not self.remaining:
            self._roll_over()
            raise StopIteration
        position = self._position
        try:
            batch = self._batch(self._run(), self._facts.epochs.rows(position.turn, position.batches))
            self._position = replace(position, batches=position.batches + 1, checkpoint=self._pipe.checkpoint())
        except BaseException:
            self.close()  # DALI has moved on and the position has not
            raise
        return batch

    def seek(self, epoch: int) -> None:
        """Builds the graph anew, as for a run that begins with `epoch`. DALI has no other way to move."""
        epoch = checks.whole_number("epoch", epoch, least=0)
        start = _Position(first_epoch=epoch, epoch=epoch)
        if start != self._position:
            self.close()
            self._position = start

    def state_dict(self) -> dict[str, Any]:
        """This shard's position, and what it is a position in, as plain values that JSON can hold."""
        return self._state_at(self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moves to a saved position. Only the number of threads may differ from the saved iterator's."""
        _check_format(state)
        facts, saved = self._facts, state["layout"]
        changes = [
            f"{name} was {saved[name]} and is now {now}"
            for name, now in facts.layout.items()
            if saved.get(name, now) != now
        ]
        if data_change := describe_change(state["fingerprint"], facts.data):
            changes.append(f"the data changed: {data_change}")
        if changes:
            raise _refusal(
                f"DALI resumes only into the layout that it saved, but {'; '.join(changes)}. Undo the change"
            )
        if facts.unrestorable and state["dali"]:
            raise _refusal(
                f"DALI cannot restore {', '.join(facts.unrestorable)}. Make the source a function of the SampleInfo "
                "or BatchInfo that DALI passes it"
            )
        checkpoint = base64.b64decode(state["dali"]) if state["dali"] else None
        try:
            pipe = build(self, state["first_epoch"], checkpoint)
        except RuntimeError as error:
            raise _refusal(f"DALI refused its checkpoint: {error}\nUse the DALI that saved it") from error
        self._pipe, self._position = pipe, _Position(state["first_epoch"], state["epoch"], state["batches"], checkpoint)

    def close(self) -> None:
        """Stops DALI's threads. The position is kept, and the next batch starts them again."""
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            pipe._shutdown()  # its graph refers to itself, so it would otherwise wait for the garbage collector

    def __enter__(self) -> "DALIIterator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pipe": None}

    @property
    def _facts(self) -> Facts:
        if self._known is None:
            self._pipe, self._known = build_and_survey(self, self._position.first_epoch)
        return self._known

    def _successor(self) -> "DALIIterator":
        """A copy that takes over the built graph, which can cost seconds."""
        successor = copy.copy(self)
        successor._pipe, self._pipe = self._pipe, None
        return successor

    def _state_at(self, position: _Position) -> dict[str, Any]:
        return {
            "format": _STATE_FORMAT,
            "first_epoch": position.first_epoch,
            "epoch": position.epoch,
            "batches": position.batches,
            "dali": position.checkpoint and base64.b64encode(position.checkpoint).decode(),
            "layout": dict(self._facts.layout),
            "fingerprint": dict(self._facts.data),
        }

    def _opened(self) -> Any:
        if self._pipe is None:
            self._pipe = build(self, self._position.first_epoch, self._position.checkpoint)
        return self._pipe

    def _run(self) -> Any:
        pipe = self._opened()
        for _ in range(1 if self._position.batches else 2):
            try:
                return pipe.run()
            except StopIteration:
                pipe.reset()  # an external source tells of an epoch's end only when asked for more
        raise ValueError(
            f"The graph's external source ended after {self._position.batches} of this shard's {len(self)} batches. "
            f"Check size={self.pipeline.size}, and pass last_batch='drop' if the source drops its last batch."
        )

    def _roll_over(self) -> None:
        position, checkpoint = self._position, self._position.checkpoint
        for _ in range(self._facts.epochs.produced - position.batches):  # dropped, or all padding
            try:
                self._opened().run()
            except StopIteration:
                break
            checkpoint = self._pipe.checkpoint()
        self._position = _Position(position.first_epoch, position.epoch + 1, 0, checkpoint)

    def _batch(self, outputs: Any, real: range) -> dict[str, Any]:
        real = real[: len(outputs[0])]
        index = np.full(len(outputs[0]) if self.pipeline.last_batch == "fill" else max(len(real), 1), -1, np.int64)
        index[: len(real)] = real
        named = dict(zip(self.pipeline.output_map, outputs, strict=True))
        reused = not self._pipe.exec_dynamic
        return as_batch(named, index, self._facts.ragged, output=self.output, device=self.device, reused=reused)


def _refusal(reason: str) -> ResumeError:
    cure = "start the data afresh by not loading this state; with a Trainer, pass resume_data=False."
    return ResumeError(f"{reason}, or {cure}", has_cure=True)


def _check_format(state: Any) -> None:
    if not isinstance(state, Mapping) or any(key not in state for key in _STATE_KEYS):
        raise ValueError(f"state={state!r:.80} is no position in a DALIPipeline. Pass its iterator's state_dict().")
    if state["format"] > _STATE_FORMAT:
        raise ValueError(f"This state has format {state['format']}, from a newer Restrike. Upgrade Restrike.")
