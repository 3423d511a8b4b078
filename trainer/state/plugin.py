"""The training-type plugin's own state."""

from typing import TypedDict

from restrike.compat import cuda
from restrike.compat.lightning import pl, takes_dataloader_iter
from restrike.compat.plugins import comm_hook_states
from restrike.data.errors import warn_resume
from restrike.plugins import DDPPlugin, TrainingTypePlugin
from restrike.plugins.comm_hooks import has_state
from restrike.plugins.fsdp.sharded import ShardedPlugin
from restrike.plugins.stock import InPlaceOfStock
from restrike.state.component import Component

_BASES: tuple[type[InPlaceOfStock], ...] = (DDPPlugin, ShardedPlugin)


class SavedPlugin(TypedDict):
    kind: str
    state: dict[str, object]


class PluginState(Component[SavedPlugin]):
    def state_dict(self) -> SavedPlugin:
        plugin = self.trainer.strategy
        state = plugin.state_dict() if isinstance(plugin, TrainingTypePlugin) else {}
        return SavedPlugin(kind=_kind(plugin), state=state)

    def before_loading(self, state: SavedPlugin) -> None:
        assert self.fit.checkpoint is not None
        if isinstance(plugin := self.trainer.strategy, InPlaceOfStock):
            continues = plugin.is_stock_run(state["kind"], state["state"]) and bool(self.fit.checkpoint.resume_data)
            plugin.before_resume(state["state"], continues_stock_run=continues)

    def load_state_dict(self, state: SavedPlugin) -> None:
        assert self.fit.checkpoint is not None
        plugin, path = self.trainer.strategy, self.fit.checkpoint.path
        is_automatic = self.trainer.lightning_module.automatic_optimization  # else each backward pass usually reduces
        if isinstance(plugin, DDPPlugin) and "sync" not in state["state"] and is_automatic:
            plugin.expect_gradients(None)
        if not state["state"]:
            return
        if isinstance(plugin, TrainingTypePlugin) and state["kind"] == _kind(plugin):
            return plugin.load_state_dict(state["state"])
        for base in _BASES:
            if base.has_saved(state["kind"], state["state"]):
                if isinstance(plugin, base):  # otherwise it is dropped, since it only describes those ranks
                    base.load_state_dict(plugin, state["state"])
                return
        warn_resume(f"{path} holds the state of a {state['kind']}, which a {type(plugin).__name__} cannot use.")

    def warn_if_inexact(self, state: SavedPlugin) -> None:
        self._warn_of_comm_hooks(state["state"])
        trainer, module = self.trainer, self.trainer.lightning_module
        if trainer.world_size > 2 and getattr(trainer.strategy.model, "static_graph", False) is True:
            warn_resume(
                "With static_graph=True, DDP sums gradients in another order in its first steps, so from three ranks "
                "up this resume may round differently from the unbroken run. Leave the flag out for an exact one."
            )
        layers = cuda.cudnn_dropout_layers(module, trainer.strategy.root_device)
        if layers and (takes_dataloader_iter(module.training_step) or not cuda.wants_determinism()):
            warn_resume(
                f"cuDNN keeps the state of the dropout in {layers} where it cannot be saved, so this resume is not bit "
                "for bit. With Trainer(deterministic=True) it is seeded for each batch that `training_step` is given."
            )

    def _warn_of_comm_hooks(self, saved: dict[str, object]) -> None:
        plugin = self.trainer.strategy
        saver = plugin.hook_state if isinstance(plugin, DDPPlugin) else None
        restored = (
            saver.owner if saver and "comm_state" in saved and saved["ranks"] == self.trainer.world_size else None
        )
        for hook_state in comm_hook_states(plugin.model):
            if has_state(hook_state) and hook_state is not restored:
                warn_resume(
                    f"The {type(hook_state).__name__} of DDP's communication hook starts afresh. It is restored only "
                    "if both runs pass it as DDPPlugin(ddp_comm_state=...) on the same number of ranks, and use "
                    "neither static_graph nor local SGD."
                )

    @classmethod
    def describe(cls, state: SavedPlugin) -> dict[str, str]:
        return {"plugin": state["kind"]}


def _kind(plugin: pl.strategies.Strategy) -> str:
    """A class that adds no state, such as Ray's, names its base in `saved_as`. A subclass of it may add some."""
    return str(vars(type(plugin)).get("saved_as", type(plugin).__name__))
