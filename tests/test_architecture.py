"""The rules of docs/architecture.md, checked on the source: the order of imports, and where private names may be."""

import ast
import graphlib
import importlib
import inspect
import re
import sys
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {"trainer": "restrike", **{name: f"restrike.{name}" for name in ("plugins", "accelerators", "data")}}

# From the top. A module may import its own package and the layers below it, but no other package of its layer.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["testing", "demo"],
    ["installation"],
    ["trainer", "jax_module", "ray"],
    ["flags", "hardware"],
    ["loops"],
    ["checkpoints"],
    ["state"],
    ["plugins"],
    ["data", "accelerators"],
    ["comparison", "durable", "imports", "interceptor"],
    ["compat"],
]
COMPAT = ("restrike.compat.", "restrike.data.sources.torch_compat", "restrike.data.dali.compat")
LIGHTNING = {"pytorch_lightning", "lightning", "lightning_fabric"}
# Documented interfaces, and the names of a package and a folder, that start with an underscore.
PUBLIC = {"_asdict", "_fields", "_replace", "_exit", "_pytest", "__macosx"}


def module_name(path):
    folder, *rest = path.relative_to(ROOT).with_suffix("").parts
    return ".".join([PACKAGES[folder], *rest]).removesuffix(".__init__")


MODULES = {
    module_name(path): ast.parse(path.read_text(encoding="utf-8"))
    for folder in PACKAGES
    for path in (ROOT / folder).rglob("*.py")
}


def imported_names(tree):
    """Wherever they are: inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    names = [name for name in imported_names(MODULES[module]) if name.partition(".")[0] == "restrike"]
    return {name if name in MODULES else name.rpartition(".")[0] for name in names} - {module}


def package_of(module):
    return module.split(".")[1]


def test_imports_run_one_way():
    depth = {package: number for number, layer in enumerate(LAYERS) for package in layer}
    upward = [
        f"{module} imports {other}"
        for module in MODULES.keys() - {"restrike"}
        for other in own_imports(module)
        # The top package offers the public names, as to a user's script.
        if (depth[package_of(module)] > depth["testing"] if other == "restrike" else is_above(other, module, depth))
    ]
    assert upward == []


def is_above(other, module, depth):
    return package_of(other) != package_of(module) and depth[package_of(other)] <= depth[package_of(module)]


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter({module: own_imports(module) for module in MODULES}).prepare()


def test_one_module_imports_lightning():
    importers = {
        module for module, tree in MODULES.items() for name in imported_names(tree) if name.split(".")[0] in LIGHTNING
    }
    assert importers == {"restrike.compat.lightning", "restrike"}  # the second only for type checkers


def is_private(name):
    return bool(re.fullmatch(r"_+[A-Za-z]\w*", name)) and not name.endswith("_") and name not in PUBLIC


def is_self(node):
    called = node.func if isinstance(node, ast.Call) else node
    return isinstance(called, ast.Name) and called.id in ("self", "cls", "super")


def names_defined_by_classes(tree):
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    for node in (inner for one in classes for inner in ast.walk(one)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            yield node.attr


def fragments(tree):
    """Strings that are only parts of names, as in f"{stage}_dataloader" and name.endswith("_id")."""
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            yield from node.values
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in ("endswith", "removesuffix"):
            yield from node.args


def reached_private_names(tree):
    """Those that a module imports, takes from another object or spells in a string, and does not define itself."""
    names = [part for name in imported_names(tree) for part in name.split(".")]
    for node in set(ast.walk(tree)) - set(fragments(tree)):
        if isinstance(node, ast.Attribute) and not is_self(node.value):
            names.append(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and re.fullmatch(r"[\w.]+", node.value):
            names += node.value.split(".")
    return set(filter(is_private, names)) - set(names_defined_by_classes(tree))


@cache
def private_names_of(kind):
    """Its methods and class attributes, and what those methods assign to `self`."""
    methods = [member for member in vars(kind).values() if inspect.isfunction(member)]
    source = inspect.getsource(kind) if methods and kind.__module__.split(".")[0] not in sys.stdlib_module_names else ""
    return set(filter(is_private, [*vars(kind), *re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", source)]))


def inherited_private_names(module):
    """Those of other libraries' base classes that the module's classes use or override."""
    derived = [node for node in MODULES[module].body if isinstance(node, ast.ClassDef) and node.bases]
    for node in derived:
        bases = getattr(importlib.import_module(module), node.name).__mro__
        foreign = {
            name for base in bases if not base.__module__.startswith("restrike") for name in private_names_of(base)
        }
        used = {one.attr for one in ast.walk(node) if isinstance(one, ast.Attribute) and is_self(one.value)}
        yield from foreign & (used | set(names_defined_by_classes(node)))


def test_private_names_of_others_appear_only_in_compat_modules():
    pytest.importorskip("jax")
    found = {
        module: sorted({*reached_private_names(tree), *inherited_private_names(module)})
        for module, tree in MODULES.items()
        if not module.startswith(COMPAT)
    }
    assert {module: names for module, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from torch.utils.data.dataloader import _BaseDataLoaderIter",
        "import torch._dynamo",
        "trainer._logger_connector.reset()",
        "getattr(loader, '_iterator', None)",
        "sys.modules['torch._dynamo.utils']",
    ],
)
def test_the_search_for_private_names_finds_each_way_to_reach_one(source):
    assert len(reached_private_names(ast.parse(source))) == 1


def test_the_search_finds_overridden_and_inherited_private_names():
    assert {"_run", "_logger_connector"} <= set(inherited_private_names("restrike.compat.trainer"))


def test_only_the_sources_ask_what_kind_of_data_they_have():
    kinds = {"Pipeline", "PipelineIterator", "DALIPipeline", "DALIIterator"}
    asking = {
        module
        for module, tree in MODULES.items()
        for call in ast.walk(tree)
        if isinstance(call, ast.Call) and getattr(call.func, "id", None) == "isinstance"
        if any(getattr(node, "id", None) in kinds for node in ast.walk(call.args[1]))
    }
    assert asking and [module for module in asking if not module.startswith("restrike.data.")] == []
