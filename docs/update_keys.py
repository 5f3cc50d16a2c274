"""Rewrites the table of keys in scenarios.md from the schema. A test fails while they differ."""

from collections.abc import Iterator
from pathlib import Path

from p2p_recon.scenario.fields import Section
from p2p_recon.scenario.schema import Scenario

PAGE = Path(__file__).with_name("scenarios.md")
HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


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
            default = "null" if values.get(name) is None else values[name]
            yield f"| `{key}` | `{default}` | {field.description} |\n"


def updated_page() -> str:
    prose = PAGE.read_text(encoding="utf-8").partition(HEADER)[0]
    return prose + HEADER + "".join(rows(Scenario()))


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
