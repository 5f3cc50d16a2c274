"""results.csv, with a row a cell, and means.csv, with a row a setting."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from p2p_recon.experiments.folder import write_csv
from p2p_recon.experiments.record import Columns
from p2p_recon.experiments.sweep.columns import FACTS, MARGINS, MEASURES
from p2p_recon.experiments.sweep.settings import panels_of
from p2p_recon.experiments.sweep.store import Row, SweepRecord


def write_tables(folder: Path, record: SweepRecord) -> None:
    write_csv(folder / "results.csv", results_table(record))
    write_csv(folder / "means.csv", means_table(record))


def results_table(record: SweepRecord) -> Columns:
    rows = record.rows
    values = {name: [row.values[name] for row in rows] for name in (*MEASURES, *FACTS)}
    return {
        **_axis_columns(record, rows),
        "seed": np.array([row.seed for row in rows], dtype=_seed_type(rows)),
        **{name: np.array(values[name]) for name in MEASURES},
        "settled": np.array(values["settled"]),
        **{name: np.array([text or "" for text in values[name]]) for name in FACTS[1:]},
        **_protocol_column(record, rows),
    }


def means_table(record: SweepRecord) -> Columns:
    panels = panels_of(record)
    settings = [setting for panel in panels for setting in panel.settings]
    on_front = {setting for panel in panels for setting in panel.front}
    firsts = [setting.rows[0] for setting in settings]
    columns = _axis_columns(record, firsts)
    columns["seeds"] = np.array([len(setting.rows) for setting in settings])
    for name in MEASURES:
        columns[name] = np.array([setting.mean(name) for setting in settings])
        if name in MARGINS:
            columns[MARGINS[name]] = np.array([at.estimates[name].margin for at in settings])
    columns["gain"] = np.array([setting.gain for setting in settings])
    columns["front"] = np.array([setting in on_front for setting in settings])
    return columns | _protocol_column(record, firsts)


def _seed_type(rows: Sequence[Row]) -> type:
    """Left to itself, numpy would round the largest seeds to floats."""
    return np.int64 if all(row.seed < 2**63 for row in rows) else np.uint64


def _axis_columns(record: SweepRecord, rows: Sequence[Row]) -> Columns:
    return {name: np.array([row.labels[name] for row in rows], str) for name in record.axes}


def _protocol_column(record: SweepRecord, rows: Sequence[Row]) -> Columns:
    name = "gossip.protocol"
    return {} if name in record.axes else {name: np.array([row.protocol for row in rows], str)}
