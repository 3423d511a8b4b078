"""Every package that the source imports at module level is one that installing Restrike or an extra brings."""

import ast
import re
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

tomllib = pytest.importorskip("tomllib", reason="needs Python 3.11")

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Users install neither `dev` nor `bench`, so a package that only they name does not count as declared.
EXTRAS = [extra for name, extra in PROJECT["optional-dependencies"].items() if name not in ("dev", "bench")]
REQUIREMENTS = [requirement for group in (PROJECT["dependencies"], *EXTRAS) for requirement in group]


def distribution(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def imported_on_load(node):
    """The top-level packages that running `node` imports, not counting functions and `if TYPE_CHECKING`."""
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and not node.level:
        yield node.module.partition(".")[0]
    elif not isinstance(node, ast.FunctionDef):
        typing_only = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for child in node.orelse if typing_only else ast.iter_child_nodes(node):
            yield from imported_on_load(child)


def test_every_package_imported_at_module_level_is_declared():
    importers = {
        package: str(path.relative_to(ROOT))
        for folder in ("trainer", "plugins", "accelerators", "data")
        for path in (ROOT / folder).rglob("*.py")
        for package in imported_on_load(ast.parse(path.read_text(encoding="utf-8")))
        if package not in (*sys.stdlib_module_names, "restrike")
    }
    assert {"numpy", "pycocotools"} <= importers.keys()  # The second is imported inside a `try`.
    declared, providers = set(map(distribution, REQUIREMENTS)), packages_distributions()
    undeclared = {
        package: path
        for package, path in importers.items()
        if declared.isdisjoint(map(distribution, providers.get(package, [package])))
    }
    assert not undeclared


@pytest.mark.parametrize("name", ["nvidia-dali-cuda130", "pytorch-lightning", "torchmetrics"])
def test_a_package_whose_private_names_are_used_has_an_upper_bound(name):
    (requirement,) = (requirement for requirement in REQUIREMENTS if distribution(requirement) == name)
    assert "<" in requirement
