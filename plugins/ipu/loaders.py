"""Turns a loader of micro-batches into a loader of host batches."""

import sys
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from restrike.compat.lightning import MisconfigurationException, length_or_none, rank_zero_warn
from restrike.data import Pipeline, PipelineIterator
from restrike.data.dali import DALIIterator, DALIPipeline
from restrike.data.sources import has_state
from restrike.data.sources.parts import is_map_style
from restrike.data.sources.sharding import with_batches
from restrike.data.sources.workers import is_stock, iterates_as_torch_does
from restrike.plugins.ipu.grouping import (
    GroupedBatches,
    GroupedIndices,
    StatefulGroupedBatches,
    batch_size_of,
    samples_in,
)
from restrike.plugins.ipu.layout import Layout


def regrouped(loader: Any, layout: Layout, stage: str) -> Any:
    """Training drops an incomplete host batch. The other stages keep every sample."""
    if (poptorch := sys.modules.get("poptorch")) and isinstance(loader, poptorch.DataLoader):
        _check_poptorch_loader(loader, layout, stage)
        return _safe_from_rebuilding(loader, stage)
    training = stage == "train"
    if isinstance(loader, Pipeline | PipelineIterator | DALIPipeline | DALIIterator):
        return _regrouped_pipeline(loader, layout, training)
    if not iterates_as_torch_does(loader) or loader.batch_sampler is None:
        kind = StatefulGroupedBatches if has_state(loader) else GroupedBatches
        return _grouped(kind, loader, layout, training)
    if not is_stock(loader.batch_sampler, BatchSampler):
        return with_batches(loader, _grouped(GroupedIndices, loader.batch_sampler, layout, training))
    larger = _with_larger_batches(loader, layout, training)
    return larger if is_map_style(loader) else _safe_from_rebuilding(larger, stage)


def _safe_from_rebuilding(loader: DataLoader[Any], stage: str) -> Any:
    """For prediction Lightning builds each DataLoader anew, and gets the batch size of these two kinds wrong."""
    return GroupedBatches(loader, 1, training=False) if stage == "predict" else loader


def _regrouped_pipeline(given: Any, layout: Layout, training: bool) -> Any:
    is_recipe = isinstance(given, Pipeline | DALIPipeline)
    pipeline = given if is_recipe else given.pipeline
    if training:
        samples = len(pipeline.reader) if isinstance(pipeline, Pipeline) else pipeline.iterator().num_samples
        _report_remainder(samples, pipeline.batch_size, layout)
    rows = pipeline.batch_size * layout.micro_batches
    pipeline = pipeline.replace(batch_size=rows, last_batch="drop" if training else "partial")
    return pipeline if is_recipe else pipeline.iterator(given.output, given.shard_id, given.num_shards, given.device)


def _with_larger_batches(loader: DataLoader[Any], layout: Layout, training: bool) -> DataLoader[Any]:
    """A stock batch sampler again, so that the position stays a count of samples, valid under any layout."""
    batches: Any = loader.batch_sampler
    if training:
        samples = length_or_none(batches.sampler if is_map_style(loader) else loader.dataset)
        _report_remainder(samples, batches.batch_size, layout)
    rows = batches.batch_size * layout.micro_batches
    larger = with_batches(loader, type(batches)(batches.sampler, rows, training))
    vars(larger).update(batch_size=rows, drop_last=training)  # a loader over a stream goes by these
    return larger


def _grouped(kind: type, batches: Any, layout: Layout, training: bool) -> Any:
    if training and (samples := samples_in(batches)) is not None:
        _report_remainder(samples, batch_size_of(batches), layout)
    elif training and (length := length_or_none(batches)) is not None:
        _report_remainder(length, None, layout)
    return kind(batches, layout.micro_batches, training=training)


def _report_remainder(length: int | None, micro_batch: int | None, layout: Layout) -> None:
    """`length` counts samples, or batches if their size is unknown."""
    unit, host_batch = "samples" if micro_batch else "batches", (micro_batch or 1) * layout.micro_batches
    arithmetic = layout.arithmetic(micro_batch)
    if length is None:
        rank_zero_warn(f"Training drops what is left of the stream after its last whole host batch ({arithmetic}).")
    elif length < host_batch:
        raise MisconfigurationException(
            f"The training data has {length} {unit}, fewer than one host batch: {arithmetic}. Lower the batch size, "
            "device_iterations, accumulate_grad_batches or ipus."
        )
    elif length % host_batch:
        rank_zero_warn(
            f"Training drops {length % host_batch} of {length} {unit} in each epoch, which do not fill a host batch "
            f"({arithmetic})."
        )


def _check_poptorch_loader(loader: Any, layout: Layout, stage: str) -> None:
    name = f"The {stage} loader, a poptorch.DataLoader,"
    if loader.combinedBatchSize is not None:
        layout.check(loader.options, name)
        if loader.batch_size is None and layout.micro_batches > 1:
            raise MisconfigurationException(
                f"{name} has a batch_sampler, so its len() is {layout.micro_batches} times the host batches that it "
                "gives. Pass the batch_sampler to a torch DataLoader instead."
            )
    samples = samples_in(loader)
    if samples is not None and stage == "train":
        _report_remainder(samples, loader.batch_size // layout.micro_batches, layout)
        if samples % loader.batch_size and not loader.drop_last:
            raise MisconfigurationException(f"{name} ends in a short host batch. Pass drop_last=True.")
    elif samples is not None and loader.drop_last and (lost := samples % loader.batch_size):
        rank_zero_warn(f"{name} drops its last {lost} samples. Pass drop_last=False, and they run on the host.")
