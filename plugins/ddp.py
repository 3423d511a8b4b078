import logging
import re
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from restrike.compat.host_groups import host_channel, host_group
from restrike.compat.lightning import pl, rank_zero_warn
from restrike.compat.plugins import DDPBase, comm_hook_states
from restrike.compat.static_graph import restart_if_made_static
from restrike.data.sources import random_state
from restrike.plugins.comm_hooks import HookState, has_state
from restrike.plugins.gradient_sync import GradientSync, SyncState, with_flags
from restrike.plugins.late_parameters import LateParameters
from restrike.plugins.stock import InPlaceOfStock
from restrike.plugins.tensors import of_rank_zero
from restrike.plugins.training_type import StateDict, StepOutput

_LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited", re.IGNORECASE)


class DDPPlugin(InPlaceOfStock, DDPBase):
    """Data parallelism on torch.distributed, with one process for each device.

    For example:

        Trainer(accelerator="cpu", devices=2, strategy=DDPPlugin(find_unused_parameters=True))

    Args:
        start_method: "popen" starts the other ranks by running the script again. "spawn", "fork" and "forkserver" use
            `torch.multiprocessing`.
        process_group_backend: By default "nccl" on GPUs, and "gloo" on CPUs.
        timeout: How long a collective may take, as a `timedelta`.
        ddp_comm_state: The state of a communication hook. Checkpoints hold it.
        **kwargs: The other arguments of Lightning's `DDPStrategy` and torch's `DistributedDataParallel`, such as
            `find_unused_parameters`.
    """

    #: Set by the loop: True in an evaluation step that some rank has no batch for.
    steps_alone = False

    #: Saves `ddp_comm_state`. None if there is none, or if it cannot be restored.
    hook_state: HookState | None = None

    stock_kinds = ("DDPStrategy", "RayDDPStrategy")

    _sync: GradientSync | None = None
    _late: LateParameters | None = None
    _flags_for_wrapping: dict[str, bool] | None = None

    @property
    def host_group(self) -> "dist.ProcessGroup | None":
        """A gloo group of all ranks, for flags and objects: a collective on it never waits for a GPU."""
        return host_group(self)

    def setup_distributed(self) -> None:
        # Lightning seeds again here. Undoing that makes a script shuffle alike on any number of ranks.
        with random_state.fork_rng():
            super().setup_distributed()
        host_group(self)  # connects, while all ranks are sure to be here

    def before_resume(self, state: StateDict, *, continues_stock_run: bool) -> None:
        super().before_resume(state, continues_stock_run=continues_stock_run)
        if state.get("ranks") == self.world_size and "sync" in state:
            self._flags_for_wrapping = state["sync"]["flags_when_wrapped"]

    def wrapping(self, model: nn.Module) -> AbstractContextManager[None]:
        # A load hook may have unfrozen what the saved run's buckets left out.
        flags, self._flags_for_wrapping = self._flags_for_wrapping, None
        return with_flags(model, flags or {})

    def on_model_wrapped(self, wrapper: DistributedDataParallel) -> None:
        self._sync, self._late = GradientSync(wrapper), LateParameters(wrapper)
        if any(map(has_state, comm_hook_states(wrapper))):  # a subclass has registered it, and would see a dummy pass
            self.hook_state = None
            return
        # A hook keeps state for each bucket, and a static graph regroups the buckets at a step that we cannot choose.
        # Under local SGD each rank has weights of its own, and a checkpoint has only rank 0's.
        saves_hook = has_state(self.comm_state) and not (wrapper.static_graph or self.averages_weights)
        self.hook_state = HookState(self.comm_state) if saves_hook else None
        if self.world_size > 2 or saves_hook:
            self._sync.settle_buckets(wrapper)
            if not wrapper.static_graph:
                restart_if_made_static(wrapper, self.on_model_wrapped)

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        assert self.model is not None
        has_no_rows = not (self.share or self.continues_stock_run)
        if has_no_rows and any(isinstance(layer, nn.SyncBatchNorm) for layer in self.model.modules()):
            warnings.warn(
                f"The epoch's short last step has no rows for rank {self.global_rank}, which repeats earlier ones "
                "without gradient. They count in the statistics of SyncBatchNorm. To avoid that, pass drop_last=True "
                'to the DataLoader, or last_batch="drop" to the Pipeline.',
                stacklevel=1,
            )
        syncing: AbstractContextManager[None] = nullcontext()
        if self._sync is not None and isinstance(self.model, DistributedDataParallel):
            syncing = self._sync.around_backward(self.model, self.precision_plugin)
            if self._late is not None and self.world_size > 1:
                self._late.warn(self.model, self.optimizers)
        with syncing:
            return super().backward(closure_loss, *args, **kwargs)

    def all_gather(
        self, tensor: torch.Tensor, group: "dist.ProcessGroup | None" = None, sync_grads: bool = False
    ) -> torch.Tensor:
        """Also works when ranks hold different numbers of rows, on which torch's gather would abort."""
        if not dist.is_initialized() or group not in (None, dist.group.WORLD) or tensor.ndim == 0:
            return pl.strategies.ParallelStrategy.all_gather(self, tensor, group, sync_grads)
        if self.steps_alone:
            raise RuntimeError(
                "`all_gather` was called in a last evaluation step that some ranks have no batch for. Gather in the "
                "epoch-end hook instead, or give the loader a DistributedSampler, which pads."
            )
        flags, device = host_channel(self)
        with torch.inference_mode(False):
            extremes = torch.tensor([len(tensor), -len(tensor)], device=device)
            dist.all_reduce(extremes, dist.ReduceOp.MAX, flags)
        most, least = int(extremes[0]), -int(extremes[1])
        if most != least:
            rank_zero_warn(
                "`all_gather` was given different numbers of rows, so shorter ranks repeat some of theirs. To count "
                "each sample once, use torchmetrics or torch.distributed.all_gather_object."
            )
        if len(tensor) < most:
            rows = tensor if len(tensor) else tensor.new_zeros((1, *tensor.shape[1:]))
            tensor = rows[torch.arange(most, device=rows.device) % len(rows)]
        return pl.strategies.ParallelStrategy.all_gather(self, tensor, group, sync_grads)

    def on_validation_start(self) -> None:
        super().on_validation_start()
        wrapper = None if self.continues_stock_run else self.model
        if isinstance(wrapper, DistributedDataParallel) and wrapper.broadcast_buffers:
            for buffer in self.synced_buffers().values():
                buffer.copy_(self._from_rank_zero(buffer))

    def validation_step(self, *args: object, **kwargs: object) -> StepOutput:
        if self.continues_stock_run or not isinstance(self.model, DistributedDataParallel):
            return super().validation_step(*args, **kwargs)
        # Not through the wrapper, whose forward would wait for ranks that have no batch.
        assert self.lightning_module is not None
        with self.precision_plugin.val_step_context():
            return self.lightning_module.validation_step(*args, **kwargs)

    def state_dict(self) -> StateDict:
        """The buffers that have drifted from rank 0's since the last broadcast. The checkpoint has only rank 0's."""
        buffers = self.synced_buffers() if self.world_size > 1 and dist.is_initialized() else {}
        return {
            "ranks": self.world_size,
            "buffers": {name: own for name, own in buffers.items() if not torch.equal(own, self._from_rank_zero(own))},
            "broadcast_is_due": getattr(self.model, "require_forward_param_sync", True),
            **({} if self.hook_state is None else {"comm_state": self.hook_state.state_dict()}),
            **({} if self._sync is None else {"sync": self._sync.state_dict()}),
            **super().state_dict(),
        }

    def load_state_dict(self, state: StateDict) -> None:
        if state["ranks"] == self.world_size and isinstance(self.model, DistributedDataParallel):
            self.model.require_forward_param_sync = state["broadcast_is_due"]
            buffers = self.synced_buffers()
            for name, saved in state["buffers"].items():
                buffers[name].copy_(saved)
            if self.hook_state is not None and "comm_state" in state:
                self.hook_state.load_state_dict(state["comm_state"], self.root_device)
            if "sync" in state:
                self.expect_gradients(state["sync"])

    def expect_gradients(self, state: SyncState | None) -> None:
        """Have the next reduction take the restored gradients. With None, all of them."""
        if self._sync is not None:
            self._sync.load_state_dict(state)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if "more than 1 value per channel" in str(exception):
            logging.getLogger(__name__).error(
                "The epoch's short last step left this rank one row, too few for batch normalisation. Pass "
                'drop_last=True to the DataLoader, or last_batch="drop" to the Pipeline.'
            )
        if isinstance(exception, RuntimeError) and _LOST_PEER.search(str(exception)):
            logging.getLogger(__name__).error(
                "Rank %d is ending because another rank has died. Look above for that rank's error; if there is "
                'none, it was killed. Run again with ckpt_path="auto" to go on.',
                self.global_rank,
            )

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_sync": None, "_late": None}

    def _from_rank_zero(self, tensor: torch.Tensor) -> torch.Tensor:
        # After `fit` the module is back on the CPU, and NCCL takes only GPU tensors.
        group, device = host_channel(self) if tensor.device.type == "cpu" else (None, tensor.device)
        return of_rank_zero(tensor, device, group).to(tensor.device)
