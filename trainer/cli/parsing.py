"""Shortens jsonargparse's report on a bad setting to the setting and the cause."""

import contextlib
import re
from collections.abc import Iterator

import jsonargparse

from restrike.cli.errors import InputError, is_input_error
from restrike.compat.lightning import NAMESPACE, OTHER_NAMESPACE

_KEY = re.compile(r'Parser key "(.+?)":\s*')
_CLASS = re.compile(r"Problem with given class_path '.+':$")
_UNION = "Does not validate against any of the Union subtypes"
_FILLER = (_UNION, "Subtypes:", "Errors:", "Given value", "Expected a path but", "Expected a <class 'NoneType'>")
_EXPECTED = re.compile(r"Expected an? (?:<class '(?:[\w.]+\.)?(\w+)'>|typing\.Literal(.+))(?:\. Got value.*)?$")
_ADVICE = {
    "does not correspond to a subclass": (
        f"Name one built on `{NAMESPACE}`, or if all are built on `{OTHER_NAMESPACE}`, "
        f"set RESTRIKE_LIGHTNING={OTHER_NAMESPACE}."
    ),
    "does not implement protocol": "Name a reader's class, a reader, or a function annotated to return one.",
    "No module named": "Install it, or run the command in the folder that holds it.",
    "Option 'fit.": "A config has no `fit:` section. Move its keys to the top level.",
    "is not accepted": (
        "Check the spelling and the indentation; --print_config shows the names. A class is named by `class_path`, "
        "and its arguments go under `init_args`."
    ),
    "unrecognized arguments": "Check the spelling; --print_config shows the names.",
    "arguments are required": "Give each in the file that -c names, or as a flag.",
}


@contextlib.contextmanager
def reading_config() -> Iterator[None]:
    """For parsing a config and for building its objects."""
    # A parameter with no annotation may be given a `class_path` too, as in `readers.dataset`.
    jsonargparse.set_parsing_settings(instantiate_subclass_spec_in_any=True)
    try:
        yield
    except jsonargparse.ArgumentError as error:
        raise InputError(_explained(str(error))) from None
    except ValueError as error:
        if not str(error).startswith(_UNION):
            raise
        if is_input_error(error):
            raise InputError(_explained(str(error))) from None
        raise RuntimeError("A class that the config names failed. Its error is the first one above.") from error


def _explained(report: str) -> str:
    setting, cause = _deepest_cause(report)
    advice = next((advice for sign, advice in _ADVICE.items() if sign in cause), None)
    return (f"{setting}: " if setting else "") + (f"{cause.rstrip('.')}. {advice}" if advice else cause)


def _deepest_cause(report: str) -> tuple[str, str]:
    """The report is a tree of every type that was tried for each value. The deepest is the one the user meant."""
    if _UNION not in report and not _KEY.match(report):
        return "", report
    headings: list[tuple[int, str | None]] = []  # the indent, and the key if it names one
    causes: dict[tuple[int, int, bool], list[tuple[str, str]]] = {}
    for line in report.splitlines():
        if not (text := line.lstrip(" -")):
            continue
        indent = len(line) - len(text)
        headings = [heading for heading in headings if heading[0] < indent]
        if key := _KEY.match(text):
            headings.append((indent, key[1]))
            text = text[key.end() :]
        if _CLASS.match(text):
            headings.append((indent, None))
        elif text and not text.startswith(_FILLER):
            keys = [key for _, key in headings if key]
            depth = (len(keys), len(headings), not _EXPECTED.match(text))
            causes.setdefault(depth, []).append((".".join(keys), text))
    if not causes:
        return "", report
    deepest = causes[max(causes)]
    setting, cause = deepest[0]
    if types := [match[1] or match[2] for _, text in deepest if (match := _EXPECTED.match(text))]:
        cause = f"the value is of the wrong type. Pass {' or '.join(dict.fromkeys(types))}."
    return setting, cause
