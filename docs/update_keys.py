"""Rewrites the table of keys in scenarios.md from the schema and the built-in classes' options.

A test fails while they differ.
"""

from collections.abc import Iterator
from dataclasses import Field
from pathlib import Path
from typing import Any

from p2p_recon.core.registry import LEFT_NULL, Kind
from p2p_recon.scenario.fields import Section
from p2p_recon.scenario.options import Chosen, other_spelling
from p2p_recon.scenario.schema import OpenSection, Scenario

PAGE = Path(__file__).with_name("scenarios.md")
HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def declarations(kind: Kind) -> dict[str, list[Field[Any]]]:
    """Return, by key, each declaration with a description among a kind's built-in classes."""
    found: dict[str, list[Field[Any]]] = {}
    for name in kind.built_in:
        plugin = Chosen(kind.key, name, kind.built_in_class(name), kind.options_key)
        for option, key in plugin.places().items():
            field = plugin.fields()[option]
            if other_spelling(key) and field not in found.setdefault(key, []):
                found[key] += [field] if field.metadata["description"] else []
    return found


def row(key: str, default: object, description: str | None) -> str:
    return f"| `{key}` | `{'null' if default is None else default}` | {description} |\n"


def rows(section: Section, prefix: str = "") -> Iterator[str]:
    values = section.model_dump()
    for name, field in type(section).model_fields.items():
        key = prefix + (field.alias or name)
        if isinstance(inner := getattr(section, name), Section):
            yield from rows(inner, f"{key}.")
        elif item := type(section).layout()[field.alias or name]:
            for each, about in item.model_fields.items():
                yield f"| `{key}[].{about.alias or each}` | | {about.description} |\n"
        else:
            yield row(key, values.get(name), field.description)
    if isinstance(section, OpenSection):
        declared = declarations(section.plugins)
        for key in (prefix + name for name in section.plugins.listed):
            meaning = " ".join(field.metadata["description"] for field in declared[key])
            yield row(key, None if key in LEFT_NULL else declared[key][0].default, meaning)


def updated_page() -> str:
    prose = PAGE.read_text(encoding="utf-8").partition(HEADER)[0]
    return prose + HEADER + "".join(rows(Scenario()))


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
