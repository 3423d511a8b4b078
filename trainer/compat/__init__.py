"""Every use of the private names of Lightning, torchmetrics and torch, outside data loaders.

Stock callbacks and the Tuner read and write the internals of Lightning's loops. So each of our loops has a facade
here: a stock loop object that keeps Lightning's counters under Lightning's names, and hands the running to our loop.
"""
