"""What stock callbacks and the Tuner see of our loops, and what our loops see of Lightning's internals.

Each facade is a stock loop object that keeps Lightning's counters under Lightning's names, and hands the running to
one of our loops. Those loops use only the public names here.
"""
