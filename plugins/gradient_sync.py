"""Keeps the replicas equal where DDP alone would not.

DDP reduces the parameters that required gradients when it wrapped the module, and expects a gradient for each. Flags
that change later are made up for in each backward pass, so the buckets stay the same, in a resumed run too.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from restrike.compat.lightning import pl, prepare_for_backward, rank_zero_warn
from restrike.compat.plugins import is_view, tensor_versions

#: Before torch 2.4, DDP does not note which parameters a backward pass reaches while gradients accumulate.
MISSES_ACCUMULATED_USE = bool(torch.__version__ < "2.4")


class _OptionalState(TypedDict, total=False):
    in_buckets: list[str]  # with `gradient_as_bucket_view`, the gradients that are such views


class SyncState(_OptionalState):
    flags_when_wrapped: dict[str, bool]  # each `requires_grad` that has changed since
    unsynced: list[str]  # the parameters whose gradients the next reduction has to take


class GradientSync:
    """For one wrapper. It keeps no reference to that, whose hooks on the parameters must end with the `fit`."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        ignored = {name.removeprefix(".") for name in wrapper.parameters_to_ignore}
        parameters = {name: one for name, one in wrapper.module.named_parameters() if name not in ignored}
        self._inside = {name: one for name, one in parameters.items() if one.requires_grad}
        self._outside = {name: one for name, one in parameters.items() if not one.requires_grad}
        self._sparse = {id(layer.weight) for layer in wrapper.modules() if getattr(layer, "sparse", False) is True}
        self._finds_unused = wrapper.find_unused_parameters and not wrapper.static_graph
        self._expects_all = not (wrapper.find_unused_parameters or wrapper.static_graph)
        self._unfrozen: set[str] = set()  # outside the wrapper, and trained since the last reduction
        self._frozen: list[str] = []  # inside the wrapper, at the last reduction
        self._synced: dict[str, tuple[weakref.ref[torch.Tensor], int]] = {}  # the gradients that it left
        # DDP divides a gradient that is a view of its bucket by the number of ranks, and multiplies any other by the
        # inverse. That rounds differently, so a resume makes views of the same ones.
        self._makes_views = wrapper.gradient_as_bucket_view and not wrapper.static_graph
        self._views: dict[str, torch.Tensor] = {}  # of buckets that are never regrouped
        self._restored_views: list[str] | None = None  # until the first backward pass

    def settle_buckets(self, wrapper: DistributedDataParallel) -> None:
        """Make DDP settle its gradient buckets before the first step.

        DDP regroups them once, after its first backward pass. From three ranks up that changes the order of sums, so
        a resumed run's first step would round differently from the unbroken run's. A dummy pass triggers the
        regrouping. Like a real one, it reaches the parameters from last to first.
        """
        if self._expects_all or self._makes_views:
            with torch.enable_grad():
                prepare_for_backward(wrapper, [one.sum() for one in self._inside.values() if self._finds_unused])
            self._add_zeros(list(self._inside.values()))
            self._views = self._gradients() if self._finds_unused else {}
            for parameter in self._inside.values():
                parameter.grad = None

    @contextmanager
    def around_backward(self, wrapper: DistributedDataParallel, precision: pl.plugins.Precision) -> Iterator[None]:
        self._unfrozen.update([name for name, one in self._outside.items() if one.requires_grad])
        if self._restored_views is not None:
            for name, gradient in self._gradients().items():
                if is_view(gradient) and name not in self._restored_views:  # regrouping makes views of all
                    self._inside[name].grad = gradient.clone()
            self._restored_views = None
        if not wrapper.require_backward_grad_sync:
            if self._finds_unused and MISSES_ACCUMULATED_USE:
                rank_zero_warn(
                    f"With find_unused_parameters=True, torch {torch.__version__} does not average the gradient of a "
                    "parameter that an update's last batch leaves out, so the replicas may drift apart. Upgrade torch, "
                    "or do not accumulate gradients."
                )
            yield
            return
        frozen = [name for name, one in self._inside.items() if not one.requires_grad] if self._expects_all else []
        is_news, self._frozen = frozen != self._frozen, frozen
        if frozen or self._unfrozen:
            backward = precision.backward

            def backward_and_sync(loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
                reached = _leaves(loss) if frozen and is_news else set()  # frozen only after the forward pass
                with self._standing_in_for([self._inside[name] for name in frozen], reached):
                    backward(loss, *args, **kwargs)
                self._average_unfrozen(wrapper.process_group)

            # There, so that `on_after_backward` sees the reduced gradients.
            with _replaced_backward(precision, backward_and_sync):
                yield
        else:
            yield
        if self._finds_unused:
            self._note_synced(self._gradients())

    def state_dict(self) -> SyncState:
        flags = {name: True for name, one in self._inside.items() if not one.requires_grad}
        flags |= {name: False for name, one in self._outside.items() if one.requires_grad}
        gradients, unsynced = self._gradients() if self._finds_unused else {}, sorted(self._unfrozen)
        for (name, gradient), version in zip(gradients.items(), tensor_versions([*gradients.values()]), strict=True):
            synced = self._synced.get(name)
            if synced is None or synced[0]() is not gradient or synced[1] != version:
                unsynced.append(name)
        state = SyncState(flags_when_wrapped=flags, unsynced=unsynced)
        if self._makes_views:
            views = [name for name, gradient in self._gradients().items() if is_view(gradient)]
            state["in_buckets"] = views if self._restored_views is None else self._restored_views
        return state

    def load_state_dict(self, state: SyncState | None) -> None:
        """After the gradients. None stands for a file that did not note which of them were reduced."""
        self._restored_views = state.get("in_buckets") if state and self._makes_views else None
        for name, gradient in self._gradients().items():
            if name in self._views and name in (self._restored_views or ()):
                self._inside[name].grad = self._views[name].copy_(gradient)
        gradients = self._gradients()
        unsynced = set(gradients if state is None else state["unsynced"])
        self._unfrozen = unsynced & self._outside.keys()
        if not self._finds_unused:
            return
        # DDP reduces only what a backward pass has reached since the last reduction, and this wrapper has seen none.
        used = {name: one for name, one in self._inside.items() if name in unsynced and name in gradients}
        for parameter in used.values():
            parameter.grad = None
        self._add_zeros(list(used.values()))
        for name, parameter in used.items():
            parameter.grad = gradients.pop(name)
        self._note_synced(gradients)

    def _gradients(self) -> dict[str, torch.Tensor]:
        return {name: gradient for name, one in self._inside.items() if (gradient := one.grad) is not None}

    def _note_synced(self, gradients: dict[str, torch.Tensor]) -> None:
        tensors = list(gradients.values())
        notes = zip(map(weakref.ref, tensors), tensor_versions(tensors), strict=True)
        self._synced = dict(zip(gradients, notes, strict=True))

    @contextmanager
    def _standing_in_for(self, frozen: list[nn.Parameter], reached: set[int]) -> Iterator[None]:
        """DDP waits for these. The optimizer must not see the zeros, which would still move the weights."""
        without_gradient = [one for one in frozen if one.grad is None]
        self._add_zeros([one for one in frozen if id(one) not in reached])
        yield
        for parameter in without_gradient:
            parameter.grad = None

    def _add_zeros(self, parameters: list[nn.Parameter]) -> None:
        """A backward pass that reaches these parameters, frozen or not."""
        frozen = [one.requires_grad_() for one in parameters if not one.requires_grad]
        with torch.enable_grad():
            terms = [
                nn.functional.embedding(torch.zeros(1, dtype=torch.long, device=one.device), one, sparse=True)
                if id(one) in self._sparse
                else one
                for one in parameters
            ]
            if sums := [term.sum().abs() for term in terms]:
                torch.autograd.backward(sums, [torch.zeros_like(one) for one in sums])
        for parameter in frozen:
            parameter.requires_grad = False

    def _average_unfrozen(self, group: "dist.ProcessGroup") -> None:
        parameters, self._unfrozen = [one for name, one in self._outside.items() if name in self._unfrozen], set()
        if not parameters:
            return
        # A rank's batch may leave a parameter unused.
        counts = torch.tensor([one.grad is not None for one in parameters], dtype=torch.int32).to(parameters[0].device)
        dist.all_reduce(counts, group=group)
        reductions = []
        for parameter in (one for one, count in zip(parameters, counts.tolist(), strict=True) if count):
            if parameter.grad is None:
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(1) if id(parameter) in self._sparse else zeros
            with torch.no_grad():
                reductions.append(dist.all_reduce(parameter.grad.div_(group.size()), group=group, async_op=True))
        for reduction in reductions:
            reduction.wait()


@contextmanager
def with_flags(module: nn.Module, flags: dict[str, bool]) -> Iterator[None]:
    """Inside, the named parameters have these values of `requires_grad`."""
    changed = [one for name, one in module.named_parameters() if flags.get(name) is (not one.requires_grad)]
    for parameter in changed:
        parameter.requires_grad = not parameter.requires_grad
    try:
        yield
    finally:
        for parameter in changed:
            parameter.requires_grad = not parameter.requires_grad


@contextmanager
def _replaced_backward(precision: pl.plugins.Precision, backward: Callable[..., None]) -> Iterator[None]:
    own = {name: value for name, value in vars(precision).items() if name == "backward"}
    vars(precision)["backward"] = backward
    try:
        yield
    finally:
        del vars(precision)["backward"]
        vars(precision).update(own)


def _leaves(loss: torch.Tensor) -> set[int]:
    """The ids of the tensors that a backward pass from `loss` reaches."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
