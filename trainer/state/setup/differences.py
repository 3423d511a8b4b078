"""Compares two set-ups, and rates each difference."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypedDict

from restrike.compat.lightning import CheckpointDict, pl
from restrike.state.schema import KEY
from restrike.state.setup.values import Texts, is_incidental, texts_of

ROW = "setup"  # its key in the table of components
ABSENT = "not set"
_MOST_LAYERS = 8  # in a message

HYPERPARAMETER = re.compile(r"((?:datamodule\.)?hparams)\.(.*)", re.DOTALL)
# Where it counts that only one set-up has the name. Elsewhere that comes with a changed class or a library's update.
_MAY_COME_AND_GO = re.compile(r"(?:datamodule\.)?hparams\.|layers\.|(?:optimizer|scheduler)\d+$")
# Attributes of the user's objects. They are state, and no setting, if the run itself changes them.
_MAY_BE_STATE = re.compile(r"module\.|layers\.|datamodule\.(?!hparams\.)|loader\d+\.(?!.*sampler\.indices$)")
# A resume is made to handle these, or checks them itself.
_HANDLED = re.compile(
    r"trainer\.limit_train_batches|loader\d+\.fingerprint\.|(?:loader\d+|module|datamodule)\.(?!hparams).*batch_size$"
)
_FOLLOWS_THE_RANKS = re.compile(r"loader\d|.*batch_size$|.*\.rank$")


class SetupState(TypedDict):
    settings: Texts  # as they were given, before a checkpoint or training changed anything
    incidental: Texts  # likewise: paths, times and the like
    at_save: Texts  # those of both that had another value by the time of the save
    overridden: Texts  # the hyperparameters that a checkpoint kept at an earlier value, with that value
    changes: list[str]  # what the resumes of this run found changed, and which values they used


class Weight(Enum):
    INCIDENTAL = auto()  # a seed, a limit, a number of workers: named only if the resume trains nothing
    LABEL = auto()  # a path, a time or an id among the hyperparameters: a warning, but never an error
    HANDLED = auto()  # an error if the resume trains nothing
    SETTING = auto()  # that too, and else a warning


@dataclass(frozen=True)
class Difference:
    name: str
    before: str
    now: str
    weight: Weight

    def __str__(self) -> str:
        return f"{self.name} was {self.before} and is now {self.now}"

    @property
    def makes_another_run(self) -> bool:
        return self.weight in (Weight.HANDLED, Weight.SETTING)


def state_of(texts: Texts) -> SetupState:
    state = SetupState(settings={}, incidental={}, at_save={}, overridden={}, changes=[])
    for name, text in texts.items():
        (state["incidental"] if _is_incidental(name, text) else state["settings"])[name] = text
    return state


def compare(saved: SetupState, given: Texts) -> list[Difference]:
    """A value that the saved run had at its save is no difference: the objects may be those that it trained with."""
    before, at_save = saved["settings"] | saved["incidental"], saved["at_save"]
    other_ranks, other_torch = (before.get(name) != given.get(name) for name in ("trainer.world_size", "torch"))
    differences = []
    for name in before | given:
        old, new = before.get(name, ABSENT), given.get(name, ABSENT)
        if are_equal(old, new) or new == at_save.get(name) or (name in at_save and _MAY_BE_STATE.match(name)):
            continue
        if ABSENT in (old, new) and not _MAY_COME_AND_GO.match(name):
            continue
        if name in saved["incidental"] or _is_incidental(name, new) or (other_ranks and _FOLLOWS_THE_RANKS.match(name)):
            weight = Weight.LABEL if HYPERPARAMETER.match(name) else Weight.INCIDENTAL
        elif (other_torch and name.startswith("layers.")) or (_MAY_BE_STATE.match(name) and "None" in (old, new)):
            weight = Weight.INCIDENTAL  # a new torch may print a layer in another way, and None may await its set-up
        else:
            weight = Weight.HANDLED if _HANDLED.match(name) else Weight.SETTING
        differences.append(Difference(name, old, new, weight))
    # The settings of one class say nothing about another's.
    replaced = tuple(f"{one.name}." for one in differences if re.fullmatch(r"scheduler\d+", one.name))
    return [one for one in differences if not one.name.startswith(replaced)]


def files_differ(first: CheckpointDict, second: CheckpointDict) -> bool:
    """Whether two checkpoints come from different set-ups. False unless both hold a description."""
    one, other = _description_in(first), _description_in(second)
    differences = compare(one, other["settings"] | other["incidental"]) if one and other else []
    return any(found.makes_another_run for found in differences)


def early_differences(module: pl.LightningModule, checkpoint: CheckpointDict) -> set[str]:
    """The names of those in the class and the hyperparameters, which are known before any hook has run."""
    saved, given = _description_in(checkpoint), {"module": type(module).__name__, **texts_of("hparams", module.hparams)}
    differences = compare(saved, given) if saved else []
    return {found.name for found in differences if found.makes_another_run and found.name in given}


def listed(lines: Iterable[object]) -> str:
    """Each line starts with the name of its setting. Another architecture may differ in every layer."""
    texts = [str(line) for line in lines]
    left_out = [text for text in texts if text.startswith("layers.")][_MOST_LAYERS:]
    shown = [text for text in texts if text not in left_out] + [f"{len(left_out)} more layers differ"] * bool(left_out)
    return "".join(f"\n- {text}" for text in shown)


def are_equal(one: str, other: str) -> bool:
    return one.removesuffix(".0") == other.removesuffix(".0")


def _description_in(checkpoint: CheckpointDict) -> SetupState | None:
    with suppress(LookupError, TypeError):
        return checkpoint[KEY]["ranks"][0]["components"][ROW]
    return None


def _is_incidental(name: str, text: str) -> bool:
    # The digest of a long list leaves out the files' folders.
    is_listing = name.startswith("loader") and bool(re.match(r"(?:\d+ items|\[[\d, ]+\] values) #x", text))
    is_exact = name.startswith("layers.") or ".fingerprint." in name or is_listing
    return name in ("seed", "torch") or (not is_exact and is_incidental(name, text))
