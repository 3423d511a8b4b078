"""Finds out which value of a changed setting training uses, and makes the saved hyperparameters say the same."""

import ast
import copy
import math
from contextlib import suppress
from typing import Any

from restrike.compat.lightning import CheckpointDict
from restrike.state.setup.description import HYPERPARAMETER_KEYS
from restrike.state.setup.differences import HYPERPARAMETER, Difference, are_equal
from restrike.state.setup.values import Texts


def overridden(changed: list[Difference], given: Texts, restored: Texts) -> Texts:
    """The value in force of each changed setting that loading has replaced, read from the objects themselves."""
    replaced = {name: text for name, text in restored.items() if not are_equal(given.get(name, text), text)}
    kept = {one.name: replaced[one.name] for one in changed if one.name in replaced}
    # A hyperparameter is known to feed a setting or a buffer only by their equal values.
    for one in (one for one in changed if one.name.startswith(("hparams.", "datamodule.hparams.", "module."))):
        fed = [name for name in replaced if _is_close(given[name], one.now)]
        if any(_is_close(replaced[name], one.before) or name.endswith(".lr") for name in fed):
            kept[one.name] = one.before
    return kept


def correct_hyperparameters(checkpoint: CheckpointDict, values: Texts) -> None:
    """Lightning has written those that the module was given."""
    for name, text in values.items():
        match = HYPERPARAMETER.match(name)
        assert match is not None
        key, (*parents, last) = HYPERPARAMETER_KEYS[match[1]], match[2].split(".")
        with suppress(LookupError, ValueError, SyntaxError, TypeError, AttributeError):  # then only `changes` says it
            owner = checkpoint[key] = copy.copy(checkpoint[key])
            for parent in parents:
                _members(owner)[parent] = copy.copy(_members(owner)[parent])
                owner = _members(owner)[parent]
            _members(owner)[last] = ast.literal_eval(text)


def _members(owner: Any) -> Any:
    return owner if hasattr(owner, "keys") else vars(owner)


def _is_close(one: str, other: str) -> bool:
    with suppress(ValueError):
        return math.isclose(float(one), float(other), rel_tol=1e-6)
    return one == other
