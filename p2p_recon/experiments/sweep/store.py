"""A sweep's folder: which cells it has, and what each gave. docs/sweeps.md describes its files.

Every file appears in one step, and a cell's summary comes last. So whenever the process is killed,
a cell is either finished or still to be run.
"""

import json
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from p2p_recon.core.errors import InputError
from p2p_recon.core.files import write_text
from p2p_recon.core.metric import Point, mean_of_defined
from p2p_recon.experiments.folder import (
    CHECKPOINT,
    RUN_FILES,
    read_stored,
    read_versioned,
    with_later_keys,
    write_attachments,
    write_csv,
)
from p2p_recon.experiments.record import as_columns
from p2p_recon.experiments.report.table import method_name
from p2p_recon.experiments.stages import DomainRow, Eval
from p2p_recon.experiments.sweep.cells import Cell
from p2p_recon.experiments.sweep.columns import FACTS, MEASURES, measures_of
from p2p_recon.experiments.sweep.grid import Grid, cell_name, grouped
from p2p_recon.experiments.sweep.task import Failure, Finished
from p2p_recon.scenario.schema import Scenario

FORMAT = 1
"""Of the whole folder."""

DONE, FAILED, PENDING = "done", "failed", "pending"
_INDEX = "sweep.json"
_OWN_FILES = ("results.csv", "means.csv", "cells", "figures")


class Row(NamedTuple):
    """A cell as the folder knows it."""

    labels: dict[str, str]
    seed: int
    protocol: str
    codec: str
    projection: int | None
    values: dict[str, Any]
    """Each of `MEASURES` and `FACTS`."""
    learner: str = "prototypes"
    reference: str = ""
    ascent: dict[str, list[float]] | None = None
    """As `ascent_of` gives it."""
    domains: dict[str, Any] | None = None
    """The summary's."""
    merge: str = "mean"

    @property
    def method(self) -> str:
        return method_name(self.learner, self.protocol.removeprefix("__main__:"))

    @property
    def name(self) -> str:
        return cell_name(self.labels, self.seed)


@dataclass(frozen=True)
class SweepRecord:
    name: str
    axes: dict[str, bool]
    """Whether each is a setting of the protocol."""
    rows: list[Row]
    notes: list[str]

    def with_status(self, status: str) -> list[Row]:
        return [row for row in self.rows if row.values["status"] == status]


def check_folder(folder: Path, option: str) -> None:
    """Refuse one in which a sweep would overwrite something else."""
    if (folder / _INDEX).exists():
        read_stored(folder / _INDEX, read_versioned, FORMAT)
    elif taken := [
        name for name in (*RUN_FILES, CHECKPOINT, *_OWN_FILES) if os.path.lexists(folder / name)
    ]:
        cause = f"{folder} holds {taken[0]}, but no sweep; remove it or pick another folder"
        raise InputError(f"{option}: {cause}")


def write_index(folder: Path, grid: Grid, cells: Sequence[Cell]) -> None:
    """The cells that the tables and the report are of. Those of earlier grids stay on disk."""
    entries = [
        {
            "id": cell.id,
            "labels": list(cell.point.labels.values()),
            "seed": cell.point.seed,
            "protocol": cell.protocol,
            "learner": cell.resolved.scenario.learner.name,
            "reference": _reference_of(cell.resolved.scenario),
            "codec": (gossip := cell.resolved.scenario.gossip).codec,
            "projection": gossip.projection,
            "merge": gossip.merge,
        }
        for cell in cells
    ]
    axes = [{"name": axis.name, "is_setting": axis.is_setting} for axis in grid.axes]
    index = {"format": FORMAT, "name": grid.name, "axes": axes, "cells": entries}
    write_text(folder / _INDEX, json.dumps(index, indent=1) + "\n")
    inputs = {name: content for cell in cells for name, content in cell.inputs.items()}
    write_attachments(
        folder, {at: each for at, each in inputs.items() if not (folder / at).exists()}
    )


def _reference_of(scenario: Scenario) -> str:
    """What a learner may change unasked, and pooled with it."""
    if scenario.data.domains is not None:
        return f"pooled by {scenario.head}"
    tested = "" if scenario.evaluation.base else ", field classes only"
    return f"{scenario.backbone.pretraining.loss} pretraining{tested}"


def write_cell(folder: Path, cell: Cell, result: Finished | Failure, data: str) -> None:
    """`data` is a hash of the examples that it ran on."""
    home = cell_folder(folder, cell.id)
    write_attachments(home, {"scenario.yaml": cell.scenario_text.encode(), **cell.sources})
    if isinstance(result, Failure):
        write_text(home / "error.txt", f"{result.cause}\n\n{result.details}")
        return
    write_csv(home / "metrics.csv", as_columns(Point._fields, result.points))
    if result.evals:
        write_csv(home / "rounds.csv", as_columns(Eval._fields, result.evals))
    if result.domains:
        write_csv(home / "domains.csv", as_columns(DomainRow._fields, result.domains))
    about = {"format": FORMAT, "id": cell.id, "data": data, "ascent": ascent_of(result)}
    summary = result.summary | {"cell": about}
    write_text(home / "summary.json", json.dumps(summary, indent=2) + "\n")


def forget_cell(folder: Path, identity: str) -> None:
    for name in ("summary.json", "error.txt"):
        (cell_folder(folder, identity) / name).unlink(missing_ok=True)


def cell_folder(folder: Path, identity: str) -> Path:
    return folder / "cells" / identity


def finished_summary(folder: Path, identity: str) -> dict[str, Any] | None:
    """None also for a damaged one, as a power cut can leave: that cell is simply run again."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = (cell_folder(folder, identity) / "summary.json").read_bytes()
        summary = with_later_keys(json.loads(stored))
        if (summary["cell"]["format"], summary["cell"]["id"]) == (FORMAT, identity):
            measures_of(summary)
            return summary
    return None


def read_sweep(folder: Path) -> SweepRecord:
    if not (folder / _INDEX).is_file():
        cause = f"it has no {_INDEX}" if folder.is_dir() else "no such folder"
        raise InputError(f"{folder}: not a sweep's folder: {cause}")
    return read_stored(folder / _INDEX, _read_record)


def _read_record(path: Path) -> SweepRecord:
    index = read_versioned(path, FORMAT)
    axes = {axis["name"]: axis["is_setting"] for axis in index["axes"]}
    rows, notes = [], []
    for entry in index["cells"]:
        if not re.fullmatch("[0-9a-f]+", identity := entry["id"]):
            raise ValueError(f"{identity!r} is not a cell's id")
        values: dict[str, Any] = dict.fromkeys((*MEASURES, *FACTS))
        values |= {"cell": identity, "status": PENDING}
        if summary := finished_summary(path.parent, identity):
            values |= measures_of(summary) | {"status": DONE}
            notes += summary["notes"]
        elif (error := cell_folder(path.parent, identity) / "error.txt").is_file():
            cause = error.read_text(encoding="utf-8", errors="replace").partition("\n")[0]
            values |= {"status": FAILED, "error": cause}
        values |= {name: math.nan for name in MEASURES if values[name] is None}
        labels = dict(zip(axes, entry["labels"], strict=True))
        settings = (entry[key] for key in ("seed", "protocol", "codec", "projection"))
        ascent = summary["cell"].get("ascent") if summary else None
        later = entry.get("learner", "prototypes"), entry.get("reference", ""), ascent
        latest = summary and summary["domains"], entry.get("merge", "mean")
        rows.append(Row._make([labels, *settings, values, *later, *latest]))
    return SweepRecord(index["name"], axes, rows, list(dict.fromkeys(notes)))


def ascent_of(result: Finished) -> dict[str, list[float]]:
    """Accuracy and bytes against the round, after its merge; or without rounds, against time."""
    rows: list[tuple[float, float, float]]
    rows = [(at.round, at.bytes_per_client, at.accuracy) for at in result.evals if at.eval == 2]
    if result.domains:
        rounds, by_time = (
            max(at.round for at in result.domains),
            grouped(result.domains, lambda at: at.time),
        )
        rows = [
            (
                (at.stage - 1) * rounds + at.round,
                at.bytes_per_client,
                mean_of_defined(at.accuracy, *(each.accuracy for each in rest)),
            )
            for at, *rest in by_time.values()
        ]
    names = "round" if rows else "time", "bytes", "accuracy"
    rows = rows or [(at.time, at.bytes_per_client, at.accuracy_mean) for at in result.points]
    rows = [row for row in rows if not math.isnan(row[-1])]
    return {name: [round(row[at], 6) for row in rows] for at, name in enumerate(names)}
