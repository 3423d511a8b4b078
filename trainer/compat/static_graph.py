"""Scripts call DDP's `_set_static_graph` after wrapping. That needs a reducer that has seen no backward pass."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn.parallel import DistributedDataParallel

Listener = Callable[[DistributedDataParallel], None]


def restart_if_made_static(wrapper: DistributedDataParallel, then: Listener) -> None:
    vars(wrapper)["_set_static_graph"] = _Restart(wrapper, then)


class _Restart:
    def __init__(self, wrapper: DistributedDataParallel, then: Listener) -> None:
        self._wrapper, self._then = weakref.ref(wrapper), then  # its hooks on the parameters must end with the `fit`

    def __reduce__(self) -> tuple[object, ...]:
        return partial, (DistributedDataParallel._set_static_graph, self._wrapper())  # a copy has a new reducer

    def __call__(self) -> None:
        wrapper: Any = self._wrapper()
        hooks, wrapper._comm_hooks = getattr(wrapper, "_comm_hooks", []), []
        if not hooks and wrapper._get_ddp_logging_data().get("comm_hook"):
            raise RuntimeError(
                "`_set_static_graph` was called after a communication hook that cannot be registered again. Pass "
                "static_graph=True to the strategy instead."
            )
        del wrapper._set_static_graph
        parameters, are_sparse = wrapper._build_params_for_reducer()
        wrapper._ddp_init_helper(parameters, are_sparse, wrapper._build_debug_param_to_name_mapping(parameters), False)
        for hook, state in hooks:
            wrapper.register_comm_hook(state, hook)
        wrapper._set_static_graph()
        self._then(wrapper)
