"""Every public name, argument and flag of a release keeps working. Adding to them is fine."""

import importlib
import json
from pathlib import Path

import pytest

from released import interface

RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("*.json"))}


def released(kind):
    return [(version, name) for version, listed in RELEASES.items() for name in listed[kind]]


def broken_by(now, before):
    """The parameters that make a call, written for the signature `before`, fail or mean something else."""
    positional = [one for one in before if one[0] not in ".*"]
    moved = [one for at, one in enumerate(positional) if not accepts(now[at : at + 1], one)]
    lost = [one for one in before if one not in positional and not accepts(now, one)]
    known = {one.lstrip(".").partition("=")[0] for one in before}
    return moved + lost + [one for one in now if "=" not in one and one[0] != "*" and one.lstrip(".") not in known]


def accepts(now, parameter):
    """A parameter may gain a default, and a keyword-only one may become positional too."""
    forms = {parameter, parameter.removeprefix(".")}
    return any(one in forms or one.partition("=")[0] in forms for one in now)


@pytest.mark.parametrize(("version", "name"), released("names"))
def test_a_name_keeps_its_attributes_and_parameters(version, name):
    if "jax" in name.lower():
        pytest.importorskip("optax", reason="needs the jax extra")
    thing = interface.resolve(name)
    package, _, attribute = name.removesuffix("()").partition(":")
    assert name in interface.OUTSIDE_ALL or attribute in importlib.import_module(package).__all__
    now, before = interface.describe(thing), RELEASES[version]["names"][name]
    # An override may go, if the method is still inherited.
    assert [member for member in before if member not in now and not hasattr(thing, member)] == []
    methods = [member for member in before if before[member] is not None and member in now]
    assert [member for member in methods if now[member] is None] == []
    assert {member: broken for member in methods if (broken := broken_by(now[member], before[member]))} == {}


@pytest.mark.parametrize(("version", "command"), released("commands"))
def test_a_command_keeps_its_flags(version, command):
    assert set(RELEASES[version]["commands"][command]) <= set(interface.flags(command))


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (["a", "b=1", ".c=2"], []),
        (["a=0", "b=1", "c=2", ".d=3", "**"], []),
        (["b=1", "a=0", ".c=2"], ["a", "b=1"]),
        (["a", ".b=1", ".c=3"], ["b=1", ".c=2"]),
        (["a", "b", ".c=2", ".d"], ["b=1", ".d"]),
    ],
)
def test_only_additions_to_a_signature_pass(now, broken):
    assert broken_by(now, ["a", "b=1", ".c=2"]) == broken
