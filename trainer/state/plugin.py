"""The training-type plugin's own state."""

from typing import TypedDict

from restrike.compat import cuda
from restrike.compat.lightning import pl, takes_dataloader_iter
from restrike.compat.plugins import comm_hook_states
from restrike.data.errors import warn_resume
from restrike.plugins import DDPPlugin, TrainingTypePlugin
from restrike.plugins.comm_hooks import has_state
from restrike.plugins.fsdp.model_parallel import ModelParallelPlugin
from restrike.plugins.fsdp.sharded import ShardedPlugin
from restrike.plugins.stock_ddp import Adopted
from restrike.state.component import Component

_STOCK_DDP = ("DDPStrategy", "RayDDPStrategy")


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
        if isinstance(plugin := self.trainer.strategy, DDPPlugin):
            # Earlier versions left a stock strategy as it was, and so it had no state.
            was_stock = state["kind"] in (*_STOCK_DDP, isinstance(plugin, Adopted) and type(plugin).__name__)
            continues = (was_stock and not state["state"]) or "continues_stock_run" in state["state"]
            plugin.before_resume(
                state["state"], continues_stock_run=continues and bool(self.fit.checkpoint.resume_data)
            )
        elif isinstance(plugin, ModelParallelPlugin) and self.fit.checkpoint.resume_data:
            was_stock = state["kind"] in {"ModelParallelStrategy", type(plugin).__name__} - {_kind(plugin)}
            plugin.continues_stock_run = was_stock or "continues_stock_run" in state["state"]

    def load_state_dict(self, state: SavedPlugin) -> None:
        assert self.fit.checkpoint is not None
        plugin, path = self.trainer.strategy, self.fit.checkpoint.path
        is_automatic = self.trainer.lightning_module.automatic_optimization  # else each backward pass usually reduces
        if isinstance(plugin, DDPPlugin) and "sync" not in state["state"] and is_automatic:
            plugin.expect_gradients(None)
        if not state["state"]:
            return
        if isinstance(plugin, TrainingTypePlugin) and state["kind"] == _kind(plugin):
            plugin.load_state_dict(state["state"])
        elif isinstance(plugin, DDPPlugin) and state["kind"] == DDPPlugin.__name__:  # now a subclass
            DDPPlugin.load_state_dict(plugin, state["state"])
        elif state["state"].keys() == {"ranks", "buffers"}:  # of any sharding plugin
            if isinstance(plugin, ShardedPlugin):
                ShardedPlugin.load_state_dict(plugin, state["state"])
        elif state["kind"] != DDPPlugin.__name__:  # its state is the other ranks' buffers, which one device lacks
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
    if isinstance(plugin, ModelParallelPlugin):
        return ModelParallelPlugin.__name__
    if isinstance(plugin, Adopted):
        return DDPPlugin.__name__
    # Ray's plugins add no state, so their checkpoints go on outside Ray too. A subclass may add some.
    return str(vars(type(plugin)).get("saved_as", type(plugin).__name__))
