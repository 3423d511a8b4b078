"""`forward` runs once, on tensors that have no values (torch's meta device). Later only its operations are run."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from poptorch.machine import Error

_LOSSES = ("nll_loss_forward", "mse_loss", "binary_cross_entropy_with_logits")
_NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}
_tracing = []


def tensors_in(tree):
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def _allocated(leaf):
    """poptorch allocates no 64-bit tensor on the IPU, so a traced step never sees one."""
    return leaf.to("meta", _NARROWED.get(leaf.dtype, leaf.dtype)) if isinstance(leaf, torch.Tensor) else leaf


def _widened(tensor):
    """poptorch's operations take int32 where torch's own demand int64."""
    return tensor.long() if tensor.dtype == torch.int32 else tensor


def identity_loss(x, reduction):
    loss = {"sum": x.sum, "mean": x.mean, "none": x.clone}[reduction]()
    if _tracing:
        _tracing[-1].mark(loss)
    return loss


class Graph(TorchDispatchMode):
    def __init__(self, model, micro_batch):
        super().__init__()
        self.operations, self.losses, self._feeding = [], {}, {}
        host = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        model.to("meta")
        self.weights = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        self.inputs = tree_map(_allocated, micro_batch)
        _tracing.append(self)
        try:
            # poptorch too puts on the IPU what is made with no `device=`.
            with torch.no_grad(), torch.device("meta"), self:
                self.outputs = model(*self.inputs)
        finally:
            _tracing.pop()
            # Like poptorch, put back only parameters and buffers: what else `to` has moved stays moved.
            for name, tensor in host.items():
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, tensor)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = {id(one): one for one in tensors_in((args, kwargs)) if one.is_meta}
        wide = {key: _widened(one) for key, one in given.items()}
        originals = {id(one): given[key] for key, one in wide.items()}

        def narrowed(leaf):
            on_ipu = isinstance(leaf, torch.Tensor) and leaf.is_meta
            return originals[id(leaf)] if id(leaf) in originals else _allocated(leaf) if on_ipu else leaf

        wide_args, wide_kwargs = tree_map(lambda leaf: wide.get(id(leaf), leaf), (args, kwargs or {}))
        result = tree_map(narrowed, func(*wide_args, **wide_kwargs))
        made = tensors_in(result)
        if any(tensor.is_meta for tensor in made):
            self.operations.append((func, (args, kwargs or {}), made))
            feeding = set().union(*(self._feeding.get(id(tensor), ()) for tensor in tensors_in((args, kwargs))))
            self._feeding.update({id(tensor): feeding for tensor in made})
            if func.overloadpacket.__name__ in _LOSSES:
                self.mark(made[0])
        return result

    def mark(self, loss):
        """A mark absorbs those that feed it."""
        for earlier in self._feeding[id(loss)]:
            self.losses.pop(earlier, None)
        self.losses[id(loss)], self._feeding[id(loss)] = loss, {id(loss)}

    def final_loss(self):
        if len(self.losses) != 1:
            raise Error("Multiple independent losses found in graph." if self.losses else "Couldn't find a loss!")
        return next(iter(self.losses))

    def run(self, weights, micro_batch):
        """Every value, by the id of its stand-in. Half precision is computed in float32."""
        values = {id(self.weights[name]): tensor for name, tensor in weights.items()}
        for stand_in, tensor in zip(tensors_in(self.inputs), tensors_in(micro_batch), strict=True):
            values[id(stand_in)] = tensor.float() if tensor.is_floating_point() else _widened(tensor.to(stand_in.dtype))

        def real(leaf):
            if isinstance(leaf, torch.Tensor):
                return values[id(leaf)] if leaf.is_meta else leaf
            if isinstance(leaf, torch.device):
                return torch.device("cpu")
            return torch.float32 if leaf is torch.float16 else leaf

        for func, arguments, made in self.operations:
            args, kwargs = tree_map(real, arguments)
            values.update(zip(map(id, made), tensors_in(func(*args, **kwargs)), strict=True))
        return values
