"""Finds a key that YAML settings give twice. PyYAML keeps the later value and says nothing."""

import contextlib
from collections.abc import Iterator

import yaml

_MERGE = "tag:yaml.org,2002:merge"  # `<<`, whose keys are there to be overridden


def repeated_key(text: str, source: str) -> str | None:
    """The message for the first one. `trainer.max_epochs` is the same key as `max_epochs` under `trainer`."""
    lines: dict[str, int] = {}
    with contextlib.suppress(yaml.YAMLError):  # the parser will explain
        for name, line in _keys(yaml.compose(text, yaml.SafeLoader), "", set()):
            if name in lines:
                where = f"line {line}" if lines[name] == line else f"lines {lines[name]} and {line}"
                return f"`{name}` is set twice in {source}, in {where}. Keep one, or put the contents of both in one."
            lines[name] = line
    return None


def _keys(node: yaml.Node | None, path: str, seen: set[yaml.Node | None]) -> Iterator[tuple[str, int]]:
    if node in seen:  # an alias
        return
    seen.add(node)
    if isinstance(node, yaml.SequenceNode):
        for number, item in enumerate(node.value):
            yield from _keys(item, f"{path}[{number}]", seen)
    elif isinstance(node, yaml.MappingNode):
        for number, (key, value) in enumerate(node.value):
            name = f"<<{number}" if key.tag == _MERGE else key.value
            name = f"{path}.{name}" if path else str(name)
            yield name, key.start_mark.line + 1
            yield from _keys(value, name, seen)
