"""The lower bounds of what users install. As a script, this prints them as pip's constraints."""

import re
import tomllib
from pathlib import Path


def lower_bounds():
    """Map each package to its lowest version, or to None if it has no bound."""
    text = (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
    project = tomllib.loads(text)["project"]
    extras = project["optional-dependencies"]
    groups = [project["dependencies"], *(extras[name] for name in extras.keys() - {"dev", "docs"})]
    pattern = re.compile(r"([\w.-]+)(?:.*>=([\d.]+))?")
    return dict(pattern.match(line).groups() for group in groups for line in group)


if __name__ == "__main__":
    for name, version in sorted(lower_bounds().items()):
        print(f"{name}=={version}")
