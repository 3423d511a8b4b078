"""Recognises data by a listing of its content, so that a moved data set resumes and a changed one is refused.

Fingerprints are kept in checkpoints, so a change to any value computed here makes saved runs refuse their data.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from restrike.data.values import is_tensor

if TYPE_CHECKING:
    import torch

Fingerprint = dict[str, int | str]

# These bound the cost, however large the data is.
_MAX_ROWS = 256
_MAX_VALUES_IN_A_ROW = 1 << 16
_MAX_ENTRIES = 100_000

# When several values differ, the first one listed here is reported.
_CHANGE_MESSAGES = {
    "sampling": "it was read {saved} and is now read {current}",
    "samples": "it had {saved} samples and now has {current}",
    "subset_of": "it was a subset of {saved} samples and is now a subset of {current}",
    "fields": "its fields were {saved} and are now {current}",
    "files": "its file names or labels are different",
    "objects": "it had {saved} annotated objects and now has {current}",
    "annotations": "its boxes or their labels are different",
    "values": "the values in its arrays are different",
    "indices": "it is a subset with different indices (is the split seeded?)",
    "parts": "the data sets that it joins are different, or in another order",
    "shard_count": "it had {saved} shards and now has {current}",
    "members": "the names, sizes or labels in its shards are different, or the shards are in another order",
    "sample_weights": "the weights of its samples are different",
    "balanced_labels": "the labels that it is balanced by are different",
}
_PLAIN_SAMPLING = {"sampling": "without weights"}
# A mix puts this between the name of each of its readers and the keys of that reader's fingerprint.
INNER = " > "


def fingerprint(data: Any) -> Fingerprint:
    """A few plain values that identify a reader or a map-style dataset. No sample is loaded.

    >>> fingerprint(range(3))
    {'samples': 3}
    """
    return {"samples": len(data), **_content(data)}


def describe_change(saved: Mapping[str, int | str], current: Mapping[str, int | str]) -> str | None:
    """A phrase that names what differs between two fingerprints, or None if they match.

    >>> describe_change({"samples": 100}, {"samples": 90})
    'it had 100 samples and now has 90'
    """
    for name in dict.fromkeys(key.partition(INNER)[0] for key in saved if INNER in key):
        if saved.get("sampling") != current.get("sampling") or saved == current:
            break
        if change := describe_change(_inner(saved, name), _inner(current, name)):
            return f"in {name}, {change}"
    if "sampling" in saved or "sampling" in current:
        saved, current = {**_PLAIN_SAMPLING, **saved}, {**_PLAIN_SAMPLING, **current}
    for key in (*_CHANGE_MESSAGES, *saved):
        if key in saved and key in current and saved[key] != current[key]:
            if key in _CHANGE_MESSAGES:
                return _CHANGE_MESSAGES[key].format(saved=saved[key], current=current[key])
            return f"its {key} was {saved[key]!r} and is now {current[key]!r}"
    if saved.keys() != current.keys():
        return f"it is another kind of data, known by {sorted(saved)} before and by {sorted(current)} now"
    return None


def array_fingerprint(fields: "Mapping[str, np.ndarray | torch.Tensor]") -> Fingerprint:
    """For named arrays or tensors of one length: their shapes and types, and a digest of evenly spaced rows."""
    arrays = sorted(fields.items())
    return {
        "fields": ", ".join(f"{name}: {_dtype_name(array)}{list(array.shape[1:])}" for name, array in arrays),
        "values": _digest(
            _row_bytes(array[row : row + 1]) for _, array in arrays for row in _spaced_rows(array, _MAX_ROWS)
        ),
    }


def listing_digest(entries: Iterable[Iterable[object]]) -> str:
    """A digest of entries such as (relative path, label)."""
    return _digest("\0".join(map(str, entry)).encode("utf-8", "surrogatepass") for entry in entries)


def array_digest(*arrays: np.ndarray) -> str:
    """A digest of every value in some numeric arrays."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    return digest.hexdigest()[:32]


def _inner(outer: Mapping[str, int | str], name: str) -> Fingerprint:
    return {key.removeprefix(name + INNER): value for key, value in outer.items() if key.startswith(name + INNER)}


def _content(data: Any) -> Fingerprint:
    # torch's and torchvision's datasets are recognised by their attributes, so that neither has to be imported.
    if callable(getattr(data, "fingerprint", None)):
        return _own_fingerprint(data)
    if _is_subset(data):
        inner = fingerprint(data.dataset)
        indices = listing_digest([[inner.get("indices", "")], _spaced_indices(data.indices)])
        return {**inner, "samples": len(data), "subset_of": inner["samples"], "indices": indices}
    if hasattr(data, "cumulative_sizes") and isinstance(getattr(data, "datasets", None), list | tuple):
        return {"parts": listing_digest(sorted(fingerprint(part).items()) for part in data.datasets)}
    tensors = getattr(data, "tensors", None)
    if isinstance(tensors, list | tuple) and all(_is_dense_array(tensor) for tensor in tensors):
        return array_fingerprint({str(position): tensor for position, tensor in enumerate(tensors)})
    samples, root = getattr(data, "samples", None), getattr(data, "root", None)
    if isinstance(samples, list | tuple) and isinstance(root, str | os.PathLike):
        prefix = os.path.join(root, "")
        return {"files": listing_digest(_relative(samples[i], prefix) for i in _spaced_rows(samples, _MAX_ENTRIES))}
    return {}


def _own_fingerprint(data: Any) -> Fingerprint:
    own = data.fingerprint()
    if not isinstance(own, Mapping) or any(
        type(key) is not str or type(value) not in (int, str) for key, value in own.items()
    ):
        raise TypeError(
            f"{type(data).__name__}.fingerprint() returned {own!r}. "
            "Return a dict from names to plain ints and strings, such as {'version': 3}."
        )
    return dict(own)


def _is_subset(data: object) -> bool:
    indices = getattr(data, "indices", None)
    if not hasattr(getattr(data, "dataset", None), "__len__"):
        return False
    if isinstance(indices, list | tuple | range):
        return all(isinstance(index, Integral) or is_tensor(index) for index in indices[:1])
    return _is_dense_array(indices) and indices.ndim == 1


def _is_dense_array(value: object) -> "TypeGuard[np.ndarray | torch.Tensor]":
    if is_tensor(value):
        return str(value.layout) == "torch.strided" and value.ndim > 0
    return isinstance(value, np.ndarray) and value.ndim > 0


def _spaced_rows(items: Sized, most: int) -> Sequence[int]:
    """Up to `most` evenly spaced places in `items`, the first and the last among them."""
    size = len(items)
    return range(size) if size <= most else [step * (size - 1) // (most - 1) for step in range(most)]


def _spaced_indices(indices: Any) -> list[int]:
    places = _spaced_rows(indices, _MAX_ENTRIES)
    return indices[list(places)].tolist() if _is_dense_array(indices) else [int(indices[place]) for place in places]


def _relative(entry: object, prefix: str) -> list[object]:
    """The parts of one entry of an `ImageFolder`-like listing that are the same wherever the folder is."""
    parts: list[object] = []
    for part in entry if isinstance(entry, list | tuple) else [entry]:
        if isinstance(part, str | os.PathLike):
            path = os.fspath(part).removeprefix(prefix)
            parts.append(os.path.basename(path) if os.path.isabs(path) else path.replace(os.sep, "/"))
        elif isinstance(part, Integral):
            parts.append(int(part))
    return parts


def _dtype_name(array: "np.ndarray | torch.Tensor") -> str:
    return array.dtype.name if isinstance(array, np.ndarray) else str(array.dtype).removeprefix("torch.")


def _row_bytes(row: "np.ndarray | torch.Tensor") -> bytes:
    values = row.reshape(-1)
    values = values[:: len(values) // _MAX_VALUES_IN_A_ROW + 1]
    if not isinstance(values, np.ndarray):
        # NumPy has no type for some of torch's small floats.
        small_float = values.is_floating_point() and values.element_size() < 4
        values = (values.float() if small_float else values).detach().cpu().numpy()
    if values.dtype.hasobject:
        # The bytes of an object array are addresses, and so is much of what `repr` prints.
        return ascii([value for value in values.tolist() if type(value) in (str, bytes, int, float)]).encode()
    return values.astype(values.dtype.newbyteorder("<")).tobytes()


def _digest(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(len(chunk).to_bytes(8, "little") + chunk)
    return digest.hexdigest()[:32]
