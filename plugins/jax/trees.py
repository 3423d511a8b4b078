"""JAX pytrees as flat dicts of tensors, which a checkpoint can hold and `weights_only=True` can load."""

from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Sharding

Tree = TypeVar("Tree")


def named_leaves(tree: object, prefix: str) -> dict[str, jax.Array]:
    """The leaves, by names such as "params.Dense_0.kernel"."""
    pairs = jax.tree.leaves_with_path(tree)
    names = [".".join([prefix, *(jax.tree_util.keystr((step,), simple=True) for step in path)]) for path, _ in pairs]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"Two arrays would both be saved as {twice!r}. Rename the key that has a dot in it.")
    return {name: leaf for name, (_, leaf) in zip(names, pairs, strict=True)}


def to_tensors(tree: object, prefix: str) -> dict[str, torch.Tensor]:
    """The tensors are copies, so later steps may reuse the device's buffers."""
    return {name: _to_tensor(leaf) for name, leaf in named_leaves(tree, prefix).items()}


def from_tensors(tensors: Mapping[str, torch.Tensor], like: Tree, prefix: str) -> Tree:
    """A tree with the structure of `like`. A leaf that `tensors` lacks keeps its value from `like`."""
    leaves = [
        _from_tensor(tensors[name], leaf) if name in tensors else leaf
        for name, leaf in named_leaves(like, prefix).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def shape_changes(tensors: Mapping[str, torch.Tensor], like: object, prefix: str) -> list[str]:
    shapes = {name: np.shape(_raw(leaf)) for name, leaf in named_leaves(like, prefix).items() if name in tensors}
    return [
        f"{name} had shape {tuple(tensors[name].shape)} and now has {shape}"
        for name, shape in shapes.items()
        if tuple(tensors[name].shape) != shape
    ]


def device_copy(tree: Tree, sharding: Sharding) -> Tree:
    """`tree` in buffers that nobody else refers to, so that they can be donated.

    Copying through NumPy also drops weak types, which a checkpoint would not keep.
    """
    return jax.tree.map(lambda leaf: _wrapped_as(leaf, jax.device_put(np.array(_raw(leaf)), sharding)), tree)


def _is_key(leaf: jax.Array) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _raw(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _wrapped_as(like: jax.Array, raw: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(raw, impl=jax.random.key_impl(like)) if _is_key(like) else raw


# Both conversions copy raw bytes, because torch and NumPy do not know each other's bfloat16 and float8.
def _to_tensor(leaf: jax.Array) -> torch.Tensor:
    array = np.asarray(jnp.asarray(_raw(leaf)))
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    _bytes_of(tensor)[:] = array.reshape(-1).view(np.uint8)
    return tensor


def _from_tensor(tensor: torch.Tensor, like: jax.Array) -> jax.Array:
    array = _bytes_of(tensor.detach().cpu()).view(jnp.dtype(str(tensor.dtype).removeprefix("torch.")))
    return _wrapped_as(like, jnp.array(array.reshape(tensor.shape)))


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    return tensor.reshape(-1).view(torch.uint8).numpy()
