"""What the states of Hugging Face `datasets`, litdata and Mosaic streaming leave out, and what makes up for it."""

from typing import Any

from torch.utils.data import DataLoader, Dataset

from restrike.data.sources.dataset_generators import generator_groups
from restrike.data.sources.own_state import STREAM_LIBRARIES, class_names, is_library_stream
from restrike.data.sources.parts import Found, Search, parts_of
from restrike.data.sources.remembering import users_code_remembers
from restrike.data.sources.torch_compat import iterates_as_torch_does

_HUGGING_FACE = "datasets.iterable_dataset.IterableDataset"


def library_streams(root: object) -> dict[str, Any]:
    """The libraries' data sets and loaders that `root` is made of, by path."""
    owners = {part.path: part.owner for part in parts_of(root)}
    return {
        path: owner
        for path, owner in owners.items()
        if is_library_stream(owner) and (isinstance(owner, Dataset | DataLoader) or hasattr(owner, "set_epoch"))
    }


def state_loss(loader: object) -> str | None:
    """What the own state of a loader with a library's stream in it may leave out, in words. None if nothing."""
    datasets = [one for one in library_streams(loader).values() if not isinstance(one, DataLoader)]
    if not (
        isinstance(loader, DataLoader)
        and (iterates_as_torch_does(loader) or _iterates_as_library_does(loader))
        and _iterates_as_library_does(loader.dataset)
    ):
        return "what is buffered between it and the stream inside it"
    if len(datasets) > 1:
        return "how its streams were mixed"
    if generator_groups(loader.dataset):
        return "its shuffle buffer, or what its generators have drawn"
    if loader.num_workers and loader.persistent_workers:
        return "what its workers remember"
    if (loader.num_workers or reads_again(loader)) and users_code_remembers([loader.dataset, loader.collate_fn]):
        return "what its transforms keep from one sample to the next"
    return None


def reads_again(root: object) -> bool:
    """Hugging Face reaches a saved position by running its generators and maps again from an earlier one."""
    return any(_HUGGING_FACE in class_names(stream) for stream in library_streams(root).values())


def has_detshuffle(root: object) -> bool:
    return any("webdataset.filters.detshuffle" in class_names(part.owner) for part in Search(Found(root, "")).parts)


def forget_loaded_state(root: object) -> None:
    """Make the next pass begin at its first sample. The libraries would begin it where a loaded state says."""
    for stream in library_streams(root).values():
        names = class_names(stream)
        if _HUGGING_FACE in names:
            stream.load_state_dict({})
        elif "litdata.streaming.dataloader.StreamingDataLoader" in names:
            stream.restore = False
        elif any(name.startswith("litdata.") for name in names):
            stream.reset_state_dict()


def shared_epochs(root: object) -> dict[str, int]:
    """Mosaic's data sets count their passes in shared memory, and not in an attribute."""
    return {path: dataset.next_epoch for path, dataset in _mosaic_datasets(root).items()}


def set_shared_epochs(root: object, epochs: dict[str, int]) -> None:
    for path, dataset in _mosaic_datasets(root).items():
        if path in epochs:
            dataset.next_epoch = epochs[path]


def _mosaic_datasets(root: object) -> dict[str, Any]:
    name = "streaming.base.dataset.StreamingDataset"
    return {path: stream for path, stream in library_streams(root).items() if name in class_names(stream)}


def _iterates_as_library_does(thing: object) -> bool:
    return str(getattr(getattr(thing, "__iter__", None), "__module__", "")).startswith(STREAM_LIBRARIES)
