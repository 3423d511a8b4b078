"""Acts on a module whenever it is imported, without importing it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType


@contextmanager
def on_import(names: Collection[str], callback: Callable[[ModuleType], None]) -> Iterator[None]:
    """Calls `callback` with each of these modules that is imported already, or gets imported inside the block."""
    for name in [name for name in names if name in sys.modules]:
        callback(sys.modules[name])
    sys.meta_path.insert(0, watcher := _Watcher(names, callback))
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, names: Collection[str], callback: Callable[[ModuleType], None]) -> None:
        self._names, self._callback, self._is_searching = names, callback, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path and module.__name__ == name:
                    self._callback(module)

            spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec
