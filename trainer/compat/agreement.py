"""Tells all ranks of any rank's flags, without making a step wait for it."""

import torch
import torch.distributed as dist

from restrike.compat import ranks
from restrike.compat.host_groups import host_group
from restrike.compat.lightning import pl


class Agreement:
    """Every rank makes the same calls, with the same number of flags, and gets the same answers.

    No answer depends on how long a message took, so a run is repeatable.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._under_way: tuple[dist.Work, torch.Tensor] | None = None  # for each flag, how many ranks have set it

    def __reduce__(self) -> tuple[object, ...]:
        return Agreement, (self._trainer,)

    def exchange(self, flags: list[bool]) -> list[bool]:
        """The flags that all ranks set in this call, or that any rank set in the last one.

        Only a rank that sets one waits for the others, to learn whether they all have.
        """
        trainer = self._trainer
        if trainer.world_size == 1 or (group := host_group(trainer.strategy)) is None:
            return ranks.any_rank(trainer, *flags)
        earlier = self.finish() or [False] * len(flags)
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
            counts = torch.tensor(flags, dtype=torch.int32, device="cpu")
            self._under_way = dist.all_reduce(counts, group=group, async_op=True), counts
            if not any(flags):
                return earlier
            self._under_way[0].wait()
            by_all = counts == trainer.world_size
            counts[by_all] = 0
        return [before or now for before, now in zip(earlier, by_all.tolist(), strict=True)]

    def finish(self) -> list[bool]:
        """What the next `exchange` would have given of the last one. Empty if none is under way."""
        if self._under_way is None:
            return []
        (work, counts), self._under_way = self._under_way, None
        work.wait()
        return [count > 0 for count in counts.tolist()]
