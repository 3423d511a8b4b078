"""Turns any value into named texts that are the same in every process: no addresses, and no order of a set."""

import argparse
import dataclasses
import datetime
import enum
import functools
import inspect
import itertools
import os
import re
import time
import types
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from numbers import Number

import numpy as np
import torch
from torch.utils.data import Dataset

from restrike.compat.fsdp import class_before_sharding
from restrike.compat.lightning import pl
from restrike.data.fingerprint import listing_digest
from restrike.plugins.tensors import is_sharded

Texts = dict[str, str]  # by dotted name

# These bound the cost, however large the value is.
_MAX_DEPTH = 6
_MAX_MEMBERS = 256  # a longer collection is known by its length and a digest
_MAX_SAMPLED = 256  # the evenly spaced members that such a digest covers
_MAX_NAMES = 10_000
_MAX_TEXT = 200

_SCALARS = (str, bytes, Number, np.generic, type(None), os.PathLike, enum.Enum, torch.dtype, torch.device)
_PRINTABLE = (datetime.date, datetime.time, datetime.timedelta, uuid.UUID, range)
# What a scheduler works out from the learning rate, or counts.
_SCHEDULER_STATE = ("optimizer", "base_lrs", "last_lr", "last_epoch", "step_count")

# Where and how a job runs, and for how long. None of these makes it another experiment.
_INCIDENTAL_NAME = re.compile(
    r"""(?:.*_)?(?:(?P<place>dirs?|directory|dirpath|folder|paths?|root|files?|filename|url|uri)|ckpt|checkpoint
        |timestamp|stamp|datetime|date|time|started|created|now|host|hostname|pid|port|uuid|workers|threads|rank_id)
    |(?:.*_)?(?:job|run|slurm|wandb|process|node)_?(?:id|name)|(?:started|created|launched|submitted)_\w+|resume\w*
    |(?:local_|global_|node_)rank|world_size|num_replicas|(?:num_|n_)?(?:devices?|gpus?|nodes)|accelerator|strategy
    |(?:max_|num_|n_)?epochs|max_steps|pin_memory\w*|prefetch\w*|verbose|foreach|fused|capturable
    |(?:stop|kill|die|crash|fail|interrupt|preempt)(?:_at|_after)?(?:_step|_batch|_epoch)?s?
    |(?:slurm_|torchelastic_)?(?:restart|requeue)_count|attempt|timeout|worker_init_fn|multiprocessing_context""",
    re.VERBOSE | re.IGNORECASE,
)
_INCIDENTAL_TEXT = re.compile(
    r"""[/\\] | ^Path\( | \w\.[A-Za-z]\w{0,6}'$              # a path, or a file's name
    | (?<![\d.])20\d\d\D?[01]\d\D?[0-3]\d | \d:\d\d           # a date, or a time of day
    | (?<![\d.])\d\d?[-_.]\d\d?[-_.](?:20)?\d\d(?!\d) | \d{4,6}[-_T]\d{4,6} | [A-Z][a-z]{2}[-_ ]?\d\d[-_ ]\d\d
    | (?<![\w.])(?=[\da-f]*[a-f])(?=[\da-f]*\d)[\da-f]{8,}(?![\w.])  # a random id""",
    re.VERBOSE,
)
# Checkpoints get published, and a new token makes no other run.
_SECRET_NAME = re.compile(
    r"(?:^|[._-])(?:(?:api|access|secret|private|account)_?key(?:_id)?|token|secrets?|passw(?:or)?d|credentials?|auth"
    r"|authorization|headers|storage_options|connection_string)(?:\.|$)",
    re.IGNORECASE,
)
_SECRET_IN_URL = re.compile(r"(\w://)(?:[^/\s]*@)?([^?\s']*)(?:\?[^\s']*)?")  # the login, and the query
_EARLIEST_CLOCK = 1.6e9  # 2020, in the seconds of `time.time()`


def texts_of(name: str, value: object, *, depth: int = _MAX_DEPTH) -> Texts:
    """A text for the value, and for each of its members and settings.

    >>> texts_of("config", {"lr": 0.1, "net": torch.nn.Dropout(0.5)})
    {'config.lr': '0.1', 'config.net': 'Dropout', 'config.net.p': '0.5', 'config.net.inplace': 'False'}
    """
    return dict(itertools.islice(_walk(name, value, depth, {}), _MAX_NAMES))


def arguments_of(owner: object) -> dict[str, object]:
    """The attributes that are named after an argument of the constructor. Any other may be a counter or a cache."""
    kind: type = type(owner)
    names = _argument_names(kind)
    return {name: value for name, value in _attributes(owner).items() if name in names}


@functools.lru_cache(maxsize=_MAX_NAMES)
def is_incidental(name: str, text: str) -> bool:
    """Whether this is a path, a time, an id or the like, which may differ each time that one job is started."""
    last = re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2]  # the members of a list go by its name
    by_name = _INCIDENTAL_NAME.fullmatch(last)
    if by_name and by_name["place"] and re.fullmatch(r"[\d.]{1,6}", text):  # such as `drop_path` or `num_files`
        return False
    if by_name or ".worker_init_fn." in name or _INCIDENTAL_TEXT.search(text):
        return True
    clocks = (float(number[:10]) for number in re.findall(r"(?<![\d.])\d{10}(?:\d{3}){0,3}(?!\d)", text))
    if any(_EARLIEST_CLOCK < clock < time.time() + 10**7 for clock in clocks):
        return True
    return text.startswith("'") and os.path.exists(text[1:-1])


def _walk(name: str, value: object, depth: int, seen: dict[int, object]) -> Iterator[tuple[str, str]]:
    try:
        text, members = _parts(value, wide=".hparams" in f".{name}")
    except Exception:  # the user's object may refuse any access, and that must not stop a run
        text, members = type(value).__name__, {}
    if text is not None:
        if text.startswith(("'", '"', "b'", "[")) and _SECRET_NAME.search(name):
            return
        text = _SECRET_IN_URL.sub(r"\1\2", text) if "://" in text else text
        yield name, text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}... {_digest([text])}"
        if id(value) in seen:
            return
        seen[id(value)] = value
    for key, member in members.items() if depth else ():
        yield from _walk(f"{name}.{key}", member, depth - 1, seen)


def _parts(value: object, *, wide: bool) -> tuple[str | None, Mapping[object, object] | Mapping[str, object]]:
    """The value's own text, and its members. A container has only members."""
    if (text := _plain_text(value)) is not None:
        return text, {}
    if isinstance(value, Mapping):
        if len(value) > _MAX_MEMBERS:
            return f"{len(value)} items", {}
        return None, {key if isinstance(key, str) else _brief(key): _member(value, key) for key in value}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return None, vars(value)
    if _is_collection(value):
        assert isinstance(value, Collection)
        return _collection_parts(value)
    if isinstance(value, functools.partial):
        return _brief(value.func), {**{str(n): one for n, one in enumerate(value.args)}, **value.keywords}
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return value.__name__, {key: one.cell_contents for key, one in cells if type(one.cell_contents) in (int, float)}
    return _brief(value), _settings(value, wide=wide)


def _settings(owner: object, *, wide: bool) -> Mapping[str, object]:
    if isinstance(owner, type | types.ModuleType | pl.LightningModule | pl.LightningDataModule | pl.Trainer):
        return {}
    if isinstance(getattr(owner, "__dict__", {}).get("optimizer"), torch.optim.Optimizer):  # a scheduler
        return {name: value for name, value in _attributes(owner).items() if name not in _SCHEDULER_STATE}
    if _is_dataset(owner):  # its samples, under whatever name
        samples = {name: value for name, value in _attributes(owner).items() if _holds_samples(name, value)}
        return {**arguments_of(owner), **samples}
    if dataclasses.is_dataclass(owner):
        return {field.name: getattr(owner, field.name) for field in dataclasses.fields(owner) if field.init}
    public = {name: value for name, value in getattr(owner, "__dict__", {}).items() if not name.startswith("_")}
    kind: type = type(owner)
    is_config = wide and not isinstance(owner, torch.nn.Module) and "**" in _argument_names(kind)
    return public if is_config else arguments_of(owner)


def _plain_text(value: object) -> str | None:
    if isinstance(value, np.ndarray | torch.Tensor):
        return _array_text(value)
    if isinstance(value, _PRINTABLE):
        return str(value)
    if isinstance(value, os.PathLike):
        return f"Path({os.fspath(value)!r})"
    if isinstance(value, _SCALARS):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if hasattr(type(value), "iloc"):  # a table or a column of pandas
        return _array_text(value.iloc[_spaced(len(value))].to_numpy())  # type: ignore[attr-defined, arg-type]
    return None


def _array_text(array: np.ndarray | torch.Tensor) -> str:
    shape = list(array.shape)
    if isinstance(array, torch.nn.Parameter):  # which the checkpoint replaces
        return f"Parameter{shape}"
    if is_sharded(array):  # reading it needs every rank
        return f"DTensor{shape}"
    if (size := int(np.prod(shape))) <= 8 and array.dtype != object:
        return repr(array.tolist())
    values = array[np.unravel_index(_spaced(size), shape)].tolist()
    return f"{shape} values {_digest(values)}"


def _collection_parts(values: Collection[object]) -> tuple[str | None, dict[object, object]]:
    if len(values) > _MAX_MEMBERS and not isinstance(values, Sequence):
        return f"{len(values)} items", {}
    members = values if isinstance(values, Sequence) else sorted(values, key=_brief)
    sampled = [members[place] for place in _spaced(len(members))]
    if len(members) <= _MAX_MEMBERS and not all(isinstance(member, _SCALARS) for member in sampled):
        if len(members) <= 32:
            return None, dict(enumerate(members))
    elif len(members) <= 16:
        return f"[{', '.join(map(_brief, members))}]", {}
    return f"{len(members)} items {_digest(sampled)}", {}


def _digest(values: Sequence[object]) -> str:
    def parts(value: object) -> list[object]:
        if isinstance(value, dict):
            value = [value[key] for key in sorted(itertools.islice(value, _MAX_MEMBERS), key=_brief)]
        return [_field(one) for one in (value[:8] if isinstance(value, list | tuple) else [value])]

    return f"#x{listing_digest(map(parts, values))[:8]}"  # the x keeps it from looking like a random id


def _field(value: object) -> object:
    """What stands for one field of a sample."""
    if isinstance(value, str | os.PathLike):  # a list of files is the same wherever their folder is
        return os.path.basename(value)
    is_dense = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
    if isinstance(value, np.ndarray | torch.Tensor) and (is_dense or type(value) is np.ndarray):
        middle = value[tuple(size // 2 for size in value.shape)].item() if all(value.shape) else None
        return list(value.shape), _field(middle)
    if isinstance(value, list | tuple):
        return len(value), [one for one in value[:8] if isinstance(one, Number)]
    return value if isinstance(value, Number) else type(value).__name__


def _brief(value: object) -> str:
    is_named = isinstance(value, type) or inspect.isroutine(value)
    return _plain_text(value) or getattr(value if is_named else class_before_sharding(value), "__name__", "")


def _member(mapping: Mapping[object, object], key: object) -> object:
    """OmegaConf raises for a value that is missing, or that refers to one which is."""
    try:
        return mapping[key]
    except Exception:
        return "???"


def _is_collection(value: object) -> bool:
    """A data set may be a Sequence too, and reading it would load samples."""
    return isinstance(value, list | tuple | Set) or type(value).__name__ == "ListConfig"


def _is_dataset(value: object) -> bool:
    """A DataLoader asks for no base class."""
    is_indexed = hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")
    return isinstance(value, Dataset) or (is_indexed and not isinstance(value, (*_SCALARS, Mapping, torch.nn.Module)))


def _holds_samples(name: str, value: object) -> bool:
    if "cache" in name or (isinstance(value, list) and any(value[place] is None for place in _spaced(len(value)))):
        return False  # it is filled as samples are read, which may have begun before `fit`
    if isinstance(value, dict):  # columns by their names. With other keys it is likely a cache.
        return 0 < len(value) <= 32 and all(isinstance(key, str) and _is_column(one) for key, one in value.items())
    return _is_column(value) or isinstance(value, Dataset | Set)


def _is_column(value: object) -> bool:
    return isinstance(value, list | tuple | np.ndarray | torch.Tensor) or hasattr(type(value), "iloc")


def _attributes(owner: object) -> dict[str, object]:
    return {name.lstrip("_"): value for name, value in getattr(owner, "__dict__", {}).items()}


@functools.lru_cache(maxsize=256)
def _argument_names(kind: type) -> set[str]:
    """Those of all its base classes too. "**" stands for any keyword."""
    constructors = [vars(base)["__init__"] for base in kind.__mro__ if inspect.isfunction(vars(base).get("__init__"))]
    parameters = [one for init in constructors for one in inspect.signature(init).parameters.values()]
    return {"**" if one.kind is one.VAR_KEYWORD else one.name for one in parameters}


def _spaced(size: int) -> list[int]:
    return np.linspace(0, size - 1, min(size, _MAX_SAMPLED), dtype=np.int64).tolist()
