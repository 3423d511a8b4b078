"""The components that save random state."""

from restrike.data.sources import random_state
from restrike.state import randomness
from restrike.state.component import Component
from restrike.state.fit_state import FitState
from restrike.state.randomness import GlobalState, Randomness


class GlobalRNG(Component[GlobalState]):
    """Python's, NumPy's and torch's global generators, and the device's."""

    def state_dict(self) -> GlobalState:
        return randomness.capture_global(self.trainer)

    def load_state_dict(self, state: GlobalState) -> None:
        randomness.restore_global(self.trainer, state)

    def reshard(self, states: list[GlobalState]) -> GlobalState:
        state = super().reshard(states)
        if self.inherited(states):
            return state
        # A new rank must not repeat the draws of the one that it copies.
        return GlobalState(
            host=random_state.Stream.branched(state["host"], self.trainer.global_rank).state, device=None
        )


class OwnedGenerators(Component[dict[str, object]]):
    """Generator objects in the module, the data module and the training loader."""

    def state_dict(self) -> dict[str, object]:
        return randomness.capture_owned(self.trainer)

    def load_state_dict(self, state: dict[str, object]) -> None:
        randomness.restore_owned(self.trainer, state)


class StartHookRNG(Component[dict[str, Randomness]]):
    """The random state before each start hook. A resume calls those hooks again, and they must draw the same."""

    def __init__(self, fit: FitState) -> None:
        super().__init__(fit)
        self._before: dict[str, Randomness] = {}

    def record(self, hook: str) -> None:
        self._before[hook] = randomness.capture_randomness(self.trainer)

    def rewind(self, hook: str) -> None:
        if hook in self._before:
            randomness.restore_randomness(self.trainer, self._before[hook])

    def state_dict(self) -> dict[str, Randomness]:
        return dict(self._before)

    def load_state_dict(self, state: dict[str, Randomness]) -> None:
        self._before = dict(state)
