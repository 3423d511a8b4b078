"""Every process that a test starts runs this first. A third of the time to import Lightning is garbage collection."""

import gc

gc.set_threshold(100_000)
