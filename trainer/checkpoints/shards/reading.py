"""Verifies, opens and loads a sharded checkpoint: ours, or one of Lightning's ModelParallelStrategy."""

import contextlib
import io
import json
import math
import pickle
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import IO, TYPE_CHECKING, Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from torch.serialization import MAP_LOCATION

from restrike.checkpoints.archive import read_archive, verify_archive
from restrike.checkpoints.one_file import CheckpointFile
from restrike.checkpoints.safety import load_safely, refusal
from restrike.checkpoints.shards import layout
from restrike.checkpoints.shards.chunks import BLOCK, Chunk, Entry, checksums, read_entries
from restrike.checkpoints.shards.places import Spread, put_back
from restrike.checkpoints.store import Checkpoint, Contents, DamagedCheckpointError, Storage, StoredTensor
from restrike.data.errors import ResumeError
from restrike.durable import read_error

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_MOST_OPEN = 128  # files
_LARGE_READ = 2**8 * BLOCK


class ShardFolder(contextlib.ExitStack):
    """A folder as of the moment when this is made. That checks which files it has, and their sizes."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path.rstrip("/")
        self._filesystem, self._root = fsspec.core.url_to_fs(self.path)
        self._open: dict[str, IO[bytes]] = {}
        self._pickled = self._metadata()
        self._sizes = layout.files_in(self.path)
        self.save = self._find_save()  # None in a folder of Lightning's
        rest = layout.rest_name(self.save) if self.save else layout.LIGHTNINGS_REST
        self.rest = self.enter_context(CheckpointFile(f"{self.path}/{rest}"))

    def keep_open(self) -> None:
        """A live job may then delete it, if it is on a local disk and has few files."""
        self.rest.keep_open()
        if isinstance(self._filesystem, LocalFileSystem) and len(self._sizes) <= _MOST_OPEN:
            for name in {chunk.file for entry in self.entries.values() for chunk in entry.chunks}:
                self._read(name, 0, 0)

    @cached_property
    def entries(self) -> dict[str, Entry]:
        try:
            entries = read_entries(self._pickled or b"")
        except Exception as error:  # damaged bytes can trip a parser in any way
            raise self._damage(f"{layout.METADATA} cannot be read: {error}") from error
        for chunk in (chunk for entry in entries.values() for chunk in entry.chunks):
            if chunk.file not in self._sizes:  # so it cannot lead out of the folder either
                raise self._damage(f"{chunk.file} is missing")
            if not 0 <= chunk.offset <= chunk.offset + chunk.length <= self._sizes[chunk.file]:
                raise self._damage(f"{chunk.file} is too short")
        return entries

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Of `shares` callers, each reads an equal part of the shards. The first also reads the rest."""
        if share == 0:
            self.rest.verify()
        for _, chunk in self.share_of_chunks(share, shares):
            if chunk.checksums is None:
                self._archive(chunk)
            for start in range(0, chunk.length if chunk.checksums else 0, _LARGE_READ):
                self._checked(chunk, start, min(start + _LARGE_READ, chunk.length))

    def read_start(self) -> object:
        return self.rest.read_start()

    def copy_to(self, target: str) -> None:
        with layout.naming(target):
            layout.copy(self.path, target, self.save)

    def share_of_chunks(self, share: int, shares: int) -> list[tuple[Entry, Chunk]]:
        pairs = [(entry, chunk) for entry in self.entries.values() for chunk in entry.chunks]
        pairs.sort(key=lambda pair: (pair[1].file, pair[1].offset))
        total, before, own = sum(chunk.length for _, chunk in pairs), 0, []
        for entry, chunk in pairs:
            if before * shares // total == share:
                own.append((entry, chunk))
            before += chunk.length
        return own

    @contextlib.contextmanager
    def open(self) -> Iterator[Contents]:
        with self.rest.open() as rest:
            classes = set(rest.classes)

            def value(chunk: Chunk) -> object:
                contents = read_archive(f"{self.path}/{chunk.file}", self._archive(chunk))
                classes.update(contents.classes)
                return contents.checkpoint

            checkpoint = self._joined(rest.checkpoint, lambda entry, _: self._stored(entry), value)
            yield replace(rest, checkpoint=checkpoint, classes=sorted(classes), size=sum(self._sizes.values()))

    def load(self, map_location: MAP_LOCATION, *, trusted: bool, mesh: "DeviceMesh | None" = None) -> Checkpoint:
        """With a `mesh`, what was sharded is so again, and only this rank's part of it is read."""

        def tensor(entry: Entry, saved: Spread) -> torch.Tensor:
            assert entry.dtype is not None
            if mesh is None or not saved["splits"]:
                whole = self.fill(torch.empty(entry.shape, dtype=entry.dtype, device="cpu"), entry)
                return whole.to(map_location) if isinstance(map_location, str | torch.device) else whole
            from restrike.checkpoints.shards import meshes  # an old torch lacks what it needs

            result, corner = meshes.empty_like(saved, entry.shape, entry.dtype, mesh)
            self.fill(result.to_local(), entry, corner)
            return result

        def value(chunk: Chunk) -> object:
            file = self._archive(chunk)
            try:
                return (
                    torch.load(file, map_location, weights_only=False) if trusted else load_safely(file, map_location)
                )
            except pickle.UnpicklingError as error:
                raise refusal(f"{self.path}/{chunk.file}", error) from None

        rest = self.rest.load(map_location, trusted=trusted)
        with torch.no_grad():
            return self._joined(rest, tensor, value)

    def fill(self, target: torch.Tensor, entry: Entry, corner: tuple[int, ...] | None = None) -> torch.Tensor:
        """`target` gets the box of the tensor that has its shape and begins at `corner`."""
        corner = corner or (0,) * target.ndim
        for chunk in entry.chunks:
            low = list(map(max, corner, chunk.corner))
            high = [
                min(a + m, b + n) for a, m, b, n in zip(corner, target.shape, chunk.corner, chunk.shape, strict=True)
            ]
            if all(start < end for start, end in zip(low, high, strict=True)):
                box = [slice(a - at, b - at) for a, b, at in zip(low, high, chunk.corner, strict=True)]
                rows = self._rows(chunk, target.dtype, box[0] if box else slice(0, 1))
                inside = tuple(slice(a - at, b - at) for a, b, at in zip(low, high, corner, strict=True))
                target[inside].copy_(rows[(slice(None), *box[1:])] if box else rows[0])
        return target

    def _joined(
        self, rest: Checkpoint, tensor: Callable[[Entry, Spread], object], value: Callable[[Chunk], object]
    ) -> Checkpoint:
        if self.save:
            return put_back(rest, lambda name, saved: tensor(self.entries[name], saved))
        # Lightning leaves out the weights and each `optimizer_N`, and torch has flattened those.
        tree: dict[str | int, Any] = {}
        for entry in self.entries.values():
            branch = tree
            for key in entry.keys[:-1]:
                branch = branch.setdefault(key, {})
            splits = [dim for dim, size in enumerate(entry.shape) if any(c.shape[dim] < size for c in entry.chunks)]
            branch[entry.keys[-1]] = tensor(entry, {"splits": splits[:1]}) if entry.dtype else value(entry.chunks[0])
        tree = _with_lists(tree)
        states: list[object] = []
        while (name := f"optimizer_{len(states)}") in tree:
            states.append({"state": {}, **tree.pop(name)})
        return {**rest, **tree, **({"optimizer_states": states} if "lr_schedulers" in rest else {})}

    def _stored(self, entry: Entry) -> StoredTensor:
        dtype = entry.dtype
        assert dtype is not None
        meta = torch.empty(entry.shape, dtype=dtype, device="meta")
        size = meta.numel() * meta.element_size()

        def read(start: int, length: int) -> bytearray:  # a StoredTensor asks for all of it
            self.fill(torch.frombuffer(content := bytearray(size), dtype=dtype).view(entry.shape), entry)
            return content

        return StoredTensor(Storage(self.path, repr(entry.keys), size, read), dtype, entry.shape, meta.stride())

    def _rows(self, chunk: Chunk, dtype: torch.dtype, rows: slice) -> torch.Tensor:
        shape = chunk.shape or (1,)
        if chunk.start is None:
            stored = read_archive(f"{self.path}/{chunk.file}", self._archive(chunk)).checkpoint
            if not isinstance(stored, StoredTensor) or (stored.dtype, stored.shape) != (dtype, chunk.shape):
                raise self._damage(f"{chunk.file} does not hold what {layout.METADATA} says")
            return stored.read().reshape(shape)[rows]
        row = math.prod(shape[1:]) * torch.empty((), dtype=dtype).element_size()
        content = self._checked(chunk, chunk.start + rows.start * row, chunk.start + rows.stop * row)
        return torch.frombuffer(bytearray(content), dtype=dtype).view(-1, *shape[1:])

    def _checked(self, chunk: Chunk, start: int, end: int) -> memoryview:
        """It reads the blocks that the range touches."""
        first, last = start // BLOCK, -(-end // BLOCK)
        content = self._read(chunk.file, chunk.offset + first * BLOCK, chunk.offset + min(last * BLOCK, chunk.length))
        if checksums(content) != (chunk.checksums or b"")[4 * first : 4 * last]:
            raise self._damage(f"a checksum of {chunk.file} is wrong")
        return memoryview(content)[start - first * BLOCK : end - first * BLOCK]

    def _archive(self, chunk: Chunk) -> io.BufferedReader:
        content = self._read(chunk.file, chunk.offset, chunk.offset + chunk.length)
        file: io.BufferedReader = io.BufferedReader(io.BytesIO(content))
        try:
            if not verify_archive(chunk.file, file):
                raise DamagedCheckpointError(chunk.file, "it is not what torch writes")
        except DamagedCheckpointError as error:
            raise self._damage(f"in {chunk.file}, {error.reason}") from error
        file.seek(0)
        return file

    def _read(self, name: str, start: int, end: int | None) -> bytes:
        try:
            if not isinstance(self._filesystem, LocalFileSystem):
                with self._filesystem.open(f"{self._root}/{name}", "rb", cache_type="none") as remote:
                    remote.seek(start)
                    return remote.read(-1 if end is None else end - start)
            if name not in self._open:
                if len(self._open) > _MOST_OPEN:
                    self._open.popitem()[1].close()
                self._open[name] = self.enter_context(open(f"{self._root}/{name}", "rb"))  # noqa: SIM115
            self._open[name].seek(start)
            return self._open[name].read(-1 if end is None else end - start)
        except Exception as error:
            raise read_error(f"{self.path}/{name}", error) from error

    def _metadata(self) -> bytes | None:
        self._filesystem.invalidate_cache(self._root)
        return self._small_file(layout.METADATA)

    def _small_file(self, name: str) -> bytes | None:
        try:
            return self._filesystem.cat_file(f"{self._root}/{name}")
        except FileNotFoundError:
            return None
        except Exception as error:
            raise read_error(f"{self.path}/{name}", error) from error

    def _find_save(self) -> str | None:
        if self._pickled is None:
            raise self._damage(f"{layout.METADATA} is missing")
        problem = f"{layout.LIGHTNINGS_REST} is missing"
        for save in layout.saves_among(self._sizes):
            name = layout.index_name(save)
            try:
                index = json.loads(self._small_file(name) or b"")
                if index["format"] > layout.FORMAT:
                    raise ResumeError(
                        f"{self.path} is a folder of format {index['format']}, and this Restrike reads up to "
                        f"{layout.FORMAT}. Upgrade Restrike."
                    )
                is_current, sizes = index["metadata_crc32"] == zlib.crc32(self._pickled), {**index["files"]}
            except (json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError):
                problem = f"{name} {'cannot be read' if name in self._sizes else 'is missing'}"
                continue
            if is_current:
                if missing := sorted(sizes.keys() - self._sizes.keys()):
                    raise self._damage(f"{', '.join(missing[:4])} {'is' if len(missing) == 1 else 'are'} missing")
                for file in (file for file, size in sizes.items() if size != self._sizes[file]):
                    raise self._damage(f"{file} has {self._sizes[file]} bytes, and not {sizes[file]}")
                return save
            problem = f"the checksum of {layout.METADATA} is not the one in {name}"
        if layout.LIGHTNINGS_REST not in self._sizes:
            raise self._damage(problem)
        return None

    def _damage(self, reason: str) -> Exception:
        if self._metadata() != self._pickled or not layout.is_checkpoint(layout.files_in(self.path)):
            return FileNotFoundError(f"{self.path} was replaced or deleted while it was read. Try again.")
        return DamagedCheckpointError(self.path, reason)


def _with_lists(tree: object) -> Any:
    """torch gives a dict's keys as strings, and a list's as numbers."""
    if type(tree) is not dict:
        return tree
    if tree and tree.keys() == set(range(len(tree))):
        return [_with_lists(tree[number]) for number in range(len(tree))]
    return {key: _with_lists(member) for key, member in tree.items()}
