"""Lets a config name classes from the working directory, built on either of Lightning's namespaces."""

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence

import yaml

from restrike.cli.errors import InputError
from restrike.cli.repeated_keys import repeated_key


@contextlib.contextmanager
def importable_user_code(flags: Sequence[str]) -> Iterator[None]:
    """To be entered before Lightning is imported: the first import decides the namespace, so it must be the user's."""
    folder = os.getcwd()  # not "", since the parser changes directory while it reads a config
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        for class_path in list(_class_paths(flags)):  # every file is checked before any code runs
            if isinstance(class_path, str) and (module := class_path.rpartition(".")[0]):
                with contextlib.suppress(ImportError, TypeError):  # the parser will explain
                    importlib.import_module(module)
        yield
    finally:
        sys.path.remove(folder)


def _class_paths(flags: Sequence[str]) -> Iterator[object]:
    """Those of the model and the data module, as far as the flags and the files show them without the full parser."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", nargs="?", action="append", default=[])
    for key in ("model", "data"):
        parser.add_argument(f"--{key}", f"--{key}.class_path", nargs="?")
    given = parser.parse_known_args(flags)[0]
    configs = [_mapping_in(path) for path in given.config]
    for key in ("model", "data"):
        for value in (*(config.get(key) for config in configs), getattr(given, key)):
            if isinstance(value, str):
                if value.endswith(".py"):
                    raise InputError(f"{key}: {value} is a file. Name a class in it, such as models.Net for models.py.")
                value = _mapping_in(value) or {"class_path": value}
            if isinstance(value, dict):
                yield value.get("class_path")


def _mapping_in(path: str | None) -> dict[str, object]:
    """Refuses a file that is not YAML settings, since the parser's own error would not name it."""
    if not path or not os.path.isfile(path):
        return {}
    try:
        with open(path, encoding="utf-8-sig") as file:
            content = yaml.safe_load(text := file.read())
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Name a YAML file, saved as UTF-8.") from None
    except yaml.YAMLError as error:
        cause = " ".join(line.strip() for line in str(error).splitlines() if not line.startswith("    "))
        cause = cause.replace('"<unicode string>", ', "").rstrip(":")
        raise InputError(f"{path} is not valid YAML: {cause}. Correct it, and indent with spaces.") from None
    if message := repeated_key(text, path):
        raise InputError(message)
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings. Write keys such as `model:` and `trainer:` in it.")
    return content
