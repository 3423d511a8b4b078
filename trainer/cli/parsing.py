"""Runs jsonargparse, and cuts its report on a bad setting down to the setting and the cause."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jsonargparse

from restrike._lightning import NAMESPACE, NAMESPACES
from restrike.cli.errors import InputError

_KEY = re.compile(r'Parser key "(.+)":$')
_CLASS = re.compile(r"Problem with given class_path '(.+)':$")
_FILLER = ("Does not validate against", "Subtypes:", "Errors:", "Given value", "Subclass types expect")
_WRONG_KIND = ("Expected a <class 'NoneType'>", "Expected a <class 'collections.abc.")


@contextlib.contextmanager
def parser_settings() -> Iterator[None]:
    # A parameter with no annotation may be given a `class_path` too, as in `readers.dataset`.
    jsonargparse.set_parsing_settings(instantiate_subclass_spec_in_any=True)
    with warnings.catch_warnings():
        # These are about LightningCLI's calls, which a user cannot change.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=r".*(\.cli|jsonargparse)")
        yield


def parse(parser: Any, flags: Sequence[str]) -> Any:
    try:
        return parser.parse_args(list(flags))
    except jsonargparse.ArgumentError as error:
        raise InputError(_explained(str(error))) from None


def _explained(report: str) -> str:
    setting, cause = _deepest_cause(report)
    if "does not correspond to a subclass" in cause:
        other = next(namespace for namespace in NAMESPACES if namespace != NAMESPACE)
        cause += f". Name one from `{NAMESPACE}`; if all your classes use `{other}`, set RESTRIKE_LIGHTNING={other}"
    elif "No module named" in cause:
        cause += ". Install it, or run the command in the folder that holds it"
    elif "is not accepted" in cause or "nrecognized arguments" in cause:
        cause += ". Check the spelling; --print_config shows the names"
    return f"{setting}: {cause}" if setting else cause


def _deepest_cause(report: str) -> tuple[str, str]:
    """The report is an indented tree of each type that each value might have had. The meant one got furthest."""
    headings: list[tuple[int, str | None]] = []  # the indent, and the key if it names one
    causes = []
    for line in report.splitlines():
        text = line.lstrip(" -")
        indent = len(line) - len(text)
        headings = [heading for heading in headings if heading[0] < indent]
        if key := _KEY.search(text):
            headings.append((indent, key[1]))
        elif _CLASS.match(text):
            headings.append((indent, None))
        elif text and headings and not text.startswith(_FILLER):
            keys = [key for _, key in headings if key]
            causes.append(((len(keys), len(headings), not text.startswith(_WRONG_KIND)), ".".join(keys), text))
    if not causes:
        return "", report
    best = max(causes, key=lambda cause: cause[0])
    simple = [cause for rank, _, cause in causes if rank == best[0] and cause.startswith("Expected a <class")]
    if len(simple) > 1 and best[2] in simple:
        return best[1], "Expected " + " or ".join(dict.fromkeys(cause.split("'")[1] for cause in simple))
    return best[1], best[2]
