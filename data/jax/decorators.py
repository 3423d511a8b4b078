"""Turns a function that returns a pipeline into one that returns an iterator of JAX arrays."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Sharding, SingleDeviceSharding

from restrike.data import checks
from restrike.data.dali import DALIPipeline
from restrike.data.jax.iterators import DataIterator, PeekableDataIterator
from restrike.data.jax.layouts import FieldLayout, GlobalLayout, PmapLayout
from restrike.data.pipeline import Pipeline

PipelineFunction = Callable[..., Pipeline | DALIPipeline]
Shardings = Sharding | Mapping[str, Sharding]

_OVERRIDES = ("batch_size", "num_threads", "seed")
_OWN_ARGUMENTS = (*_OVERRIDES, "device_id", "checkpoints")


@dataclass(frozen=True)
class _Decorator:
    iterator_class: type[DataIterator]
    output_map: Sequence[str] | None
    sharding: Shardings | None
    devices: Sequence[jax.Device] | None

    def __post_init__(self) -> None:
        if self.sharding is not None and self.devices is not None:
            raise ValueError("sharding= gives global arrays and devices= gives pmap's layout. Pass only one of them.")
        if self.output_map is not None:
            _check_distinct("output_map", self.output_map, str, "field names, such as ['image', 'label']")
        if self.devices is not None:
            _check_distinct("devices", self.devices, jax.Device, "JAX devices, such as jax.local_devices()")
        if self.sharding is not None:
            given = list(self.sharding.values()) if isinstance(self.sharding, Mapping) else [self.sharding]
            if not given or not all(isinstance(each, Sharding) for each in given):
                raise TypeError(
                    f"sharding={self.sharding!r} cannot be used. Pass a jax.sharding.Sharding, such as "
                    "NamedSharding(mesh, PartitionSpec('batch')), or a dict with one for each field."
                )

    def _source(self, pipeline: Pipeline | DALIPipeline, device_id: int | None) -> Any:
        if (batch_size := pipeline.batch_size) is None:
            raise ValueError("The pipeline has no batch_size. Pass batch_size=... in this call, or to Pipeline(...).")
        layout = self._layout(batch_size, device_id)
        if layout.num_shards > 1 and getattr(getattr(pipeline, "reader", None), "max_boxes", 0) is None:
            raise ValueError(
                "Each process would pad its boxes to another length, and a global array has one shape. "
                "Pass max_boxes=... to the reader."
            )
        if pipeline.last_batch == "partial" and (self.sharding is not None or self.devices is not None):
            pipeline = pipeline.replace(last_batch="fill")
        own = pipeline.replace(batch_size=batch_size // layout.num_shards)
        return own.iterator(output="jax", shard_id=layout.shard_id, num_shards=layout.num_shards, device=layout)

    def _layout(self, batch_size: int, device_id: int | None) -> FieldLayout:
        if self.devices is not None:
            return PmapLayout(self.output_map, self.devices, batch_size)
        if self.sharding is not None:
            return GlobalLayout(self.output_map, self.sharding, batch_size)
        local = jax.local_devices()
        number = 0 if device_id is None else checks.whole_number("device_id", device_id, least=0, most=len(local) - 1)
        return GlobalLayout(self.output_map, SingleDeviceSharding(local[number]), batch_size)

    def __call__(self, pipeline_fn: PipelineFunction) -> Callable[..., DataIterator]:
        if not callable(pipeline_fn):
            raise TypeError(
                f"Cannot decorate a {type(pipeline_fn).__name__}. Decorate a function that returns a Pipeline, "
                "and give output_map=, sharding= and devices= by name."
            )
        declared = inspect.signature(pipeline_fn).parameters

        @functools.wraps(pipeline_fn)
        def make_iterator(*args: object, **kwargs: Any) -> DataIterator:
            passed_on = {
                name: value for name, value in kwargs.items() if name in declared or name not in _OWN_ARGUMENTS
            }
            pipeline = pipeline_fn(*args, **passed_on)
            if not (hasattr(pipeline, "iterator") and hasattr(pipeline, "replace")):
                name = getattr(pipeline_fn, "__name__", "The decorated function")
                raise TypeError(
                    f"{name} returned a {type(pipeline).__name__}. Return a Pipeline. For a DALI graph, return "
                    "restrike.data.dali.DALIPipeline(graph, output_map=[...])."
                )
            pipeline = pipeline.replace(**{name: kwargs[name] for name in _OVERRIDES if kwargs.get(name) is not None})
            source = self._source(pipeline, kwargs.get("device_id"))
            return self.iterator_class(source, self.output_map, kwargs.get("checkpoints"))

        return make_iterator


def data_iterator(
    pipeline_fn: PipelineFunction | None = None,
    *,
    output_map: Sequence[str] | None = None,
    sharding: Shardings | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Any:
    """Makes a function that returns a `Pipeline` return an iterator of JAX arrays. Use it bare or with arguments.

    >>> from restrike.data import readers
    >>> @data_iterator(output_map=["x"])
    ... def numbers(count):
    ...     return Pipeline(readers.arrays(x=range(count)))
    >>> [batch["x"].tolist() for batch in numbers(4, batch_size=2)]
    [[0, 1], [2, 3]]

    The decorated function also takes `batch_size` (the global batch), `num_threads` and `seed`, which replace the
    pipeline's; `device_id`, a place in `jax.local_devices()`; and `checkpoints`, from an iterator's `checkpoints()`.

    Args:
        pipeline_fn: The function.
        output_map: The fields to yield. All of them by default.
        sharding: Gives global arrays: one `jax.sharding.Sharding`, or a dict with one for each field.
        devices: Gives `pmap`'s layout, `[devices, rows per device, ...]`. It cannot be given with `sharding`.
    """
    decorator = _Decorator(DataIterator, output_map, sharding, devices)
    return decorator if pipeline_fn is None else decorator(pipeline_fn)


def peekable_data_iterator(
    pipeline_fn: PipelineFunction | None = None,
    *,
    output_map: Sequence[str] | None = None,
    sharding: Shardings | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Any:
    """As `data_iterator`, and the iterator also has `peek()`, `peek_async()` and `element_spec`, as CLU's do.

    For example:

        @peekable_data_iterator(output_map=["x"])
        def numbers():
            return Pipeline(readers.arrays(x=range(8)), batch_size=4)

        assert numbers().element_spec["x"].shape == (4,)

    Args:
        pipeline_fn: A function that returns a `Pipeline`.
        output_map: The fields to yield. All of them by default.
        sharding: As for `data_iterator`.
        devices: As for `data_iterator`.
    """
    decorator = _Decorator(PeekableDataIterator, output_map, sharding, devices)
    return decorator if pipeline_fn is None else decorator(pipeline_fn)


def _check_distinct(name: str, values: object, kind: type, wanted: str) -> None:
    if not isinstance(values, list | tuple) or not all(isinstance(value, kind) for value in values):
        raise TypeError(f"{name}={values!r} cannot be used. Pass a list of {wanted}.")
    if not values or len(set(values)) < len(values):
        raise ValueError(f"{name}={values!r} is empty or repeats itself. Pass a list of distinct {wanted}.")
