"""Ops: callables `op(sample, rng) -> sample` that a pipeline applies in turn."""
