"""Lets a config name classes from the working directory, built on either of Lightning's namespaces."""

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml


@contextlib.contextmanager
def importable_user_code(flags: Sequence[str]) -> Iterator[None]:
    """To be entered before Lightning is imported: the first import decides the namespace, so it must be the user's."""
    folder = os.getcwd()  # not "", since the parser changes directory while it reads a config
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        for class_path in _class_paths(flags):
            if isinstance(class_path, str) and (module := class_path.rpartition(".")[0]):
                with contextlib.suppress(ImportError, TypeError):  # the parser will explain
                    importlib.import_module(module)
        yield
    finally:
        sys.path.remove(folder)


def _class_paths(flags: Sequence[str]) -> list[Any]:
    """Those of the model and the data module, as far as a glance at the flags and the files shows them."""
    glance = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    glance.add_argument("-c", "--config", nargs="?", action="append", default=[])
    for key in ("model", "data"):
        glance.add_argument(f"--{key}", f"--{key}.class_path", nargs="?")
    given = glance.parse_known_args(flags)[0]
    configs = [_mapping_in(path) for path in given.config]
    paths = []
    for key in ("model", "data"):
        values = [value for value in (*(config.get(key) for config in configs), getattr(given, key)) if value]
        for value in values:
            if isinstance(value, str):
                value = _mapping_in(value) or {"class_path": value}
            paths.append(value.get("class_path") if isinstance(value, dict) else None)
    return paths


def _mapping_in(path: str | None) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError):  # the parser will explain
        if path and os.path.isfile(path) and isinstance(content := yaml.safe_load(Path(path).read_bytes()), dict):
            return content
    return {}
