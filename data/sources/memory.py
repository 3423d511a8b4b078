"""What a stream carries from one pass to the next outside the attributes of this process."""

from collections.abc import Callable, Iterator
from typing import TypedDict

from torch.utils.data import DataLoader

from restrike.data.errors import warn_resume
from restrike.data.sources import libraries, random_state, worker_copies
from restrike.data.sources.attributes import Attributes, AttributeState
from restrike.data.sources.parts import is_map_style, parts_of
from restrike.data.sources.replay import PassOrigin
from restrike.data.sources.torch_compat import live_iterator
from restrike.data.sources.worker_copies import WorkerCopy


class MemoryState(TypedDict):
    epochs: dict[str, int]  # of data sets that count them in shared memory
    first_pass: PassOrigin | None  # of the pass that started the persistent workers
    copies: dict[str, list[WorkerCopy] | None]  # by the path of their loader; None if they did not answer


class Memory:
    """The state of persistent workers, and counters in shared memory. It can be read only between passes."""

    def __init__(
        self,
        loader: object,
        name: str,
        attributes: Attributes,
        open_pass: Callable[[], Iterator[object]],
        iterator_of: Callable[[DataLoader[object]], object] = live_iterator,
    ) -> None:
        self._loader, self._name, self._attributes = loader, name, attributes
        self._open_pass, self._iterator_of = open_pass, iterator_of
        self._first_pass: PassOrigin | None = None
        self._copies: dict[str, list[WorkerCopy] | None] | None = None
        self._persistent = {
            part.path: part.owner
            for part in parts_of(loader)
            if isinstance(part.owner, DataLoader) and part.owner.persistent_workers and not is_map_style(part.owner)
        }

    def begin_pass(self) -> MemoryState:
        """Returns the state before the pass."""
        if self._persistent and not (self._first_pass and self._iterators()):
            self._first_pass = {"random": random_state.capture(), "attributes": self._attributes.capture()}
        state, self._copies = self.capture(), None
        return state

    def capture(self) -> MemoryState:
        if self._copies is None:
            self._copies = {path: worker_copies.read_copies(each) for path, each in self._iterators().items()}
        return {"epochs": libraries.shared_epochs(self._loader), "first_pass": self._first_pass, "copies": self._copies}

    def restore(self, state: MemoryState, attributes: AttributeState, *, inside_pass: bool = False) -> None:
        """Also leaves the loader with `attributes`. With `inside_pass`, `begin_pass` does not come next."""
        self._first_pass, self._copies = state["first_pass"], state["copies"]
        if self._copies and self._first_pass:
            # Workers keep the data set and the seed that they started with, so start them as the saved run did.
            self._attributes.restore(self._first_pass["attributes"])
            with random_state.Stream(self._first_pass["random"]):
                next(self._open_pass(), None)
            iterators = self._iterators()
            written = [
                copies is not None and worker_copies.write_copies(iterators.get(path), copies)
                for path, copies in self._copies.items()
            ]
            if not all(written):
                warn_of_persistent_workers(self._name)
        libraries.set_shared_epochs(self._loader, state["epochs"])
        self._attributes.restore(attributes)
        libraries.forget_loaded_state(self._loader)
        if inside_pass:
            self._copies = None

    def forget_loaded_state(self) -> None:
        libraries.forget_loaded_state(self._loader)
        for iterator in self._iterators().values():
            worker_copies.forget_loaded_copies(iterator)

    def _iterators(self) -> dict[str, object]:
        iterators = {path: self._iterator_of(loader) for path, loader in self._persistent.items()}
        return {path: iterator for path, iterator in iterators.items() if iterator is not None}


def warn_of_persistent_workers(name: str) -> None:
    warn_resume(f"{name} has persistent workers: what their copies of the data set remember is not restored.")
