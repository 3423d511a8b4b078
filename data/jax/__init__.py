"""Pipelines as iterators of JAX arrays, sharded and resumable. Imports neither torch nor Lightning."""

from restrike.data.jax.decorators import data_iterator, peekable_data_iterator
from restrike.data.jax.iterators import ArraySpec, DataIterator, PeekableDataIterator

__all__ = ["ArraySpec", "DataIterator", "PeekableDataIterator", "data_iterator", "peekable_data_iterator"]
