"""Decides which modules' code goes to workers by value, with the globals that it uses, and not by name."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FunctionType

import cloudpickle

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


class ModulesByValue(contextlib.ExitStack):
    """Those that a worker could not or must not import, and with `users_too`, all that are not installed libraries.

    A script may have changed a global of its own modules, and a worker that only imported them would not know.

    Attributes:
        importable: The modules sent by value that a worker can import too, as their code may rely on what that does.
    """

    def __init__(self, *, users_too: bool) -> None:
        super().__init__()
        self.importable: list[str] = []
        self._users_too = users_too
        self._seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        # Importing one of these would run the script again.
        frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>"]
        self._running = {frame.f_globals.get("__name__") for frame in frames}

    def note(self, name: str, value: object) -> None:
        """To be called before `value`, which belongs to the module `name`, is pickled."""
        if name not in self._seen and (module := sys.modules.get(name)) is not None:
            self._seen.add(name)
            top = name.partition(".")[0]
            if module.__name__ != name or top == "restrike" or top in sys.stdlib_module_names:
                return
            if name not in self._running and _can_be_imported(top, (os.getcwd(), *sys.path)):
                file = getattr(module, "__file__", None) or ""
                if not (self._users_too and file.endswith(".py") and _LIBRARY_FOLDERS.isdisjoint(file.split(os.sep))):
                    return
                self.importable.append(name)
            cloudpickle.register_pickle_by_value(module)
            self.callback(cloudpickle.unregister_pickle_by_value, module)
        if (
            isinstance(value, FunctionType)
            and name in self.importable
            and {"globals", "eval"} & {*value.__code__.co_names}
        ):
            raise TypeError(f"{value.__qualname__} looks up globals by name")


def code_in_file(file: str, make: Callable[..., CodeType], arguments: tuple[object, ...]) -> CodeType:
    """cloudpickle leaves out the file's name, which tracebacks and warnings need."""
    return make(*arguments).replace(co_filename=file)


@lru_cache(maxsize=256)
def _can_be_imported(name: str, folders: tuple[str, ...]) -> bool:
    """Not so for a file that was loaded by its path. The answer holds while `folders` are the same."""
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    spec, file = next(filter(None, specs), None), getattr(sys.modules.get(name), "__file__", None)
    if spec is None:
        return file is not None and not file.endswith(".py")
    return file is None or spec.origin is None or os.path.realpath(spec.origin) == os.path.realpath(file)
