"""What every plugin does whose parameters are DTensors: saving, loading, and evaluating unequal numbers of batches."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from restrike.compat.buffers import non_persistent_buffers
from restrike.compat.fsdp import holds_unreduced_gradients, is_fsdp_module, name_before_compiling
from restrike.compat.host_groups import host_channel, host_group
from restrike.compat.lightning import pl
from restrike.compat.ranks import Group
from restrike.plugins.fsdp import copies, gradients, replaced
from restrike.plugins.fsdp.lockstep import Lockstep
from restrike.plugins.fsdp.unused import checking_use
from restrike.plugins.stock import STOCK_RUN, InPlaceOfStock
from restrike.plugins.tensors import gathered, is_sharded, laid_out_as, of_rank_zero
from restrike.plugins.training_type import StateDict

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

    from restrike.compat.fsdp import Unit

#: The first torch whose `fully_shard` can leave parameters out, and that divides a tensor without communication.
OLDEST_TORCH = "2.7"


def has_new_torch() -> bool:
    return bool(torch.__version__ >= OLDEST_TORCH)  # torch's own class of string, which compares as a version


class _Store(Protocol):
    mesh: "DeviceMesh | None"
    group: Group


class ShardedPlugin(InPlaceOfStock):
    world_size: int
    shards_parameters = True
    #: Whether the Trainer gives it a store of folders. Otherwise rank 0 gathers each checkpoint and writes one file.
    saves_shards: bool
    #: Set by the Trainer, if `checkpoint_io` is a store to which every rank writes its own parts.
    store: _Store | None = None

    _units: tuple["Unit", ...] = ()
    _shards: Mapping[str, "DTensor"] = {}  # during a step, `parameters()` may give gathered copies
    _hand_on: Callable[[], None] | None = None

    def prepare_store(self, mesh: "DeviceMesh") -> None:
        """Once the ranks are connected."""
        if self.store is not None:
            self.store.mesh, self.store.group = mesh, host_group(self)

    def note_parameters(self) -> None:
        """Before they may be sharded."""
        assert self.lightning_module is not None
        self.hand_on_to_shards()
        self._hand_on = replaced.before_sharding(self.lightning_module)

    def hand_on_to_shards(self) -> None:
        """After that, and before `configure_optimizers` reads the parameters' attributes."""
        if self._hand_on is not None:
            self._hand_on()
        self._hand_on = None

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        self.hand_on_to_shards()
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            replaced.point_at_shards(optimizer)
            # A copy that was gathered before the update is stale. A wrapper of an optimizer may take no hooks.
            with suppress(AttributeError):
                optimizer.register_step_post_hook(lambda *_: self._reshard())

    def _reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def adapt_to_shards(self, trainer: pl.Trainer, outermost: nn.Module) -> None:
        """Once the module is sharded, and the optimizers are made."""
        self._units = tuple(filter(is_fsdp_module, outermost.modules()))
        self.hand_on_to_shards()
        copies.follow_shards(outermost, self._units)
        copies.mend_dtensors()
        self._shards = {name: one for name, one in trainer.lightning_module.named_parameters() if is_sharded(one)}
        if self._units and self.optimizers and self.world_size > 1 and self.root_device.type == "cpu":
            gradients.ensure_averaging_on_cpus(self._units)
        gradients.adapt_precision(self.precision_plugin)
        for optimizer in self.optimizers:
            gradients.adapt_optimizer(optimizer)
        # FSDP keeps the tensors that it gathers into, and cannot reuse those that were made in inference mode.
        for loop in (
            trainer.fit_loop.epoch_loop.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
            trainer.predict_loop,
        ):
            loop.inference_mode = False

    def backward(
        self, closure_loss: torch.Tensor, optimizer: Optimizer | None, *args: object, **kwargs: object
    ) -> torch.Tensor:
        with checking_use(self._shards if self._units else {}, self):
            try:
                return super().backward(closure_loss, optimizer, *args, **kwargs)
            except RuntimeError as error:
                if "storage of size 0" not in str(error) and "not allocated yet" not in str(error):
                    raise
                raise RuntimeError(
                    "The backward pass needs parameters that FSDP has freed. A unit is gathered again only for the "
                    "tensors that its `forward` returns, so not for a loss kept in an attribute, nor for a gradient "
                    "penalty. Return that loss, or make the model one unit, as FSDPPlugin(policy=()) does under "
                    "automatic optimization."
                ) from error

    @property
    def has_unreduced_gradients(self) -> bool:
        """Only if the user's code has switched their reduction off."""
        return any(map(holds_unreduced_gradients, self._units))

    @contextmanager
    def evaluation_step(self, *, all_ranks_have_it: bool) -> Iterator[None]:
        with nullcontext() if all_ranks_have_it else Lockstep(self._units, self).announcing():
            yield
        self._reshard()  # or hooks would find gathered copies in `parameters()`

    def end_evaluation_loader(self) -> None:
        Lockstep(self._units, self).serve()

    def state_dict(self) -> StateDict:
        """The buffers that have drifted from rank 0's. The checkpoint has only rank 0's."""
        buffers = {name: own for name, own, _ in self.drifted_buffers()}
        return {"ranks": self.world_size, "buffers": buffers, **InPlaceOfStock.state_dict(self)}

    @classmethod
    def has_saved(cls, kind: str, state: StateDict) -> bool:
        """Only its subclasses are used, so `kind` may be any name."""
        return state.keys() - {STOCK_RUN} == {"ranks", "buffers"}

    def load_state_dict(self, state: StateDict) -> None:
        assert self.lightning_module is not None
        for name, buffer in self.lightning_module.named_buffers() if state["ranks"] == self.world_size else ():
            if name in state["buffers"]:
                buffer.copy_(state["buffers"][name])

    def drifted_buffers(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """The persistent ones, with this rank's and rank 0's values. Every rank must go through them."""
        module = self.lightning_module
        assert module is not None
        unsaved = {id(one) for layer in module.modules() for one in non_persistent_buffers(layer).values()}
        for name, own in module.named_buffers() if self.world_size > 1 and dist.is_initialized() else ():
            if not (id(own) in unsaved or is_sharded(own) or own.is_sparse):
                group, device = host_channel(self) if own.device.type == "cpu" else (None, own.device)
                if not torch.equal(own, first := of_rank_zero(own, device, group).to(own.device)):
                    yield name, own, first

    def save_checkpoint(self, checkpoint: StateDict, filepath: str | Path, storage_options: object = None) -> None:
        if self.store is None:
            checkpoint = gathered(checkpoint, keep=self.is_global_zero)
        if self.store is not None or self.is_global_zero:
            self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        saved, own = checkpoint["state_dict"], self.lightning_module.state_dict()
        # ModelParallelStrategy saves the names that a module had before torch.compile.
        renamed = {name_before_compiling(name): name for name in own if name not in saved}
        state = type(saved)() if isinstance(saved, dict) else {}
        getattr(state, "__dict__", {}).update(getattr(saved, "__dict__", {}))  # the layers' versions
        for key, value in saved.items():
            name = key if key in own else renamed.get(key, key)
            fits = torch.is_tensor(value) and torch.is_tensor(own.get(name)) and value.shape == own[name].shape
            state[name] = laid_out_as(value, own[name]) if fits else value
        self.lightning_module.load_state_dict(state, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(_laid_out_for(optimizer, saved))
            gradients.adapt_optimizer(optimizer)


def _laid_out_for(optimizer: Optimizer, saved: StateDict) -> StateDict:
    if "state" not in saved or "param_groups" not in saved:
        return saved
    keys, own = (
        [one for group in groups for one in group["params"]]
        for groups in (saved["param_groups"], optimizer.param_groups)
    )
    parameters = dict(zip(keys, own, strict=False))  # `load_state_dict` reports unequal groups

    def laid_out(value: object, parameter: torch.Tensor) -> object:
        if isinstance(value, dict):
            return {name: member if name == "step" else laid_out(member, parameter) for name, member in value.items()}
        if not torch.is_tensor(value) or (value.ndim == 0 and parameter.ndim):
            return value
        if value.shape == parameter.shape:
            return laid_out_as(value, parameter)
        return value if is_sharded(value) else laid_out_as(value, parameter, replicated=True)  # such as a row's mean

    state = {key: laid_out(one, parameters[key]) if key in parameters else one for key, one in saved["state"].items()}
    return {**saved, "state": state}
