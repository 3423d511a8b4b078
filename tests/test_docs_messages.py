"""Each ResumeWarning and ResumeError in the source has a row with a cure in docs/reference/messages.md."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGE = (ROOT / "docs/reference/messages.md").read_text(encoding="utf-8")
ROWS = [line[2:-2].split(" | ") for line in PAGE.splitlines() if line.startswith("| `")]
# Each is a part of a message, in which " ... " stands for a value.
QUOTES = [quote for row in ROWS for quote in re.findall(r"`([^`]+)`", row[0])]
# These functions only hand on a message that is made, and found, elsewhere.
FORWARDS = {"data/errors.py:warn_resume", "data/errors.py:refusal", "data/sources/recipe.py:_load"}
CAUGHT = {"UnusableState"}  # it becomes the reason in the warning of a fast-forward


@cache
def sources():
    folders = ("trainer", "plugins", "accelerators", "data")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes()) for path in paths}


def words(node):
    """The strings in a piece of code, in their order, with `{}` for each value that is put in."""
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else ""
    inner = "".join(map(words, ast.iter_child_nodes(node)))
    return f"{{{inner}}}" if isinstance(node, ast.FormattedValue) else inner


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def names_in(node):
    return set(map(name_of, ast.walk(node)))


def messages(trees):
    """The place and the words of each call that makes such a warning or error."""
    classes = [node for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    makers = {"ResumeError": "", "ResumeWarning": "", "warn_resume": ""}
    while more := [one for one in classes if one.name not in makers and makers.keys() & map(name_of, one.bases)]:
        makers |= {one.name: "".join(map(words, one.body[1:])) for one in more}  # a subclass may add words
    for path, tree in trees.items():
        imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
        helpers = {alias.name for node in imports if node.module == "restrike.data.errors" for alias in node.names}
        for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
            for call in (node for node in ast.walk(function) if isinstance(node, ast.Call)):
                name = name_of(call.func)
                is_warning = name in ("warn", "rank_zero_warn") and "ResumeWarning" in names_in(call)
                is_ours = name in makers or is_warning or name in helpers & {"refusal"}
                if is_ours and name not in CAUGHT and f"{path}:{function.name}" not in FORWARDS:
                    yield (
                        f"{path}:{call.lineno}",
                        words(call) + makers.get(name, "") + variables(function, names_in(call)),
                    )


def variables(function, names):
    """The words that a function assigns to these variables, or appends to them."""
    found = []
    for node in ast.walk(function):
        if isinstance(node, ast.Assign) and name_of(node.targets[0]) in names:
            found.append(words(node.value))
        elif isinstance(node, ast.Call) and name_of(node.func) == "append" and name_of(node.func.value) in names:
            found.append(words(node))
    return "\n" + "\n".join(found) if found else ""


def without_entry(trees):
    quoted = re.compile("|".join(re.escape(quote).replace(re.escape(" ... "), r" ?\{.*?\} ?") for quote in QUOTES))
    return [f"{place}: {text}" for place, text in messages(trees) if not quoted.search(text)]


def test_every_resume_warning_and_error_has_a_row():
    assert without_entry(sources()) == [], "Add a row that quotes each of these to docs/reference/messages.md."


@pytest.mark.parametrize(
    "code",
    [
        'warn_resume(f"{name} has melted.")',
        'raise ResumeError("It has melted.")',
        'message = "It has melted."; warnings.warn(message, category=errors.ResumeWarning)',
        'raise Melted("It has melted.")',
    ],
)
def test_a_new_message_is_noticed(code):
    tree = ast.parse(f"class Melted(ResumeError): ...\ndef load(name): {code}")
    (missing,) = without_entry({"new.py": tree})
    assert "has melted." in missing


def test_every_row_has_a_cause_and_a_cure():
    assert [row for row in ROWS if len(row) != 3 or min(len(cell.split()) for cell in row[1:]) < 2] == []


def test_every_row_quotes_the_source():
    text = "\n".join(map(words, sources().values()))
    assert [quote for quote in QUOTES if not all(part in text for part in quote.split(" ... "))] == []
