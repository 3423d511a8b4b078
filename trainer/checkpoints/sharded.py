"""The store of FSDP: each checkpoint is a folder, of which every rank writes and reads its own part."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.serialization import MAP_LOCATION

from restrike.checkpoints.files import FileStore
from restrike.checkpoints.finite import FiniteCheck
from restrike.checkpoints.shards.reading import ShardFolder
from restrike.checkpoints.shards.together import together
from restrike.checkpoints.store import Checkpoint
from restrike.compat.ranks import Group, of_all_ranks, place
from restrike.data.errors import ResumeError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from restrike.checkpoints.shards.writing import Part


class ShardedStore(FileStore):
    """Every rank calls `save_checkpoint`, with DTensors anywhere in the checkpoint's dicts, lists and tuples.

    Attributes:
        mesh: If it is set, every rank calls `load_checkpoint` too, and what was a DTensor is one on this mesh.
        group: Where the ranks exchange plans and errors. None is the default group.
        separate_folders: Each rank writes into the new folder that it names, and the caller merges those.
    """

    mesh: "DeviceMesh | None" = None
    group: Group = None
    separate_folders = False

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "mesh": None, "group": None}

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: object = None) -> None:
        with together(self.group):
            part = self.part_of(checkpoint, storage_options)
        self.write(part, str(path), self.group)

    def part_of(self, checkpoint: Checkpoint, storage_options: object = None) -> "Part":
        from restrike.checkpoints.shards import writing  # it is slow to import, and an old torch lacks what it needs

        if storage_options is not None:
            raise TypeError("A sharded checkpoint takes no `storage_options`. Configure the file system in fsspec.")
        return writing.part_of(checkpoint, is_separate=self.separate_folders)

    def write(self, part: "Part", path: str, group: Group, failure: BaseException | None = None) -> None:
        """The second half of a save. A thread may do it, on a `group` of its own."""
        from restrike.checkpoints.shards import writing

        writing.write(part, path, group, failure)

    def load_checkpoint(
        self, path: str | Path, map_location: MAP_LOCATION = "cpu", weights_only: bool | None = None
    ) -> Checkpoint:
        if self.mesh is None:
            return super().load_checkpoint(path, map_location, weights_only)
        trusted, save = self._trusts(weights_only), None
        with together(self.group), self._at(str(path)) as saved:
            if isinstance(saved, ShardFolder):
                checkpoint, save = saved.load(map_location, trusted=trusted, mesh=self.mesh), saved.save
            else:
                checkpoint = saved.load(map_location, trusted=trusted)
        # Each rank keeps only its part, so two saves would give a model that never existed.
        found = save, checkpoint.get("global_step")
        if len(set(of_all_ranks(found, self.group))) > 1:
            raise ResumeError(
                f"The ranks found different checkpoints at {path}. If a live job has just replaced it, try again. "
                "Otherwise, put it in a folder that all machines share."
            )
        return checkpoint

    def verify_together(self, path: str, check: FiniteCheck | None) -> bool:
        """Each rank reads an equal part of a folder, and all raise if one finds damage. False if `check` fails."""
        with together(self.group), self._at(path) as saved:
            is_finite = not isinstance(saved, ShardFolder) or self._verify_share(saved, check)
        return all(of_all_ranks(is_finite, self.group))

    def _verify_share(self, folder: ShardFolder, check: FiniteCheck | None) -> bool:
        rank, ranks = place(self.group)
        folder.verify(rank, ranks)
        if check is None:
            return True
        for entry, chunk in folder.share_of_chunks(rank, ranks):
            if entry.keys[0] == "state_dict" and entry.dtype is not None:
                values = folder.fill(torch.empty(chunk.shape, dtype=entry.dtype, device="cpu"), entry, chunk.corner)
                if check.first_bad({entry.keys[1]: values}):
                    return False
        if rank:
            return True
        with folder.rest.open() as rest:
            return check.first_bad(rest.checkpoint.get("state_dict")) is None
