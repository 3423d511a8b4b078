"""All the generators of a run: the global ones, the device's, and those that the user's objects keep."""

from functools import partial

from restrike.accelerators import Accelerator, CPUAccelerator, GPUAccelerator
from restrike.compat.callbacks import all_callbacks
from restrike.compat.lightning import pl
from restrike.data.errors import warn_resume
from restrike.data.sources import kept_generators, methods, random_state
from restrike.data.sources.parts import Found, Reach, Search, owner_roots
from restrike.state.component import Component
from restrike.state.fit_state import FitState
from restrike.state.schema import Randomness

_FIRST_OWNERS = (".0.module", ".0.datamodule")  # these paths, and ".1" for the loader, are in files


class RNG(Component[Randomness]):
    def state_dict(self) -> Randomness:
        return capture_randomness(self.trainer)

    def load_state_dict(self, state: Randomness) -> None:
        restore_randomness(self.trainer, state)

    def reshard(self, states: list[Randomness]) -> Randomness:
        state = super().reshard(states)
        if self.inherited(states):
            return state
        # A new rank must not repeat the draws of the one that it copies.
        stream = random_state.Stream.branched(state["host"], self.trainer.global_rank)
        return Randomness(host=stream.state, device=None, owned=state["owned"])


class StartHookRNG(Component[dict[str, Randomness]]):
    """The random state before each start hook. A resume calls those hooks again, and they must draw the same."""

    def __init__(self, fit: FitState) -> None:
        super().__init__(fit)
        self._before: dict[str, Randomness] = {}
        self._unsaved = _UnsavedGenerators(self.trainer)

    def record(self, hook: str) -> None:
        self._unsaved.watch()
        self._before[hook] = capture_randomness(self.trainer)

    def rewind(self, hook: str) -> None:
        self._unsaved.watch()
        if hook in self._before:
            restore_randomness(self.trainer, self._before[hook])

    def state_dict(self) -> dict[str, Randomness]:
        self._unsaved.warn_if_used()
        return dict(self._before)

    def load_state_dict(self, state: dict[str, Randomness]) -> None:
        self._before = dict(state)


class _UnsavedGenerators:
    """Those in closures and globals, unless they are in step with one that is saved."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._first: list[tuple[Found, bytes]] | None = None

    def watch(self) -> None:
        """Only the first call counts."""
        if self._first is None:
            search = _search(self._trainer)
            states = [(one, random_state.state_key(one.value)) for one in search.hidden_generators()]
            saved = {random_state.state_key(one.value) for one in search.generators} if states else set()
            self._first = [(one, state) for one, state in states if state not in saved]

    def warn_if_used(self) -> None:
        if used := [one.path for one, state in self._first or () if random_state.state_key(one.value) != state]:
            self._first = []
            warn_resume(
                f"Training draws from a random generator that is not saved: {used[0]}. Unless your code seeds or "
                "restores it, a resume is not bit for bit. Keep it in an attribute of the module or the data."
            )


def capture_randomness(trainer: pl.Trainer) -> Randomness:
    device = _accelerator_of(trainer).get_random_state(trainer.strategy.root_device)
    owned = kept_generators.capture(_search(trainer), _key)
    return Randomness(host=random_state.capture(), device=device, owned=owned)


def restore_randomness(trainer: pl.Trainer, state: Randomness) -> None:
    random_state.restore(state["host"])
    if state["device"] is not None:
        _accelerator_of(trainer).set_random_state(state["device"], trainer.strategy.root_device)
    if state["owned"]:
        kept_generators.restore(partial(_search, trainer), _key, state["owned"])


def _search(trainer: pl.Trainer) -> Search:
    module = trainer.lightning_module
    first = dict(zip(_FIRST_OWNERS, (module, getattr(trainer, "datamodule", None)), strict=True))
    # A search stops at any LightningModule that it is not given, such as a teacher inside this one.
    inner = {name: one for name, one in module.named_modules() if name and isinstance(one, pl.LightningModule)}
    later = {f".{name}": one for name, one in {**inner, **users_callbacks(trainer)}.items()}
    roots = [*owner_roots({**first, ".1": trainer.train_dataloader}, Reach.NEAR), *owner_roots(later, Reach.HELPERS)]
    return Search(*roots, owners=[*first, *later])


def _key(generator: Found) -> str:
    if generator.path in (f"{owner}.{generator.attribute}" for owner in _FIRST_OWNERS):
        return generator.path.removeprefix(".0.")
    return f"{generator.path} {type(generator.value).__module__}"


def users_callbacks(trainer: pl.Trainer) -> dict[str, pl.Callback]:
    """By a name that stays when other kinds of callback are added or taken away."""
    named: dict[str, pl.Callback] = {}
    for callback in all_callbacks(trainer):
        if methods.methods_of(cls := type(callback)):
            number = sum(type(other).__qualname__ == cls.__qualname__ for other in named.values())
            named[f"{cls.__qualname__}#{number}"] = callback
    return named


def _accelerator_of(trainer: pl.Trainer) -> Accelerator:
    """The trainer's accelerator or, if the user passed one of Lightning's, ours for the same device."""
    if isinstance(trainer.accelerator, Accelerator):
        return trainer.accelerator
    return GPUAccelerator() if trainer.strategy.root_device.type == "cuda" else CPUAccelerator()
