"""Opens the checkpoint that `inspect` or `diff` is given."""

import contextlib
import zipfile
from collections.abc import Iterator

from restrike.checkpoints.discovery import store_holding
from restrike.checkpoints.store import Checkpoint, Contents, DamagedCheckpointError
from restrike.cli.errors import InputError
from restrike.data.errors import ResumeError
from restrike.state.migrations import migrate
from restrike.state.schema import KEY


@contextlib.contextmanager
def open_checkpoint(path: str) -> Iterator[Contents]:
    """Raises `DamagedCheckpointError` for each checkpoint that the Trainer would refuse as damaged."""
    store = store_holding(path)
    try:
        store.verify(path)
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a checkpoint file in it.") from None
    with contextlib.ExitStack() as stack:
        try:
            contents = stack.enter_context(store.open(path))
        except DamagedCheckpointError as error:  # no checksum is wrong, so it is most likely some other kind of file
            raise DamagedCheckpointError(path, _explain(error.reason), "Use another file.") from error
        if not isinstance(contents.checkpoint, dict):
            raise InputError(f"{path} holds no dict, so it is no checkpoint. Name a file that a Trainer saved.")
        yield contents


def migrated(checkpoint: Checkpoint, path: str) -> Checkpoint:
    """With our key in the present format. It is unchanged if that key is missing, newer, or not written by us."""
    try:
        return {**checkpoint, KEY: {**checkpoint[KEY], **migrate(checkpoint[KEY], path)}}
    except (ResumeError, AttributeError, LookupError, TypeError):
        return checkpoint


def _explain(reason: Exception | str) -> str:
    if isinstance(reason, zipfile.BadZipFile):
        return "it is not the zip archive that torch.save has written since torch 1.6"
    return reason if isinstance(reason, str) else f"{type(reason).__name__}: {reason}"
