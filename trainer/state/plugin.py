"""The training-type plugin's own state."""

from typing import TypedDict

from restrike.data.errors import warn_resume
from restrike.plugins import DDPPlugin, TrainingTypePlugin
from restrike.state.component import Component


class SavedPlugin(TypedDict):
    kind: str
    state: dict[str, object]


class PluginState(Component[SavedPlugin]):
    def state_dict(self) -> SavedPlugin:
        plugin = self.trainer.strategy
        state = plugin.state_dict() if isinstance(plugin, TrainingTypePlugin) else {}
        return SavedPlugin(kind=type(plugin).__name__, state=state)

    def load_state_dict(self, state: SavedPlugin) -> None:
        assert self.fit.checkpoint is not None
        plugin, path = self.trainer.strategy, self.fit.checkpoint.path
        if not state["state"]:
            return
        if isinstance(plugin, TrainingTypePlugin) and state["kind"] == type(plugin).__name__:
            plugin.load_state_dict(state["state"])
        elif state["kind"] != DDPPlugin.__name__:  # its state is the other ranks' buffers, which one device lacks
            warn_resume(f"{path} holds the state of a {state['kind']}, which a {type(plugin).__name__} cannot use.")

    @classmethod
    def describe(cls, state: SavedPlugin) -> dict[str, str]:
        return {"plugin": state["kind"]}
