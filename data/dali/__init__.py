"""NVIDIA DALI graphs as resumable pipelines. DALI itself is imported only when a graph is built."""

from restrike.data.dali.iterator import DALIIterator
from restrike.data.dali.pipeline import DALIPipeline

__all__ = ["DALIIterator", "DALIPipeline"]
