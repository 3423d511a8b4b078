"""Spreads the batches of any loader over the plugin's devices."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from restrike.data.jax.transfer import HostArray, sharded
from restrike.data.outputs import Layout


class DataParallel(Layout):
    """Rows are split among the devices. A short batch that does not divide goes whole to each, and needs no padding."""

    def __init__(self, devices: Sequence[Any]) -> None:
        mesh = Mesh(np.array(devices), ("batch",))
        self.count = len(devices)
        self.whole, self._split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))
        self.blocks = self.count if devices[0].platform == "cpu" else 1

    def place(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {
            field: sharded(field, value, self._sharding(value.shape)) if isinstance(value, HostArray) else value
            for field, value in batch.items()
        }

    def step_input(self, batch: Any) -> Any:
        """`batch` as a jitted function can take it: arrays on the devices, and None for text."""
        return jax.tree.map_with_path(self._leaf, batch)

    def _leaf(self, path: Any, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            # NumPy has no bfloat16. DLPack does, but would cut int64 without a word.
            value = value.detach().cpu()
            value = jax.dlpack.from_dlpack(value.contiguous()) if value.dtype == torch.bfloat16 else value.numpy()
        if isinstance(value, jax.Array):
            sharding = self._sharding(value.shape)
            return value if value.sharding == sharding else jax.device_put(value, sharding)
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OSU":
            return sharded(jax.tree_util.keystr(path, simple=True, separator="."), value, self._sharding(value.shape))
        return None if isinstance(value, str | bytes | np.ndarray) else value

    def _sharding(self, shape: tuple[int, ...]) -> Sharding:
        return self._split if shape and shape[0] % self.count == 0 else self.whole
