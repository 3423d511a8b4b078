"""Where an iterator that Restrike 0.1 pickled looks for its class."""

from restrike.data.pipeline import PipelineIterator as PipelineIterator
