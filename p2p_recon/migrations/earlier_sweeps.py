"""Going on with a sweep that another version of p2p-recon began, and keeping its cells.

A cell's id covers p2p-recon's own source, so that editing a clone runs its cells again. After an
upgrade no id matches. An older cell is then known by its stored scenario, as today's code reads it.
"""

import json
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import yaml

from p2p_recon import __version__
from p2p_recon.core.errors import InputError
from p2p_recon.core.progress import Progress
from p2p_recon.core.registry import KINDS
from p2p_recon.core.units import counted
from p2p_recon.migrations.earlier_defaults import ALWAYS_STORED, EARLIER, with_earlier_options
from p2p_recon.results.folder import read_stored, read_versioned
from p2p_recon.runner.assets import load_data
from p2p_recon.scenario.fields import value_at, with_value, without
from p2p_recon.scenario.loading import read_stored_scenario
from p2p_recon.sweep import store
from p2p_recon.sweep.cells import Cell
from p2p_recon.sweep.grid import Grid
from p2p_recon.sweep.preparing import data_of


def as_begun_in(folder: Path, grid: Grid) -> Grid:
    """Give a grid the defaults of the version that began the sweep in a folder, if there is one."""
    if not (folder / store.INDEX).is_file():
        return grid
    index = read_stored(folder / store.INDEX, read_versioned, store.FORMAT)
    if (version := index.get("began_with")) is None:
        summaries = (store.finished_summary(folder, home.name) for home in folder.glob("cells/*"))
        version = max((each["version"][:3] for each in summaries if each), default=EARLIER[-1])
    return replace(grid, began_with=version) if version in EARLIER else grid


def with_older_results(folder: Path, cells: list[Cell], progress: Progress) -> list[Cell]:
    """Give each unfinished cell the id of an older one that stands for it, if there is one."""
    older: dict[str, list[tuple[Path, dict[str, Any]]]] = {}
    homes = sorted(folder.glob("cells/*/summary.json"), key=lambda path: -path.stat().st_mtime)
    for home in (path.parent for path in homes):
        summary = store.finished_summary(folder, home.name)
        if summary and summary["version"] != __version__:
            with suppress(InputError):
                keys = _comparable(read_stored_scenario(home).checked().model_dump(by_alias=True))
                older.setdefault(keys, []).append((home, summary))
    kept, versions, digests = [], [], dict[Hashable, str]()

    def stands_for(cell: Cell, home: Path, summary: dict[str, Any]) -> bool:
        about = summary["cell"]
        has_own_hash = "code" in about and summary["version"][:3] not in EARLIER
        if about.get("code") != cell.code and (has_own_hash or not _has_same_files(home, cell)):
            return False
        if (data := data_of(cell)) not in digests:  # A scenario names its data only by a path.
            with cell.point.locating_errors():
                digests[data] = load_data(cell.resolved.scenario).digest
        return bool(about["data"] == digests[data])

    for cell in cells:
        if older and not cell.unknown and not store.finished_summary(folder, cell.id):
            for home, summary in older.get(_comparable(yaml.safe_load(cell.scenario_text)), []):
                if stands_for(cell, home, summary):
                    cell = replace(cell, id=home.name)
                    versions.append(summary["version"])
                    break
        kept.append(cell)
    if versions:
        progress.note(
            f"Note: p2p-recon {' and '.join(sorted(set(versions)))} finished "
            f"{counted(len(versions), 'cell')}, which --rerun-older would run again"
        )
    return kept


def _comparable(keys: dict[str, Any]) -> str:
    """Write a scenario's keys without the options at their defaults, which may be newer."""
    for kind in KINDS:
        for key in (f"{kind.key.partition('.')[0]}.{name}" for name in kind.listed):
            if value_at(keys, key) in (None, ALWAYS_STORED.get(key)):
                keys = without(keys, key)
        if isinstance(name := value_at(keys, kind.key), str) and name in kind.built_in:
            keys = with_earlier_options(keys, kind.key, name)
            options = getattr(kind.built_in_class(name), "Options", None)
            usual = {each.name: _typed(each.default) for each in fields(options)} if options else {}
            given = (value_at(keys, kind.options_key) or {}).items()
            changed = {key: _typed(each) for key, each in given if _typed(each) != usual.get(key)}
            keys = with_value(keys, kind.options_key, changed)
    return json.dumps(
        keys | {"began_with": keys["began_with"] in EARLIER}, sort_keys=True, default=str
    )


def _typed(value: object) -> object:
    """A stored option is text until its class reads it, so 0, 0.0 and "0" must come out equal."""
    if isinstance(value, list | tuple):
        return list(map(_typed, value))
    with suppress(TypeError, ValueError):
        return float(str(value))
    return value if value is None else str(value).lower()


def _has_same_files(home: Path, cell: Cell) -> bool:
    """Compare the user's modules with a cell's copies, since its hash can't be made again.

    Version 0.1 kept no hash, and 0.2 hashed values too. They copied only the modules that were
    loaded from the sweep's folder, so any other must be older than the cell. Weights have no copy.
    """
    paths = home.glob("inputs/**/*.py")
    copies = {path.relative_to(home).as_posix(): path.read_bytes() for path in paths}
    finished = (home / "summary.json").stat().st_mtime
    edited = (path for path in cell.code_files if path.stat().st_mtime > finished)
    return (
        copies == cell.sources
        and all(path.read_bytes() in copies.values() for path in edited)
        and cell.resolved.scenario.backbone.weights is None
    )
