"""Writing the run folder. docs/results.md describes its files."""

import csv
import json
import math
import shutil
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import safetensors.numpy

from p2p_recon.files import bundled_folder, replacing
from p2p_recon.results.ascent import Point
from p2p_recon.results.destination import is_in_job_copy
from p2p_recon.results.outcome import Outcome
from p2p_recon.results.references import on_classes
from p2p_recon.results.report import render_report
from p2p_recon.scenario.loading import dump_scenario, input_files, replace_key
from p2p_recon.scenario.schema import Scenario
from p2p_recon.scenario.units import SECOND_US

MAX_STORED_NUMBERS = 100_000_000
"""Past this, prototypes.npz holds an evenly spaced sample of the clients."""


def write_run_folder(folder: Path, outcome: Outcome, started: float) -> dict[str, Any]:
    """Write every file and return the summary. summary.json comes last, and marks a whole run."""
    scenario_text = dump_scenario(_with_lasting_inputs(outcome.plan.scenario, folder))
    _write_text(folder / "scenario.yaml", scenario_text)
    metrics = ([None if math.isnan(cell) else cell for cell in point] for point in outcome.points)
    _write_csv(folder / "metrics.csv", Point._fields, metrics)
    _write_csv(
        folder / "observations.csv", ("time", "client", "class", "example"), _observations(outcome)
    )
    _write_prototypes(folder / "prototypes.npz", outcome)
    graph = nx.node_link_data(outcome.plan.graph, edges="edges")
    _write_text(folder / "graph.json", json.dumps(graph) + "\n")
    if outcome.weights is not None:
        with replacing(folder / "backbone.safetensors") as scratch:
            scratch.write_bytes(safetensors.numpy.save(outcome.weights))
    summary = outcome.summary(total_s=time.monotonic() - started)
    _write_text(folder / "report.html", render_report(outcome, summary, scenario_text))
    _write_text(folder / "summary.json", json.dumps(summary, indent=2, allow_nan=False) + "\n")
    return summary


def _with_lasting_inputs(scenario: Scenario, folder: Path) -> Scenario:
    """Copy in the files that will not stay where they are, so that scenario.yaml still runs."""
    for key, path in input_files(scenario).items():
        if is_in_job_copy(path) or path.parent == bundled_folder("topologies"):
            copy = Path("inputs", path.name)
            (folder / copy).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / copy)
            scenario = replace_key(scenario, key, copy.as_posix())
    return scenario


def _observations(outcome: Outcome) -> Iterable[Sequence[object]]:
    dataset = outcome.dataset
    class_names = [_as_text(name) for name in dataset.class_names.tolist()]
    for time_us, client, rows in outcome.plan.missions:
        for label, name in zip(dataset.labels[rows], dataset.names[rows].tolist(), strict=True):
            yield time_us / SECOND_US, client, class_names[label], name


def _as_text(name: object) -> object:
    """Keep a spreadsheet from running a label as a formula. Removing one ' undoes it."""
    is_risky = isinstance(name, str) and name.startswith(tuple("=+-@\t\r'"))
    return f"'{name}" if is_risky else name


def _write_prototypes(path: Path, outcome: Outcome) -> None:
    everyone, pooled, base = outcome.client_prototypes(), outcome.pooled, outcome.base
    stride = max(1, math.ceil(len(everyone) * pooled.means.size / MAX_STORED_NUMBERS))
    clients = np.arange(0, len(everyone), stride)
    means = np.empty((len(clients), *pooled.means.shape), dtype=np.float32)
    counts = np.empty(means.shape[:2], dtype=np.int64)
    for row, client in enumerate(clients):
        means[row], counts[row] = on_classes(everyone[client], pooled.classes)
    names = outcome.dataset.class_names
    with replacing(path) as scratch:
        np.savez(
            scratch,
            clients=clients,
            classes=names[pooled.classes],
            means=means,
            counts=counts,
            base_classes=names[base.classes],
            base_means=base.means.astype(np.float32),
            base_counts=base.counts,
        )


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)


def _write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
