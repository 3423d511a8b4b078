from dataclasses import dataclass
from pathlib import Path


class Unavailable(Exception):
    """This machine lacks what a check needs, so that is skipped."""


@dataclass(frozen=True)
class Setting:
    device: str  # "cuda", or "cpu" in a rehearsal
    folder: Path  # shared by all processes
    resuming: bool
    rank: int
    ranks: int

    @property
    def on_gpu(self):
        return self.device == "cuda"

    @property
    def hardware(self):
        return {"accelerator": self.device, "devices": self.ranks}

    def size(self, on_gpu, in_rehearsal):
        return on_gpu if self.on_gpu else in_rehearsal
