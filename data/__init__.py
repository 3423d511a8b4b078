"""Data pipelines whose position is two numbers, so that they resume exactly under any threads, shards or batch size."""

from typing import TYPE_CHECKING

from restrike.data import ops, readers
from restrike.data.images.extensions import extensions_in_use
from restrike.data.pipeline import Pipeline, PipelineIterator
from restrike.data.stacking import stack

if TYPE_CHECKING:
    from restrike.data.datamodule import PipelineDataModule

__all__ = ["Pipeline", "PipelineDataModule", "PipelineIterator", "extensions_in_use", "ops", "readers", "stack"]


def __getattr__(name: str) -> object:
    # The data module subclasses Lightning's, and users of NumPy or JAX should not wait for that import.
    if name == "PipelineDataModule":
        from restrike.data.datamodule import PipelineDataModule

        return PipelineDataModule
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
