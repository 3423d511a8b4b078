"""Writes a sharded checkpoint through `torch.distributed.checkpoint`, which plans who writes what and shares errors."""

import io
import json
import pickle
import uuid
import zlib
from dataclasses import dataclass, field, replace
from typing import IO

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor, Replicate

from restrike.checkpoints.archive import start_of_tensor
from restrike.checkpoints.shards import layout, meshes
from restrike.checkpoints.shards.chunks import checksums
from restrike.checkpoints.shards.places import SHARDED, Keys, take_out
from restrike.checkpoints.store import Checkpoint
from restrike.compat import sharding
from restrike.durable import write_durably
from restrike.state import spool


@dataclass
class Part:
    """What one rank writes. It holds no DTensor, so it can be copied for a background save."""

    is_separate: bool  # whether its folder is its own
    rest: Checkpoint | None = None  # rank 0's
    places: dict[str, Keys] = field(default_factory=dict)  # rank 0's, by the tensor's name
    items: list[dcp.WriteItem] = field(default_factory=list)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)


def part_of(checkpoint: Checkpoint, *, is_separate: bool) -> Part:
    """Every rank must call this."""
    part = Part(is_separate)

    def stand_in(name: str, keys: Keys, tensor: DTensor) -> object:
        tensor = tensor.detach()  # type: ignore[assignment]
        if any(placement.is_partial() for placement in tensor.placements):
            tensor = tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])
        part.places[name], local = keys, tensor.to_local()
        if local.numel() or not tensor.numel():
            part.items += create_default_local_save_plan({name: tensor}, False).items
            part.tensors[name] = local
        return {SHARDED: name, **meshes.describe(tensor)}

    part.rest = take_out(checkpoint, stand_in)
    return replace(part, rest=None, places={}) if dist.is_initialized() and dist.get_rank() else part


def write(part: Part, path: str, group: dist.ProcessGroup | None, failure: BaseException | None = None) -> None:
    """Every rank must call this, and rank 0's `path` counts. Any rank's error, or its `failure`, is raised on all."""
    writer, alone = _Writer(part, path, failure), {} if dist.is_initialized() else {"no_dist": True}
    try:
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
            dcp.save({}, storage_writer=writer, planner=_Planner(part), process_group=group, **alone)
    except dcp.CheckpointException as failed:
        writer.abandon()
        error, _ = failed.failures[min(failed.failures)]
        raise error from error.__cause__


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, part: Part) -> None:
        super().__init__(flatten_state_dict=False)
        self._part = part

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(self._part.items)

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        if odd := sorted({item.index.fqn for plan in all_plans for item in plan.items} ^ self._part.places.keys()):
            raise ValueError(
                f"The sharded tensor {odd[0]} is in the checkpoint of some ranks only, so nothing is saved. Let every "
                "rank's hooks put it in the same place."
            )
        return super().create_global_plan(all_plans)

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        tensor = self._part.tensors[write_item.index.fqn]
        is_dense = type(tensor) is torch.Tensor and tensor.is_contiguous() and not tensor.is_conj()
        if is_dense and tensor.is_cpu and tensor.untyped_storage().nbytes() == tensor.nbytes:
            return tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


class _Writer(dcp.StorageWriter):
    """torch's own overwrites a folder in place, and keeps no checksums that a part of a chunk can be checked by."""

    def __init__(self, part: Part, path: str, failure: BaseException | None) -> None:
        self._part, self._path, self._failure = part, path, failure
        self._save, self._place = uuid.uuid4().hex[:12], ""  # only rank 0's count

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return True

    def reset(self, checkpoint_id: object = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: object, **kwargs: object) -> None:
        if self._failure is not None:
            raise self._failure

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        with layout.naming(self._path):
            self._place = self._path if self._part.is_separate else layout.begin(self._path)
        files = [layout.shard_name(self._save, rank) for rank in range(len(plans))]
        return [
            replace(plan, storage_data=(self._path, self._place, one)) for plan, one in zip(plans, files, strict=True)
        ]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        (path, place, name), results = plan.storage_data, []
        if self._part.is_separate:
            path = place = self._path

        def write_chunks(file: IO[bytes]) -> None:
            offset = 0
            for item in plan.items:
                torch.save(planner.resolve_data(item), chunk := io.BytesIO())
                start, content = start_of_tensor(chunk), chunk.getbuffer()
                file.write(content)
                stored = sharding.stored_at(name, offset, len(content), start=start, checksums=checksums(content))
                results.append(WriteResult(item.index, len(content), stored))
                offset += len(content)

        if plan.items:
            with layout.naming(path):
                write_durably(f"{place}/{name}", write_chunks)
        done: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        done.set_result(results)
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        place, save, rest = self._place, self._save, layout.rest_name(self._save)
        stored = {result.index: result.storage_data for of_rank in results for result in of_rank}
        pickled = pickle.dumps(
            replace(
                metadata, storage_data=stored, planner_data=self._part.places, storage_meta=StorageMeta(save_id=save)
            )
        )
        metadata.state_dict_metadata = {}  # torch sends it to every rank, and it grows with their number
        with layout.naming(self._path):
            write_durably(f"{place}/{rest}", lambda file: spool.save(self._part.rest, file))
            present = layout.files_in(place)
        sizes = {one[0].storage_data.relative_path: sum(r.size_in_bytes for r in one) for one in results if one}
        if not self._part.is_separate and (unseen := sorted(sizes.keys() - present.keys())):
            raise OSError(
                f"Could not write {self._path}: rank 0 does not see {unseen[0]}, which another rank has written. "
                "Choose a folder that all machines share, or an object store."
            )
        index = {
            "format": layout.FORMAT,
            "metadata_crc32": zlib.crc32(pickled),
            "files": {rest: present[rest], **sizes},
        }
        with layout.naming(self._path):
            write_durably(f"{place}/{layout.index_name(save)}", lambda file: file.write(json.dumps(index).encode()))
            self._place = ""  # a write that reports an error may have taken effect, so nothing is deleted from now on
            write_durably(f"{place}/{layout.METADATA}", lambda file: file.write(pickled))
            layout.finish(place, self._path, save)

    def abandon(self) -> None:
        if self._place:
            layout.abandon(self._place, self._save)
