from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from itertools import filterfalse
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint as recomputed

from restrike.compat import fsdp
from restrike.compat.callbacks import all_callbacks
from restrike.compat.lightning import WEIGHT_AVERAGING, MisconfigurationException, TrainerFn, is_overridden, pl
from restrike.plugins.ddp import DDPPlugin
from restrike.plugins.fsdp import gradients, initial_values, units
from restrike.plugins.fsdp.root import Root, without_views
from restrike.plugins.fsdp.sharded import OLDEST_TORCH, ShardedPlugin, has_new_torch
from restrike.plugins.fsdp.units import Policy
from restrike.plugins.tensors import gathered, is_sharded
from restrike.plugins.training_type import StepOutput

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_BEFORE_BACKWARD = ("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward")


class FSDPPlugin(ShardedPlugin, DDPPlugin):
    """Data parallelism on torch's FSDP2: each rank holds a part of the weights, gradients and optimizer state.

        Trainer(devices=8, strategy=FSDPPlugin(policy=Block, activation_checkpointing=True))

    Args:
        policy: The submodules that are gathered one at a time: a class, a set of classes, or a function of a module.
            By default the blocks in the model's lists of layers, or only what `configure_model` has sharded.
        activation_checkpointing: The submodules that run again in the backward pass, given as `policy` is. True
            means those of `policy`.
        save_distributed_checkpoint: With False, rank 0 gathers each checkpoint and writes one ordinary file.
        reshard_after_forward: As for `fully_shard`. False keeps each block whole from its forward to its backward pass.
        mp_policy: A `MixedPrecisionPolicy`, to gather and reduce in another type than the parameters have.
        offload_policy: A `CPUOffloadPolicy`.
        find_unused_parameters: With True, ranks may use different parameters of a block. An unused one counts as
            having a gradient of zero.
        start_method: As for `DDPPlugin`.
        process_group_backend: As for `DDPPlugin`.
        timeout: As for `DDPPlugin`.
        cluster_environment: Lightning's description of the cluster. By default it is detected.
        checkpoint_io: What writes and reads the checkpoints.
    """

    def __init__(
        self,
        *,
        policy: Policy | None = None,
        activation_checkpointing: Policy | bool = False,
        save_distributed_checkpoint: bool = True,
        reshard_after_forward: bool = True,
        mp_policy: Any = None,
        offload_policy: Any = None,
        find_unused_parameters: bool = False,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        process_group_backend: str | None = None,
        timeout: timedelta = timedelta(minutes=30),
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
    ) -> None:
        if not has_new_torch():
            raise MisconfigurationException(
                f'FSDPPlugin (strategy="fsdp2") needs torch {OLDEST_TORCH} or newer, and this is torch '
                f'{torch.__version__}. Upgrade torch, or use strategy="ddp".'
            )
        if find_unused_parameters and not _can_reduce_unused():
            raise MisconfigurationException(
                "FSDPPlugin(find_unused_parameters=True) needs `FSDPModule.set_reduce_scatter_unused_params`, which "
                f"torch {torch.__version__} lacks. Upgrade torch: 2.13 has it."
            )
        if policy is not None:
            units.check_policy("policy", policy)
        if not isinstance(activation_checkpointing, bool):
            units.check_policy("activation_checkpointing", activation_checkpointing)
        super().__init__(
            start_method=start_method,
            process_group_backend=process_group_backend,
            timeout=timeout,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
        )
        self.policy, self.activation_checkpointing = policy, activation_checkpointing
        self.saves_shards, self.reshard_after_forward = save_distributed_checkpoint, reshard_after_forward
        self.find_unused_parameters = find_unused_parameters
        policies = {"mp_policy": mp_policy, "offload_policy": offload_policy}
        self._policies = {name: one for name, one in policies.items() if one is not None}
        #: One dimension, "data_parallel". The module has it too, from `setup` on.
        self.device_mesh: DeviceMesh | None = None
        self._root: Root | None = None
        self._stays_whole_for_backward = False

    def setup_environment(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        super().setup_environment()
        module = self.lightning_module
        assert module is not None
        copying: tuple[type, ...] = (pl.callbacks.StochasticWeightAveraging, *WEIGHT_AVERAGING)
        if averaging := [one for one in all_callbacks(module.trainer) if isinstance(one, copying)]:
            raise MisconfigurationException(
                f"{type(averaging[0]).__name__} copies the module, which cannot be done with a sharded one. Average "
                'the tensors of `parameters()` in a callback of your own, or use strategy="ddp".'
            )
        shape, names = (self.world_size,), ("data_parallel",)
        earlier = module.device_mesh if Root.of(module) else None
        self.device_mesh = earlier or init_device_mesh(self.root_device.type, shape, mesh_dim_names=names)
        fsdp.set_device_mesh(module, self.device_mesh)
        fsdp.return_weights_with(self, partial(gathered, keep=self.local_rank == 0))
        self.prepare_store(self.device_mesh)
        self.note_parameters()  # `configure_model` may shard some

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Not on the device, which may be too small for the whole model."""
        with torch.device("meta") if empty_init else nullcontext(), self.precision_plugin.tensor_init_context():
            yield

    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        root = self._shard()
        root.start()
        if self.find_unused_parameters:
            root.unit.set_reduce_scatter_unused_params(True)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        self.adapt_to_shards(trainer, root.unit)

    def model_to_device(self) -> None:
        """Sharding has moved it."""

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._shard(loaded=checkpoint["state_dict"])  # Lightning loads before `setup`
        super().load_model_state_dict(checkpoint, strict)

    def on_train_start(self) -> None:
        module = self.lightning_module
        assert module is not None
        # It saves one all-gather in each step, but a hook would find copies in `parameters()`.
        owners = [module, *all_callbacks(module.trainer)]
        self._stays_whole_for_backward = not any(
            hasattr(owner, hook) and is_overridden(hook, owner) for owner in owners for hook in _BEFORE_BACKWARD
        )

    def training_step(self, *args: object, **kwargs: object) -> StepOutput:
        module, root = self.lightning_module, self._root
        assert module is not None and root is not None
        with self.precision_plugin.train_step_context():
            if not module.automatic_optimization:  # between its calls of layers, it works on the real parameters
                return module.training_step(*args, **kwargs)
            output = root.run(module.training_step, *args, **kwargs)
        if output is None or not self._stays_whole_for_backward:
            root.unit.reshard()
        return output

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if is_sharded(closure_loss):  # torch would take the rest of it for equal on all ranks
            raise MisconfigurationException(
                "The loss is computed from a sharded parameter outside the call of its block, as a penalty on all "
                "`parameters()` is. Use the optimizer's `weight_decay`, compute that term in the block's `forward`, or "
                "pass FSDPPlugin(policy=()), under which all parameters are whole during a step."
            )
        return super().backward(closure_loss, *args, **kwargs)

    def validation_step(self, *args: object, **kwargs: object) -> StepOutput:
        with self.precision_plugin.val_step_context():
            return self._evaluate("validation_step", args, kwargs)

    def test_step(self, *args: object, **kwargs: object) -> StepOutput:
        with self.precision_plugin.test_step_context():
            return self._evaluate("test_step", args, kwargs)

    def predict_step(self, *args: object, **kwargs: object) -> object:
        with self.precision_plugin.predict_step_context():
            return self._evaluate("predict_step", args, kwargs)

    def on_validation_start(self) -> None:
        """All ranks evaluate with rank 0's buffers, which are those that a checkpoint has."""
        for _, buffer, first in self.drifted_buffers():
            buffer.copy_(first)

    on_test_start = on_predict_start = on_validation_start

    def teardown(self) -> None:
        """The shards stay on their devices."""
        assert self.cluster_environment is not None and self.accelerator is not None
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    def _evaluate(self, step: str, args: tuple[object, ...], kwargs: dict[str, object]) -> StepOutput:
        assert self._root is not None
        return self._root.run(getattr(self.lightning_module, step), *args, **kwargs)

    def _shard(self, loaded: Collection[str] = ()) -> Root:
        module = self.lightning_module
        assert module is not None
        if (root := Root.of(module)) is None:
            self.note_parameters()
            root = self._new_root(module)
            initial_values.materialize(module, self.root_device, loaded)
        else:  # a layer that was added since, such as a new head, stays whole
            for unit in filter(fsdp.is_fsdp_module, root.unit.modules()):
                unit.reshard()
            initial_values.take_from_rank_zero(module, self.root_device, buffers=False)
            for tensor in filterfalse(is_sharded, (*module.parameters(), *module.buffers())):
                tensor.data = tensor.data.to(self.root_device)
        for parameter in filterfalse(is_sharded, module.parameters()):
            gradients.average_over_ranks(parameter)
        self._root = root
        return root

    def _new_root(self, module: pl.LightningModule) -> Root:
        from torch.distributed.fsdp import fully_shard

        if lazy := [name for name, one in module.named_parameters() if nn.parameter.is_lazy(one)]:
            raise MisconfigurationException(f"{lazy[:5]} have no shape yet to shard. Call the module once in `setup`.")
        tables = {name: one for name, one in module.named_modules() if isinstance(one, nn.Embedding | nn.EmbeddingBag)}
        if sparse := [name for name, one in tables.items() if one.sparse and one.weight.requires_grad]:
            raise MisconfigurationException(f"FSDP cannot reduce the sparse gradients of {sparse}. Pass sparse=False.")
        given = [one for one in units.submodules(module) if fsdp.is_fsdp_module(one)]
        if not given:
            fsdp.sync_batch_norm(self, module)
        self.precision_plugin.convert_module(module)
        initial_values.take_from_rank_zero(module, self.root_device)
        for parameter in filterfalse(is_sharded, module.parameters()):
            parameter.data = parameter.data.contiguous()  # FSDP takes no other memory format
        chosen = units.self_contained(module, self._choose_units(module))
        recompute = self.activation_checkpointing
        if not isinstance(recompute, bool):
            layers = units.matching(module, recompute, "activation_checkpointing")
        elif not (layers := [*given, *chosen] if recompute else []) and recompute:
            raise MisconfigurationException(
                f"activation_checkpointing=True found no blocks in {type(module).__name__}. Pass their class instead."
            )
        for layer in layers:
            vars(layer)["forward"] = partial(recomputed, layer.forward, use_reentrant=False)
        shard = partial(fully_shard, mesh=self.device_mesh, ignored_params=_kept_whole(module), **self._policies)
        for unit in chosen:
            unit.register_forward_hook(lambda unit, args, output: without_views(output))
            shard(unit, reshard_after_forward=self.reshard_after_forward)
        return Root(module, partial(shard, reshard_after_forward=False))

    def _choose_units(self, module: pl.LightningModule) -> list[nn.Module]:
        taken = {one for unit in module.modules() if fsdp.is_fsdp_module(unit) for one in unit.modules()}
        if self.policy is None:
            return [] if taken else units.blocks(module)
        return [one for one in units.matching(module, self.policy, "policy") if one not in taken]


def _can_reduce_unused() -> bool:
    from torch.distributed.fsdp import FSDPModule

    return hasattr(FSDPModule, "set_reduce_scatter_unused_params")


def _kept_whole(module: pl.LightningModule) -> set[nn.Parameter]:
    """A single number cannot be divided. A step of manual optimization may read the module's own at any time."""
    whole = {one for one in module.parameters() if one.ndim == 0}
    if not module.automatic_optimization:
        lists = [one for one in module.children() if isinstance(one, nn.ParameterList | nn.ParameterDict)]
        whole.update(one for owner in (module, *lists) for one in owner.parameters(recurse=False))
    return {one for one in whole if not is_sharded(one)}
