"""A DALI pipeline's iterator as a source."""

import warnings
from typing import Any

from restrike.data.dali import DALIIterator
from restrike.data.errors import ResumeError, ResumeWarning
from restrike.data.sources.protocol import Source

_MOST_UNCONSUMED = 2  # one batch read ahead, and one held back by a save inside a step


class DALISource(Source):
    kind = "DALI pipeline"
    splits_anew = False

    def __init__(self, iterator: DALIIterator, name: str) -> None:
        self.name = name
        self._iterator = iterator._successor()  # hooks may read `trainer.train_dataloader` without moving this one
        self._epoch = -1  # runs ahead of the trainer's when a CombinedLoader cycles this pipeline
        self._recent = [self._iterator._position]
        if sources := self._iterator._facts.unrestorable:
            warnings.warn(
                f"DALI cannot restore {', '.join(sources)} in {name}, so this run will resume only with "
                "resume_data=False. Make the source a function of the SampleInfo or BatchInfo that DALI passes it.",
                ResumeWarning,
                stacklevel=2,
            )

    def start(self, epoch: int, limit: int | None) -> None:
        self._epoch = max(self._epoch + 1, epoch)
        iterator = iter(self._iterator)
        if iterator.epoch != self._epoch or iterator.remaining < len(iterator):
            iterator.seek(self._epoch)  # a limit cut the last pass short, and its rest may be most of the data
        self._recent = [iterator._position]

    def __next__(self) -> Any:
        if not self._iterator.remaining:
            raise StopIteration
        batch = next(self._iterator)
        self._recent = [*self._recent[-_MOST_UNCONSUMED:], self._iterator._position]
        return batch

    def share(self, number: int) -> float:
        return dali_share(self._iterator, number)

    def state_dict(self, consumed: int, *, finished: bool = False) -> dict[str, Any]:
        position = {each.batches: each for each in self._recent}[consumed]
        return {"iterator": self._iterator._state_at(position), "epoch": self._epoch}

    def load_state_dict(self, state: dict[str, Any], *, finished: bool) -> int:
        try:
            self._iterator.load_state_dict(state["iterator"])
        except ValueError as error:
            raise ResumeError(f"{self.name}: {error}", has_cure=getattr(error, "has_cure", False)) from error
        self._epoch, self._recent = state["epoch"], [self._iterator._position]
        return self._recent[0].batches

    def close(self) -> None:
        self._iterator.close()


def dali_share(iterator: DALIIterator, number: int) -> float:
    return iterator._facts.epochs.share(iterator._position.turn, number)
