"""What the sources assume about the insides of torch's and torchdata's loaders, their private names included."""

import copy
import queue
from typing import TypeGuard, TypeVar

from torch.utils.data import DataLoader

Stock = TypeVar("Stock")
TorchLoader = DataLoader[object]
# Where a loader keeps the iterator that owns its persistent workers. torchdata keeps every iterator there.
LIVE_ITERATOR = "_iterator"
# Where the state of a torchdata loader with no workers has its data set's.
DATASET_STATE = "dataset_state"
# Raised while a worker takes a task from its queue, this makes it wait for the next one.
NO_TASK = queue.Empty


def is_torchdata(value: object) -> bool:
    return type(value).__module__.startswith("torchdata.stateful_dataloader")


def is_stock(sampler: object, stock: type[Stock]) -> TypeGuard[Stock]:
    """Whether it is torch's class `stock` or torchdata's version of it, and not a user's subclass."""
    return type(sampler) is stock or (is_torchdata(sampler) and type(sampler).__name__ == stock.__name__)


def iterates_as_torch_does(loader: object) -> TypeGuard[TorchLoader]:
    """False for a subclass with its own `__iter__`, whose batches need not match the sampler's one to one."""
    return isinstance(loader, DataLoader) and (type(loader).__iter__ is DataLoader.__iter__ or is_torchdata(loader))


def index_slot(loader: TorchLoader) -> str:
    """The attribute from which the loader takes the index, or the indices, of each batch."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def with_batches(loader: TorchLoader, batches: object, **attributes: object) -> TorchLoader:
    """A shallow copy that takes its indices from `batches` and starts workers of its own."""
    loader = copy.copy(loader)
    vars(loader).update({index_slot(loader): batches, LIVE_ITERATOR: None}, **attributes)  # `setattr` would refuse
    return loader


def has_loaded_state(loader: TorchLoader) -> bool:
    """Whether a torchdata loader's next `iter` goes on from a state."""
    return vars(loader)["next_iter_state"] is not None


def drop_loaded_state(loader: TorchLoader) -> None:
    """Make a torchdata loader's next `iter` start a new pass."""
    vars(loader).update(next_iter_state=None, _initial_iter_for_state_dict=False)


def is_dataset_exhausted(iterator: object) -> bool:
    """Whether an iterator with no workers has run its iterable data set to the end, as a short last batch does."""
    return getattr(getattr(iterator, "_dataset_fetcher", None), "ended", False)


def live_iterator(loader: TorchLoader) -> object:
    return getattr(loader, LIVE_ITERATOR, None)


def task_queues(iterator: object) -> list["queue.Queue[object]"]:
    """The queue from which each of the iterator's workers takes its tasks. Empty unless they are all running."""
    workers = [] if getattr(iterator, "_shutdown", True) else getattr(iterator, "_workers", [])
    queues = getattr(iterator, "_index_queues", [])
    are_processes = all(hasattr(worker, "pid") for worker in workers)
    return queues if workers and are_processes and all(worker.is_alive() for worker in workers) else []


def stop_workers(loader: TorchLoader) -> None:
    iterator, loader._iterator = live_iterator(loader), None
    stop_iterator(iterator)


def stop_iterator(iterator: object) -> None:
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()
