"""The weights, the optimizer and the generator live "on the device", and reach the host only as poptorch's do."""

import copy
import os
import weakref

import torch
from torch.utils._pytree import tree_flatten, tree_map

from poptorch import machine, optim
from poptorch.graph import Graph, tensors_in
from poptorch.machine import Error
from poptorch.options import Options, OutputMode, ReductionType

_SENT = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "betas", "eps", "alpha", "centered")


def _signature(arguments):
    leaves, structure = tree_flatten(arguments)
    return structure, [(leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def _settings(optimizer):
    return [{name: group[name] for name in _SENT if name in group} for group in optimizer.param_groups]


class PoplarExecutor:
    def __init__(self, model, options, optimizer, user_model):
        options = options or Options()
        options._freeze()
        self.options, self.training = options.clone(), user_model is not None
        if self.options.defaultOutputMode():
            self.options.outputMode(OutputMode.Final if self.training else OutputMode.All)
        if not self.training and options.Training.gradient_accumulation != 1:
            raise Error("You must set gradientAccumulation to 1 when running a poptorch.inferenceModel().")
        self._per_update = options.Training.gradient_accumulation * options.replication_factor
        self._count = options.device_iterations * self._per_update
        self._model, self._user_model, self._optimizer = model, user_model, optimizer
        self._host = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        self._graph = self._weights = self._device_optimizer = None
        self._host_is_stale = False
        self._random = [options.random_seed if options.exists("random_seed") else int.from_bytes(os.urandom(4), "big")]
        if self.training:
            self._uploaded = _settings(optimizer)
            self._wrap()

    def isCompiled(self):
        return self._graph is not None

    def isAttachedToDevice(self):
        return machine.state.attached is self

    def compile(self, *args):
        for tensor in tensors_in(args):
            assert (len(tensor) if tensor.ndim else 1) % self._count == 0, "Invalid batch dimension"
        if torch.is_inference_mode_enabled():
            raise Error("The double does not compile in inference mode.")
        classes = self._set_classes(torch.nn.Parameter, torch.Tensor)
        try:
            graph = Graph(self._model, self._micro_batch(args, 0))
        finally:
            for tensor, kind in zip(self._host.values(), classes, strict=True):
                tensor.__class__ = kind
        self._loss = graph.final_loss() if self.training else None
        self._graph, self._signature = graph, _signature(args)
        self.engine_options = os.environ.get("POPLAR_ENGINE_OPTIONS")
        machine.state.compiled.append(self)
        self.attachToDevice()

    def attachToDevice(self):
        self._require_compiled()
        if machine.state.attached is not None:
            raise Error("Device is already attached" if self.isAttachedToDevice() else "Failed to acquire IPUs")
        machine.state.attached = self
        with torch._C.DisableTorchFunctionSubclass():
            self._weights = {name: tensor.detach().clone() for name, tensor in self._host.items()}
        for name, weight in self._weights.items():
            weight = self._weights[name] = weight.float() if weight.is_floating_point() else weight
            weight.requires_grad_(self.training and self._host[name].requires_grad)
        if self.training:
            self._upload_optimizer()

    def detachFromDevice(self):
        self._require_compiled()
        if not self.isAttachedToDevice():
            raise Error("Device is not attached")
        if self.training:
            self.copyWeightsToHostIfNeeded()
            self._optimizer.state_dict()
        machine.state.attached = self._weights = self._device_optimizer = None

    def destroy(self):
        if not self.isCompiled():
            return
        if self.isAttachedToDevice():
            self.detachFromDevice()
        self._graph = None
        if self.training:
            self._set_classes(torch.nn.Parameter, torch.Tensor)
            vars(self._user_model).pop("_wrapped")

    def copyWeightsToHostIfNeeded(self):
        stale, self._host_is_stale = self._host_is_stale, False
        if stale:
            machine.state.downloads += 1
            for name, tensor in self._host.items():
                tensor.data.copy_(self._weights[name].detach())
        return stale

    def copyWeightsToDevice(self):
        assert self.isAttachedToDevice()
        self._host_is_stale = False
        with torch._C.DisableTorchFunctionSubclass():
            for name, tensor in self._host.items():
                self._weights[name].data.copy_(tensor.data)

    def setOptimizer(self, optimizer):
        assert optimizer is self._optimizer, "the double keeps to one optimizer"
        settings, variable = _settings(optimizer), getattr(optimizer, "variable", {"lr"})
        for new, old in zip(settings, self._uploaded, strict=True):
            if self.isCompiled() and (changed := {name for name in new if new[name] != old[name]} - variable):
                raise Error(f"Can not update a constant parameter: {changed}")
        if settings != self._uploaded and self.isAttachedToDevice():
            self._send(settings)
        self._uploaded = settings

    @property
    def rng_state(self):
        self._require_compiled()
        return self._random

    @rng_state.setter
    def rng_state(self, state):
        self._require_compiled()
        self._random = state.copy()

    def __call__(self, *args):
        if not self.isCompiled():
            self.compile(*args)
        if not self.isAttachedToDevice():
            self.attachToDevice()
        if _signature(args) != self._signature:
            raise Error("The inputs passed at runtime don't match the inputs used to compile the model.")
        with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(self.training):
            torch.manual_seed(self._random[-1])
            runs = [self._run(args, number) for number in range(self._count)]
            self._random = [self._random[0], int(torch.randint(2**31, ()))]
        self._host_is_stale = self.training
        if self.options.output_mode != OutputMode.All:
            assert self.options.output_mode == OutputMode.Final, "the double has only these two modes"
            runs = runs[-self.options.replication_factor :]

        def output(leaf):
            if not isinstance(leaf, torch.Tensor) or not leaf.is_meta:
                return leaf
            parts = [values[id(leaf)].detach() for values in runs]
            joined = torch.cat([torch.atleast_1d(part) for part in parts]) if len(parts) > 1 else parts[0]
            return joined.to(leaf.dtype)

        return tree_map(output, self._graph.outputs)

    def _run(self, args, number):
        weights = self._weights
        if number % self.options.replication_factor:  # each replica has its own buffers
            weights = {name: one if one.requires_grad else one.clone() for name, one in weights.items()}
        values = self._graph.run(weights, self._micro_batch(args, number))
        if self.training:
            sums = self.options.Training.accumulation_and_replication_reduction_type == ReductionType.Sum
            (values[self._loss] / (1 if sums else self._per_update)).backward()
            if (number + 1) % self._per_update == 0:
                if most := getattr(self._optimizer, "max_grad_norm", None):
                    torch.nn.utils.clip_grad_norm_(self._weights.values(), most)
                self._device_optimizer.step()
                self._device_optimizer.zero_grad()
        return values

    def _micro_batch(self, args, number):
        return tree_map(lambda leaf: leaf.chunk(self._count)[number] if isinstance(leaf, torch.Tensor) else leaf, args)

    def _upload_optimizer(self):
        optimizer, on_device = self._optimizer, {id(self._host[name]): one for name, one in self._weights.items()}
        groups = [{"params": [on_device[id(one)] for one in group["params"]]} for group in optimizer.param_groups]
        self._device_optimizer = getattr(optimizer, "torch_class", type(optimizer))(groups, lr=0.0)
        self._send(self._uploaded)
        if isinstance(optimizer, optim.Optimizer) and optimizer.device_state["ipu_state"] is not None:
            state = copy.deepcopy(optimizer.device_state)
            self._device_optimizer.load_state_dict({**self._device_optimizer.state_dict(), "state": state["ipu_state"]})
            self._send(state["ipu_param"])  # over the newer settings, as poptorch's writeOptimizerState does

    def _send(self, settings):
        for group, values in zip(self._device_optimizer.param_groups, settings, strict=True):
            group.update(values)

    def _optimizer_state(self):
        if self._device_optimizer is not None:
            moments = copy.deepcopy(self._device_optimizer.state_dict()["state"])
            self._optimizer.device_state = {"ipu_state": moments, "ipu_param": _settings(self._device_optimizer)}
        return optim.Optimizer.state_dict(self._optimizer)

    def _wrap(self):
        executor = weakref.ref(self)

        def getattribute(tensor, name):
            if executor() is not None:
                executor().copyWeightsToHostIfNeeded()
            return object.__getattribute__(tensor, name)

        self._user_model._wrapped = True
        bases = (torch.nn.Parameter, torch.Tensor)
        self._set_classes(*(type("Synced", (base,), {"__getattribute__": getattribute}) for base in bases))
        if isinstance(self._optimizer, optim.Optimizer):
            self._optimizer.state_dict = self._optimizer_state

    def _set_classes(self, parameter, buffer):
        before = [type(tensor) for tensor in self._host.values()]
        for tensor, kind in zip(self._host.values(), before, strict=True):
            tensor.__class__ = parameter if issubclass(kind, torch.nn.Parameter) else buffer
        return before

    def _require_compiled(self):
        if not self.isCompiled():
            raise Error("Model has not been compiled or has been destroyed.")
