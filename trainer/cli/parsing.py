"""Shortens jsonargparse's report on a bad setting to the setting and the cause."""

import contextlib
import re
import traceback
from collections.abc import Iterator

import jsonargparse
import yaml

from restrike.cli.errors import InputError, passed_through_users_code
from restrike.cli.repeated_keys import repeated_key
from restrike.compat.lightning import NAMESPACE, OTHER_NAMESPACE

_KEY = re.compile(r'Parser key "(.+?)":\s*')
_CLASS = re.compile(r"Problem with given class_path '.+':$")
_UNION = "Does not validate against any of the Union subtypes"
_FILLER = (_UNION, "Subtypes:", "Errors:", "Given value", "Expected a path but", "Expected a <class 'NoneType'>")
_EXPECTED = re.compile(
    r"Expected an? (?:<class '(?:[\w.]+\.)?(\w+)'>|typing\.Literal\[(.+)\]|tuple with (\d+) elements)"
    r"(?:\. Got value.*)?$"
)
_IN_CALLABLE = re.compile(r"Type .+? expects a function or a callable class: ")  # then comes the error of an op
_WHOLE_ENTRY = re.compile(r"\.? Got value: Namespace\(.*")
_IN_YAML = {
    **{"int": "an integer", "float": "a number", "str": "a string", "bool": "true or false"},
    **dict.fromkeys(("tuple", "list", "Sequence"), "a list, written as [a, b]"),
    **dict.fromkeys(("dict", "Mapping"), "a mapping, written as {key: value}"),
}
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
    "dot import path": "Name a class or a function with its module, such as models.Net or restrike.data.ops.Decode.",
    "Key must be a string": "Write a list in square brackets, as in [0.5, 0.5], and not in round ones.",
    "Unable to load config": "Give a mapping of settings, or the path of a YAML file.",
    "unrecognized arguments": "Check the spelling; --print_config shows the names.",
    "arguments are required": "Give each in the file that -c names, or as a flag.",
}


@contextlib.contextmanager
def reading_config() -> Iterator[None]:
    """For parsing a config and for building its objects."""
    # A parameter with no annotation may be given a `class_path` too, as in `readers.dataset`.
    jsonargparse.set_parsing_settings(instantiate_subclass_spec_in_any=True)
    try:
        with _refusing_repeated_keys():
            yield
    except InputError:
        raise
    except jsonargparse.ArgumentError as error:
        raise InputError(_explained(str(error))) from None
    except Exception as error:
        if not passed_through_users_code(error):  # so far only the settings can be at fault, whatever the error's type
            raise InputError(_class_that_raised(error) + _explained(str(error) or repr(error))) from None
        if not str(error).startswith(_UNION):
            raise
        raise RuntimeError("A class that the config names failed. Its error is the first one above.") from error


@contextlib.contextmanager
def _refusing_repeated_keys() -> Iterator[None]:
    """In all that the parser reads: also a flag's value, and a file that a config names."""
    stock, found = jsonargparse.get_loader("yaml"), []

    def load(text: str) -> object:
        found.append(repeated_key(text, f"the settings that start with {text.strip()[:30]!r}"))
        return stock(text)  # the parser would take an error for a sign to try another type

    jsonargparse.set_loader("yaml", load, (yaml.YAMLError,))
    try:
        yield
    finally:
        jsonargparse.set_loader("yaml", stock, (yaml.YAMLError,))
    if message := next(filter(None, found), None):
        raise InputError(message)


def _class_that_raised(error: BaseException) -> str:
    """Such as "RandomCrop: ", since a config may have a `size` in many places."""
    while error.__cause__:
        error = error.__cause__
    name, is_called_by_parser = "", False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if is_called_by_parser and frame.f_code.co_name == "__init__":
            name = type(frame.f_locals.get("self")).__name__
        is_called_by_parser = frame.f_globals.get("__name__", "").startswith("jsonargparse")
    return f"{name}: " if name else ""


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
        text = _WHOLE_ENTRY.sub("", _IN_CALLABLE.sub("", text))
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
    if types := [_in_words(*match.groups()) for _, text in deepest if (match := _EXPECTED.match(text))]:
        cause = f"the value is of the wrong type. Pass {' or '.join(dict.fromkeys(types))}."
    return setting, cause


def _in_words(kind: str | None, choices: str | None, length: str | None) -> str:
    return _IN_YAML.get(kind, kind) if kind else choices or f"a list of {length} values"
