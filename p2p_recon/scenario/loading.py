"""From a file and `--set` options to a checked scenario, and back to text."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from p2p_recon.errors import InputError, suggest
from p2p_recon.files import bundled_files, find_bundled, read_text
from p2p_recon.scenario.fields import KeyProblemError
from p2p_recon.scenario.schema import NAMED_SOURCES, Scenario
from p2p_recon.scenario.topology import DEFAULT_GENERATOR, generator_name
from p2p_recon.scenario.yaml_text import parse_yaml

MAX_BYTES = 100_000


@dataclass(frozen=True)
class Origin:
    """Where a scenario's keys came from, so that any later error can point there."""

    path: Path
    lines: dict[str, int]
    overridden: tuple[str, ...]

    def is_overridden(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{other}.") for other in self.overridden)

    def locate(self, error: InputError) -> InputError:
        if error.key is None:
            return error
        if self.is_overridden(error.key):
            return InputError(f"{self.path} with --set: {error}")
        line = f", line {self.lines[error.key]}" if error.key in self.lines else ""
        return InputError(f"{self.path}{line}: {error}")


def find_scenario(given: str) -> Path:
    """A path as given, or else the bundled scenario of that name."""
    path = Path(given)
    if path.exists() and not path.is_dir():
        return path
    if bundled := find_bundled("scenarios", path):
        return bundled
    names = bundled_files("scenarios")
    cause = "a folder, not a scenario file" if path.is_dir() else "no such file"
    raise InputError(f"{given}: {cause}. For a bundled scenario, {suggest(path.stem, names)}")


def load_scenario(path: Path, overrides: Sequence[str] = ()) -> tuple[Scenario, Origin]:
    """Read a scenario. Its paths come back absolute."""
    document, lines = parse_yaml(read_text(path, max_bytes=MAX_BYTES), str(path))
    document = {} if document is None else document
    if not isinstance(document, dict):
        raise InputError(f"{path}: must hold keys, such as 'clients: {{count: 6}}'")
    changes = [_parse_override(override) for override in overrides]
    _drop_replaced_topology(document, dict(changes))
    for key, value in changes:
        document = _with_value(document, key.split("."), value)
    origin = Origin(path, lines, tuple(key for key, _ in changes))
    try:
        return _with_absolute_paths(check_scenario(document), origin), origin
    except InputError as error:
        raise origin.locate(error) from None


def check_scenario(document: dict[str, Any]) -> Scenario:
    try:
        return Scenario.model_validate(document)
    except ValidationError as error:
        raise _first_problem(error) from None


def dump_scenario(scenario: Scenario) -> str:
    document = scenario.model_dump(by_alias=True)
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def replace_key(scenario: Scenario, key: str, value: object) -> Scenario:
    """A copy with one key of a section changed, unchecked."""
    name, field = key.split(".")
    section = getattr(scenario, name).model_copy(update={field: value})
    return scenario.model_copy(update={name: section})


def input_files(scenario: Scenario) -> dict[str, Path]:
    """The user's files that the scenario names, by key."""
    files = {}
    if scenario.data.source not in NAMED_SOURCES:
        files["data.source"] = Path(scenario.data.source)
    if scenario.topology.file is not None:
        files["topology.file"] = Path(scenario.topology.file)
    return files


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not all(key.strip().split(".")):
        raise InputError(f"--set {override}: expected KEY=VALUE, as in network.loss=0.1")
    return key.strip(), parse_yaml(text, f"--set {override}")[0]


def _with_value(section: object, path: list[str], value: Any) -> dict[str, Any]:
    keys = section if isinstance(section, dict) else {}
    head, *rest = path
    return {**keys, head: _with_value(keys.get(head), rest, value) if rest else value}


def _drop_replaced_topology(document: dict[str, Any], changes: dict[str, Any]) -> None:
    """The file's `k`, `p` and count of clients belong to the topology that `--set` replaces."""
    if changes.get("topology.file") and isinstance(clients := document.get("clients"), dict):
        clients.pop("count", None)
    topology = document.get("topology")
    if not isinstance(topology, dict):
        return
    old = None if "file" in topology else topology.get("generator", DEFAULT_GENERATOR)
    new = changes.get("topology.generator", old)
    if "topology.file" in changes or generator_name(new) != generator_name(old):
        del document["topology"]


def _with_absolute_paths(scenario: Scenario, origin: Origin) -> Scenario:
    for key, given in input_files(scenario).items():
        folders = [origin.path.parent]
        if origin.is_overridden(key):
            folders.insert(0, Path.cwd())  # Where the shell completed the name.
        paths = [folder / os.path.expanduser(given) for folder in folders]  # noqa: PTH111
        if key == "topology.file" and (bundled := find_bundled("topologies", given)):
            paths.append(bundled)
        found = next((path for path in paths if os.path.exists(path)), None)  # noqa: PTH110
        if found is None:
            cause = f"no such file: {paths[0]}"
            if key == "data.source" and not given.suffix:
                cause += f". For a named source, {suggest(str(given), NAMED_SOURCES)}"
            raise InputError(cause, key=key)
        scenario = replace_key(scenario, key, str(found.resolve()))
    return scenario


def _first_problem(error: ValidationError) -> InputError:
    problem = error.errors()[0]
    path = _keys_in(problem["loc"])
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, KeyProblemError):
        return InputError(str(cause), key=".".join([*path, cause.key]))
    text = str(cause or problem["msg"]).replace("Input should", "must").split(", unable to")[0]
    if len(path) < len(problem["loc"]):
        text += ", or 'auto'"  # Only a key that may be `auto` has a union's branch in its location.
    if problem["type"] == "literal_error" and isinstance(problem["input"], str):
        choices = problem["ctx"]["expected"].split("'")[1::2]
        if (hint := suggest(problem["input"], choices)).endswith("?"):
            text += f"; {hint}"
    given = "nothing" if problem["input"] is None else repr(problem["input"])[:80]
    return InputError(f"{text} (got {given})", key=".".join(path))


def _keys_in(location: tuple[int | str, ...]) -> list[str]:
    keys, section = [], Scenario.layout()
    for part in map(str, location):
        if part not in section:
            break
        keys.append(part)
        section = inner.layout() if (inner := section[part]) else {}
    return keys
