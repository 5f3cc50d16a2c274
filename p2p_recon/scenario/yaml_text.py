"""YAML as nested dicts of text, with the line of each key.

Scalars stay text, and the schema gives them their types. That avoids YAML's own guesses: `010` as
eight, `1e-3` as a string, `no` as false.
"""

import re
from typing import Any

import yaml

from p2p_recon.core.errors import InputError

MAX_DEPTH = 10
MAX_VALUES = 10_000
_ODD_SPACE = re.compile(r"(?m)^[ \xa0]+|(?<=[:,])[ \t\xa0]+|(?<=\S)[ \t]+(?=#)")
"""This finds no-break spaces from copied text, and tabs that YAML allows but PyYAML doesn't."""

_STANDARD_TAG = "tag:yaml.org,2002:"


def parse_yaml(text: str, where: str, most: int = MAX_VALUES) -> tuple[Any, dict[str, int]]:
    """Return the document and the line of each dotted key. `where` names the text in errors."""
    lines: dict[str, int] = {}
    values = 0

    def refuse(node: yaml.Node, cause: str) -> InputError:
        return InputError(f"{where}, line {node.start_mark.line + 1}: {cause}")

    def convert(node: yaml.Node, path: tuple[str, ...]) -> Any:
        nonlocal values
        values += 1
        if len(path) > MAX_DEPTH or values > most:
            raise refuse(node, f"over the limit of {MAX_DEPTH} levels or {most:,} values")
        if not node.tag.startswith(_STANDARD_TAG) or "python/" in node.tag:
            raise refuse(node, f"the tag {node.tag} is not allowed")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == f"{_STANDARD_TAG}null" else node.value
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                lines[".".join((*path, str(index)))] = item.start_mark.line + 1
            return [convert(item, (*path, str(index))) for index, item in enumerate(node.value)]
        mapping = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise refuse(key, "a key must be a plain word")
            dotted = ".".join((*path, key.value))
            if key.value in mapping:
                raise refuse(key, f"{dotted}: given twice, first on line {lines[dotted]}")
            lines[dotted] = key.start_mark.line + 1
            mapping[key.value] = convert(value, (*path, key.value))
        return mapping

    root = _compose(text, where)
    return (None if root is None else convert(root, ())), lines


def _compose(text: str, where: str) -> yaml.Node | None:
    text = _ODD_SPACE.sub(lambda found: " " * len(found[0]), text)
    text = "\n".join(line.rstrip() for line in text.split("\n"))
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = " ".join(filter(None, [error.context, error.problem]))
        if "'\\t'" in cause:
            cause = "a tab, which YAML forbids; use spaces"
        line = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{where}{line}: not valid YAML: {cause}") from None
    except yaml.YAMLError:
        raise InputError(f"{where}: holds control characters; save it as UTF-8 text") from None
    except RecursionError:
        raise InputError(f"{where}: over the limit of {MAX_DEPTH} levels") from None
    return root
