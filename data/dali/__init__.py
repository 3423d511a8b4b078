"""NVIDIA DALI graphs as resumable pipelines. DALI itself is imported only when a graph is built."""

from restrike.data.dali.pipeline import DALIIterator, DALIPipeline

__all__ = ["DALIIterator", "DALIPipeline"]
