"""How much of a sweep to run: a sample by default, and all of it under `pytest --all`."""

import os
import random

import pytest

ALL = "RESTRIKE_TEST_ALL"  # in the environment, so that processes started by a test see it too


def exhaustive():
    return os.environ.get(ALL) == "1"


def sample(cases, count=2):
    """All cases under --all, else `count` of them."""
    return list(cases) if exhaustive() else spread(cases, count)


def spread(cases, count):
    """One case from each of `count` equal stretches. The test's name picks them, so each test keeps its own choice."""
    cases = list(cases)
    if len(cases) <= count:
        return cases
    rng = random.Random(os.environ.get("PYTEST_CURRENT_TEST", "").rpartition("::")[2])
    return [rng.choice(cases[n * len(cases) // count : (n + 1) * len(cases) // count]) for n in range(count)]


def examples(count):
    """Hypothesis's `max_examples`: `count` under --all, else a quarter of it."""
    return count if exhaustive() else max(2, count // 4)


def slow(*values):
    """A case of `parametrize` that runs only under --all."""
    return pytest.param(*values, marks=pytest.mark.slow)
