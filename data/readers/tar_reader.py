"""Samples in WebDataset shards: tar files in which the files of one sample share a name."""

import bisect
import contextlib
import itertools
import time
import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from restrike.data import checks
from restrike.data.fingerprint import Fingerprint, listing_digest
from restrike.data.readers.image_files import abbreviate
from restrike.data.readers.tar_blocks import BlockCache
from restrike.data.readers.tar_index import HEADER, ShardIndex, ShardIndices
from restrike.data.readers.tar_parts import KEY, checked_fields, decoder, default_fields, is_integer
from restrike.data.readers.tar_shards import Shard, close_files, find_shards
from restrike.data.sampling import EachOnce, OrderedReader, Shards
from restrike.data.types import PathLike, Sample

_SILENT_SECONDS = 10
_SCANS_AT_ONCE = 8
# Parts with no more than this between them, on average, are read together.
_GAP = 4096


def tar(
    shards: Sequence[PathLike] | PathLike,  # In the other order, the config parser would turn a list into a string.
    fields: Mapping[str, str] | None = None,
    *,
    shards_at_once: int | None = None,
    skip_incomplete: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    index_dir: PathLike | None = None,
    cache_dir: PathLike | None = None,
    cache_bytes: int | None = None,
) -> "TarReader":
    """Reads WebDataset shards, giving an image file's bytes as `image` and the `.cls` part as `label`.

    Other parts come under their endings, with `txt`, `json` and `npy` decoded. The first opening of a shard goes
    through it to build an index, which is kept.

    >>> import pathlib, tarfile
    >>> with tarfile.open("train-000.tar", "w") as shard:
    ...     for name, text in {"0.txt": "a cat", "0.cls": "3"}.items():
    ...         _ = pathlib.Path(name).write_text(text)
    ...         shard.add(name)
    >>> tar("train-*.tar")[0]
    {'label': 3, 'txt': 'a cat'}

    Args:
        shards: A path, fsspec URL, folder, glob or pattern such as "train-{000..127}.tar", or a list of them.
        fields: The fields to give, each with the ending of its part. Alternatives are separated by `;`, and
            `__key__` is the sample's name.
        shards_at_once: Makes a shuffle work through this many shards at a time, so that an object store is read in
            large ranges. By default all samples are shuffled together.
        skip_incomplete: Leaves out the samples that lack a part. By default they are an error.
        storage_options: Passed to fsspec, such as an endpoint or credentials.
        index_dir: The folder in which indices are kept.
        cache_dir: Where blocks of remote shards are kept while the job runs. By default, the temporary folder.
        cache_bytes: The most that those blocks take. By default, twice `shards_at_once` shards, and at least 1 GiB.
            With 0, each sample is a request of its own.
    """
    checks.flags(skip_incomplete=skip_incomplete)
    if shards_at_once is not None:
        shards_at_once = checks.whole_number("shards_at_once", shards_at_once, least=1)
    if cache_bytes is not None:
        cache_bytes = checks.whole_number("cache_bytes", cache_bytes, least=0)
    return TarReader(
        find_shards(shards, storage_options),
        fields,
        shards_at_once=shards_at_once,
        skip_incomplete=skip_incomplete,
        index_dir=index_dir,
        cache_dir=cache_dir,
        cache_bytes=cache_bytes,
    )


class _Summary(NamedTuple):
    digest: str
    counts: dict[tuple[str, ...], int]  # the samples that have each set of endings


class _Table(NamedTuple):
    """The complete samples of one shard."""

    members: np.ndarray  # [samples, fields]
    kinds: np.ndarray
    decoders: list[list[Callable[[bytes], object] | None]]  # [kinds, fields]
    keys: list[str] | None


class TarReader(OrderedReader):
    """Made by `readers.tar`. It holds only the list of shards, and loads each one's index when a sample needs it.

    Attributes:
        shards: The path or URL of each shard.
        skipped: The name of each sample that `skip_incomplete` left out, with the reason.
    """

    def __init__(
        self,
        shards: list[Shard],
        fields: Mapping[str, str] | None,
        *,
        shards_at_once: int | None,
        skip_incomplete: bool,
        index_dir: PathLike | None,
        cache_dir: PathLike | None,
        cache_bytes: int | None,
    ) -> None:
        chosen = None if fields is None else checked_fields(fields)
        self._shards, self._at_once = shards, shards_at_once
        self.shards = [shard.name for shard in shards]
        remote = [shard for shard in shards if shard.store is not None]
        self._blocks = BlockCache(remote, cache_dir, cache_bytes, shards_at_once) if remote else None
        if any(name.startswith("memory://") for name in self.shards):
            self.prefers_processes = False  # Other processes do not have these files.
        self._indices = ShardIndices(index_dir, self._blocks)
        with ThreadPoolExecutor(_SCANS_AT_ONCE if remote else 1) as pool:
            summaries = list(_with_progress(pool.map(self._summary, shards), len(shards)))
        kinds: Counter[tuple[str, ...]] = Counter()
        for summary in summaries:
            kinds.update(summary.counts)
        if not kinds:
            raise ValueError(
                f"There are no samples in {abbreviate(self.shards)}. A sample is files such as 1.jpg, 1.cls."
            )
        fields_and_keys = default_fields(kinds) if chosen is None else chosen
        self._key_fields = [name for name, endings in fields_and_keys.items() if endings == (KEY,)]
        self._fields = {name: endings for name, endings in fields_and_keys.items() if endings != (KEY,)}
        sizes = [sum(count for kind, count in each.counts.items() if not self._lacks(kind)) for each in summaries]
        self._starts = [0, *itertools.accumulate(sizes)]
        self._digests = [summary.digest for summary in summaries]
        self._incomplete = [
            number for number, each in enumerate(summaries) if sum(each.counts.values()) > sizes[number]
        ]
        if self._incomplete:
            self._report_incomplete(kinds, skip=skip_incomplete)
        self.order = EachOnce(len(self), Shards(np.array(self._starts), shards_at_once) if shards_at_once else None)
        self._tables = _Tables()
        weakref.finalize(self, close_files)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Sample:
        number, row = self._locate(index)
        table = self._tables.get(number) or self._load_table(number)
        parts = self._parts(self._shards[number], table.members[row].tolist(), index)
        sample: Sample = {}
        for name, decode, part in zip(self._fields, table.decoders[table.kinds[row]], parts, strict=True):
            try:
                sample[name] = part if decode is None or isinstance(part, int) else decode(part)
            except (ValueError, EOFError, OSError) as error:
                raise ValueError(f"its part for the field {name!r} cannot be decoded: {error}") from error
        if table.keys is not None:
            sample.update(dict.fromkeys(self._key_fields, table.keys[row]))
        return sample

    @property
    def skipped(self) -> dict[str, str]:
        return dict(itertools.chain.from_iterable(map(self._incomplete_samples, self._incomplete)))

    def labels(self, field: str = "label") -> np.ndarray | None:
        """Every sample's value of a field such as `.cls`, or None for any other. Only names are read from shards."""
        if field not in self._fields or not all(map(is_integer, self._fields[field])):
            return None
        column, labels = list(self._fields).index(field), []
        for number, start in enumerate(self._starts[:-1]):
            members = self._table(number, with_keys=False).members[:, column]
            if (members["offset"] < 0).all():
                labels.append(members["size"].copy())
                continue
            parts = [
                self._parts(self._shards[number], [each], row)[0] for row, each in enumerate(members.tolist(), start)
            ]
            labels.append(np.array([str(part) if isinstance(part, int) else part.decode().strip() for part in parts]))
        has_names = any(each.dtype.kind == "U" for each in labels)
        return np.concatenate([each.astype(str) if has_names else each for each in labels])

    def sample_name(self, index: int) -> str:
        """The name that a sample's files share, and its shard."""
        number, row = self._locate(index)
        with contextlib.suppress(OSError, ValueError):  # The error that is being described may be about this shard.
            return f"{(self._table(number, with_keys=True).keys or [])[row]} in {self.shards[number]}"
        return f"number {row} in {self.shards[number]}"

    def fingerprint(self) -> Fingerprint:
        fields = {**self._fields, **dict.fromkeys(self._key_fields, (KEY,))}
        return {
            "shard_count": len(self._shards),
            "members": listing_digest([self._digests]),
            "fields": ", ".join(f"{name}: {';'.join(endings)}" for name, endings in sorted(fields.items())),
            "shards_at_once": self._at_once or "not set",
        }

    def _locate(self, index: int) -> tuple[int, int]:
        index = range(self._starts[-1])[index]
        number = bisect.bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]

    def _parts(self, shard: Shard, members: list[list[int]], index: int) -> list[bytes | int]:
        """The bytes of each member, or its value if the index holds that."""
        read: Callable[[int, int], bytes] = shard.read
        if shard.store is not None and self._blocks is not None:
            read = partial(self._blocks.read, shard, download=self._blocks.pays_for(index))
        stored = [member for member in members if member[0] >= 0]
        start, data = 0, b""
        if len(stored) > 1:
            start, end = min(stored)[0] - HEADER, sum(max(stored)[:2])
            if end - start <= sum(size + _GAP for _, size, _ in stored):
                data = read(start, end - start)
        parts: list[bytes | int] = []
        for offset, size, check in members:
            if offset < 0:
                parts.append(size)
                continue
            own, at = (data, offset - start) if data else (read(offset - HEADER, HEADER + size), HEADER)
            if zlib.crc32(own[at - HEADER : at]) != check:
                raise _changed(shard)
            parts.append(own[at : at + size])
        return parts

    def _summary(self, shard: Shard) -> _Summary:
        index = self._indices.get(shard)
        return _Summary(index.digest, dict(zip(index.endings, np.bincount(index.kinds).tolist(), strict=True)))

    def _index(self, number: int) -> ShardIndex:
        index = self._indices.get(self._shards[number])
        if index.digest != self._digests[number]:
            raise _changed(self._shards[number])
        return index

    def _load_table(self, number: int) -> _Table:
        tables = self._tables
        if self._at_once and len(tables) >= max(4 * self._at_once, 256):
            tables.clear()
        tables[number] = table = self._table(number, with_keys=bool(self._key_fields))
        return table

    def _table(self, number: int, *, with_keys: bool) -> _Table:
        index = self._index(number)
        chosen = [
            [next((end for end in ends if end in kind), "") for ends in self._fields.values()] for kind in index.endings
        ]
        columns = [
            [kind.index(end) if end else -1 for end in ends] for kind, ends in zip(index.endings, chosen, strict=True)
        ]
        kinds = index.kinds
        places = np.array(columns, np.int64).reshape(len(columns), len(self._fields))[kinds]
        lengths = np.array([len(kind) for kind in index.endings], np.int64)[kinds]
        complete = (places >= 0).all(axis=1)
        members = index.members[(places + (np.cumsum(lengths) - lengths)[:, None])[complete]]
        keys = list(itertools.compress(index.keys(), complete)) if with_keys else None
        return _Table(members, kinds[complete], [list(map(decoder, ends)) for ends in chosen], keys)

    def _lacks(self, kind: tuple[str, ...]) -> str:
        """The endings of the first field that a sample with the endings `kind` cannot fill."""
        return next(
            (" or ".join(f".{end}" for end in ends) for ends in self._fields.values() if set(kind).isdisjoint(ends)), ""
        )

    def _incomplete_samples(self, number: int) -> Iterable[tuple[str, str]]:
        index = self._index(number)
        lacks = [self._lacks(kind) for kind in index.endings]
        for key, kind in zip(index.keys(), index.kinds.tolist(), strict=True):
            if lacks[kind]:
                yield (
                    f"{key} in {self.shards[number]}",
                    f"has no {lacks[kind]} part, only .{', .'.join(index.endings[kind][:8])}",
                )

    def _report_incomplete(self, kinds: Mapping[tuple[str, ...], int], *, skip: bool) -> None:
        total = sum(kinds.values())
        name, reason = next(iter(self._incomplete_samples(self._incomplete[0])))
        found = f"{total - len(self)} of {total} samples lack a part: {name} {reason}."
        if not len(self):
            raise ValueError(f"{found} Name parts that they have, as in fields={{'image': 'jpg', 'label': 'cls'}}.")
        if not skip:
            raise ValueError(
                f"{found} Leave such samples out with skip_incomplete=True, or read only the parts that all have, as "
                "in fields={'image': 'jpg'}."
            )
        warnings.warn(f"{found} They are left out, and the reader's `skipped` lists them.", stacklevel=4)


class _Tables(dict[int, _Table]):
    """The tables that one process has loaded. A copy starts empty."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Tables, ()


def _changed(shard: Shard) -> OSError:
    return OSError(f"{shard.name} has changed since it was indexed. Open it again with readers.tar.")


def _with_progress(summaries: Iterator[_Summary], total: int) -> Iterator[_Summary]:
    """Shows a bar once it turns out that this takes long."""
    begin = time.monotonic()
    for done, summary in enumerate(summaries, 1):
        yield summary
        if done < total and time.monotonic() - begin > _SILENT_SECONDS:
            from tqdm import tqdm

            yield from tqdm(summaries, "Indexing shards", total, initial=done, leave=False)
