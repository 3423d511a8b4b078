"""Lists the public names, signatures and flags that are ours, not Lightning's. From tests/:

RELEASE/bin/python -m released.interface > released/VERSION.json
"""

import ast
import contextlib
import importlib
import inspect
import io
import json
import pkgutil
import re
import typing

from restrike.cli import main

PACKAGES = [
    "restrike",
    "restrike.accelerators",
    "restrike.data",
    "restrike.data.dali",
    "restrike.data.jax",
    "restrike.data.ops",
    "restrike.data.readers",
    "restrike.plugins",
    "restrike.plugins.jax",
    "restrike.ray",
    "restrike.testing",
]
OUTSIDE_ALL = ["restrike:JaxModule", "restrike:__version__", "restrike.cli:main"]
PROTOCOLS = ["__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__next__"]
COMMANDS = ["fit", "validate", "test", "predict", "inspect", "diff", "export", "preview", "check-resume", "demo"]


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] == "restrike"


def resolve(name):
    """`module:function()` stands for the class that the function returns."""
    thing = pkgutil.resolve_name(name.removesuffix("()"))
    return typing.get_type_hints(thing)["return"] if name.endswith("()") else thing


def parameters(function):
    """As they are written in a `def`, without annotations. Keyword-only ones are marked with a leading dot."""
    written = []
    for one in inspect.signature(function).parameters.values():
        name = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**", one.KEYWORD_ONLY: f".{one.name}"}.get(
            one.kind, one.name
        )
        default = re.sub(r" at 0x\w+", "", repr(one.default))
        written.append(name + "/" * (one.kind is one.POSITIONAL_ONLY) + f"={default}" * (one.default is not one.empty))
    return written


def attributes(cls):
    """The public names that our part of a class defines, declares, or assigns to `self`."""
    names = set()
    for base in filter(is_ours, cls.__mro__):
        targets = [node for node in ast.walk(ast.parse(inspect.getsource(base))) if isinstance(node, ast.Attribute)]
        assigned = [one.attr for one in targets if isinstance(one.ctx, ast.Store) and ast.unparse(one.value) == "self"]
        names.update(vars(base), inspect.get_annotations(base), assigned)
    return sorted(name for name in names if not name.startswith("_") or name in ("__init__", *PROTOCOLS))


def describe(thing):
    """Maps "" to a function's parameters, or each attribute of a class to its own. None stands for a value."""
    if not is_ours(thing):
        return {}
    if not inspect.isclass(thing):
        return {"": parameters(thing)}
    members = {name: getattr(thing, name, None) for name in attributes(thing)}
    return {name: _own_parameters(thing, name) if inspect.isroutine(one) else None for name, one in members.items()}


def _own_parameters(cls, name):
    """A method may take its signature from Lightning's, which differs between versions."""
    method = getattr(cls, name)
    if not is_ours(method):
        return ["self", "*", "**"]
    if "__signature__" in vars(method):
        inherited = inspect.signature(getattr(super(cls, cls), name)).parameters
        return ["self", *(one for one in parameters(method) if re.search(r"\w*", one.lstrip("."))[0] not in inherited)]
    return parameters(method)


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text.getvalue())))


def interface():
    names = [f"{package}:{name}" for package in PACKAGES for name in importlib.import_module(package).__all__]
    readers = [f"{name}()" for name in names if name.startswith("restrike.data.readers:")]
    described = {name: describe(resolve(name)) for name in sorted([*names, *readers, *OUTSIDE_ALL])}
    for name in readers:
        del described[name]["__init__"]  # only the function makes one
    return {"names": described, "commands": {command: flags(command) for command in COMMANDS}}


if __name__ == "__main__":
    indented = json.dumps(interface(), indent=1)
    print(re.sub(r"(?s)\[\n.*?\n *\]", lambda one_list: json.dumps(json.loads(one_list[0])), indented))
