"""What the Trainer and the command line ask of the place where checkpoints are kept."""

from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from restrike.checkpoints.contents import Contents
from restrike.compat.lightning import pl
from restrike.data.errors import ResumeError

Checkpoint = dict[str, Any]
_ADVICE = 'Use another file; ckpt_path="auto" finds an intact one.'


class DamagedCheckpointError(ResumeError):
    """A checkpoint's bytes are not the ones that were saved, or some are missing."""

    def __init__(self, path: str, reason: Exception | str, advice: str = _ADVICE) -> None:
        super().__init__(path, reason, advice)
        self.reason, self.advice = reason, advice
        detail = str(reason).partition("\n")[0][:200] or type(reason).__name__
        self.problem = f"{path} is damaged, or is no checkpoint ({detail})"

    def __str__(self) -> str:
        return f"{self.problem}. {self.advice}"


class CheckpointStore(pl.plugins.CheckpointIO):
    """A `CheckpointIO`, which saves, loads and removes, that can also list, verify and open its checkpoints.

    A checkpoint may be a file or a folder. A plugin chooses its store by making it its `checkpoint_io`.
    """

    @abstractmethod
    def holds(self, path: str) -> bool:
        """Whether what is at `path` has this store's layout, intact or not."""

    @abstractmethod
    def list_checkpoints(self, folder: str, *, endings: tuple[str, ...], depth: int) -> dict[str, float]:
        """The path of each checkpoint at most `depth` levels below `folder`, and the time when it was written."""

    def remove_unfinished(self, folder: str, *, depth: int) -> None:
        """Delete what killed saves have left behind."""

    @abstractmethod
    def verify(self, path: str) -> None:
        """Read the whole checkpoint, and raise `DamagedCheckpointError` unless it is complete and unchanged."""

    @abstractmethod
    def open(self, path: str) -> AbstractContextManager[Contents]:
        """Read all but the tensors, and run no code from it. Raises `DamagedCheckpointError` if that fails."""
