import math
import os
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from restrike.compat.lightning import CombinedLoader, MisconfigurationException, pl, rank_zero_warn
from restrike.compat.plugins import disable_tensor_subclasses
from restrike.data import checks
from restrike.plugins.ipu import refusals
from restrike.plugins.ipu.batches import concat_outputs, row_counts, split_batch
from restrike.plugins.ipu.device import PoptorchExecutor
from restrike.plugins.ipu.host import HostExecutor
from restrike.plugins.ipu.layout import Layout
from restrike.plugins.ipu.loaders import batch_size_of, regrouped
from restrike.plugins.ipu.steps import Step
from restrike.plugins.single_device import SingleDevicePlugin
from restrike.plugins.training_type import StateDict, StepOutput, StepResult


class IPUPlugin(SingleDevicePlugin):
    """Graphcore's batching: a host batch holds batch size x device iterations x accumulation x replicas rows.

        Trainer(ipus=2, accumulate_grad_batches=4, plugins=[IPUPlugin(device_iterations=8, executor="host")])

    Args:
        device_iterations: Weight updates for each host batch.
        executor: "poptorch" runs on IPUs, and is tested only against a double. "host" runs in plain torch.
        training_opts: `poptorch.Options` for training. They must agree with the flags.
        inference_opts: The same for the other stages. These may have device iterations of their own.
        autoreport: Whether Poplar writes its reports for the PopVision tools.
        autoreport_dir: Where it writes them; by default, in the working directory.
    """

    _training: Layout
    _inference: Layout
    _executor: HostExecutor | PoptorchExecutor

    def __init__(
        self,
        device_iterations: int = 1,
        executor: str = "poptorch",
        training_opts: Any = None,
        inference_opts: Any = None,
        autoreport: bool = False,
        autoreport_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        self._iterations = checks.whole_number("device_iterations", device_iterations, least=1)
        self.updates_per_batch = self._iterations
        checks.one_of("executor", executor, ("poptorch", "host"))
        checks.flags(autoreport=autoreport)
        for name, options in (("training_opts", training_opts), ("inference_opts", inference_opts)):
            if options is not None and not hasattr(options, "deviceIterations"):
                raise TypeError(f"{name}={options!r} is a {type(options).__name__}. Pass a poptorch.Options, or None.")
        if autoreport_dir is not None and not autoreport:
            raise ValueError(f"autoreport_dir={autoreport_dir!r} would stay empty. Pass autoreport=True as well.")
        if autoreport and executor == "host":
            rank_zero_warn('autoreport=True writes nothing with executor="host": the reports are Poplar\'s.')
        self._on_the_host = executor == "host"
        self._training_opts, self._inference_opts = training_opts, inference_opts
        self._report = {"autoReport.all": "true"} if autoreport else {}
        if autoreport_dir is not None:
            self._report["autoReport.directory"] = os.fspath(autoreport_dir)
        self._micro_batch_sizes: dict[str, tuple[int, bool]] = {}  # by step: the rows, and if a loader declares them

    def setup(self, trainer: pl.Trainer) -> None:
        refusals.refuse_for_any_executor(trainer, self._training)
        super().setup(trainer)
        self._executor.setup(trainer)

    def on_train_end(self) -> None:
        trainer = self._module.trainer
        if math.isinf(trainer.num_training_batches) and not (trainer.global_step or trainer.should_stop):
            arithmetic = self._training.arithmetic(self._declared_micro_batch())
            raise MisconfigurationException(
                f"Nothing was trained: the training data ended before one host batch was full, which is {arithmetic}. "
                "Lower the batch size, device_iterations, accumulate_grad_batches or ipus."
            )

    def teardown(self) -> None:
        self._executor.teardown()
        super().teardown()

    def optimize(self, batch: object, batch_idx: int) -> StepResult:
        layout, counts, trainer = self._training, row_counts(batch), self._module.trainer
        if trainer.accumulate_grad_batches != layout.accumulation:
            raise MisconfigurationException(
                f"accumulate_grad_batches went from {layout.accumulation} to {trainer.accumulate_grad_batches}, but it "
                "is fixed in the size of a host batch. Set it only when you make the Trainer."
            )
        if layout.micro_batches > 1 and (size := self._declared_micro_batch()):
            refusals.check_rows(batch, size * layout.micro_batches, may_be_short=False)
        if any(count % layout.micro_batches or not count for count in counts):
            raise MisconfigurationException(
                f"The members of a training batch have {counts} rows, which cannot each be cut into "
                f"{layout.arithmetic(None)}. Collate into tensors whose first dimension is the rows."
            )
        micro_batches = split_batch(batch, layout.micro_batches, 1)
        outputs = self._executor.run(Step(self._module, "training_step"), batch, micro_batches, batch_idx)
        joined = concat_outputs(outputs, micro_batches)
        return StepResult(outputs={**joined, "loss": joined["loss"].float().mean()}, updates=layout.device_iterations)

    def validation_step(self, *args: Any, **kwargs: object) -> StepOutput:
        return self._evaluate("validation_step", self._module.trainer.val_dataloaders, *args)

    def test_step(self, *args: Any, **kwargs: object) -> StepOutput:
        return self._evaluate("test_step", self._module.trainer.test_dataloaders, *args)

    def predict_step(self, *args: Any, **kwargs: object) -> object:
        return self._evaluate("predict_step", self._module.trainer.predict_dataloaders, *args)

    def lightning_module_state_dict(self) -> StateDict:
        self._executor.fetch_weights()
        with disable_tensor_subclasses():  # or buffers keep a class that only poptorch can unpickle
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> StateDict:
        return self._executor.optimizer_state(optimizer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            self._executor.load_optimizer_state(optimizer, state)

    def state_dict(self) -> StateDict:
        return self._executor.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self._executor.load_state_dict(state)

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _declared_micro_batch(self) -> int | None:
        """The batch size of the training loader, if there is only one and it declares a size."""
        first, *others = CombinedLoader(self._module.trainer.train_dataloader).flattened
        rows = None if others else batch_size_of(first)
        return rows and rows // self._training.micro_batches

    def _reshape_loader(self, dataloader: object, stage: str) -> object:
        if stage == "train":
            return regrouped(dataloader, self._training, stage)
        self._micro_batch_sizes.clear()
        return regrouped(dataloader, self._inference, stage)

    def _evaluate(self, name: str, loaders: object, batch: object, *indices: int) -> Any:
        has_batch_idx = Step(self._module, name).takes_batch_idx
        step, batch_idx = Step(self._module, name, indices[has_batch_idx:]), indices[0] if has_batch_idx else 0
        counts, parts = row_counts(batch), self._inference.micro_batches
        rows = counts[0]
        if step.key not in self._micro_batch_sizes:
            declared = batch_size_of(CombinedLoader(loaders).flattened[step.loader[0] if step.loader else 0])
            self._micro_batch_sizes[step.key] = math.ceil((declared or rows) / parts), bool(declared)
        size, is_declared = self._micro_batch_sizes[step.key]
        if parts > 1 and is_declared:
            refusals.check_rows(batch, size * parts, may_be_short=True)
        if rows == size * parts and not any(count % parts for count in counts):
            micro_batches = split_batch(batch, parts, 1)
            return concat_outputs(self._executor.run(step, batch, micro_batches, batch_idx), micro_batches)
        # Shapes on an IPU are static, and padding would spoil logged means.
        can_split = parts > 1 and not any(count % rows for count in counts)
        micro_batches = split_batch(batch, rows, size) if can_split else [batch]
        return concat_outputs(self._executor.run_on_host(step, micro_batches, batch_idx), micro_batches)


def configure_batching(plugin: IPUPlugin, replicas: int | None, accumulation: int) -> int | None:
    """Apply the Trainer's flags. Return how many IPUs the plugin needs, or None if it runs on the host."""
    training, inference = plugin._training_opts, plugin._inference_opts
    if replicas is None:
        replicas = next((one.replication_factor for one in (training, inference) if one is not None), 1)
    layout = Layout(device_iterations=plugin._iterations, accumulation=accumulation, replicas=replicas)
    plugin._training = layout.with_options(training, "training_opts")
    iterations = plugin._iterations if inference is None else inference.device_iterations
    layout = Layout(device_iterations=iterations, replicas=replicas)
    plugin._inference = layout.with_options(inference, "inference_opts")
    if plugin._on_the_host:
        plugin._executor = HostExecutor(plugin._training)
        return None
    plugin._executor = PoptorchExecutor(plugin._training, plugin._inference, plugin._report)
    return replicas
