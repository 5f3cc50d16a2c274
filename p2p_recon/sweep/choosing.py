"""Choosing a tuned sweep's settings. Nothing here reads a result on the test rows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from p2p_recon.sweep.columns import Extra
from p2p_recon.sweep.grid import grouped
from p2p_recon.sweep.store import Row, SweepRecord

_DIVERGED = Extra("metric", "clients_diverged")


def choices(record: SweepRecord) -> Iterator[tuple[dict[str, str], list[Row]]]:
    """Yield each combination of the untuned axes, with the cells of its best setting, if any.

    A setting competes only if all its seeds have finished and none has diverged, so that every
    mean is over the same seeds. Of equals, the first wins.
    """
    if (tuning := record.tuning) is None:
        return
    others = [name for name in record.axes if name not in tuning.axes]
    diverged = [name for name, extra in record.extras.items() if extra == _DIVERGED]
    best_of = min if tuning.is_by_loss else max

    def is_sound(row: Row) -> bool:
        has_diverged = any(row.values[name] > 0 for name in diverged)
        return math.isfinite(row.values[tuning.column]) and not has_diverged

    def mean(rows: list[Row]) -> float:
        return fmean(row.values[tuning.column] for row in rows)

    for labels, cells in grouped(
        record.rows, lambda row: tuple(row.labels[name] for name in others)
    ).items():
        settings = grouped(cells, lambda row: tuple(row.labels.values())).values()
        sound = [rows for rows in settings if all(map(is_sound, rows))]
        yield dict(zip(others, labels, strict=True)), best_of(sound, key=mean) if sound else []


def as_reported(record: SweepRecord) -> SweepRecord:
    """Return the sweep as if it had only the chosen cells, and no tuned axis."""
    if (tuning := record.tuning) is None:
        return record
    rows = [
        row._replace(labels=labels, chosen={name: row.labels[name] for name in tuning.axes})
        for labels, best in choices(record)
        for row in best
    ]
    axes = {name: each for name, each in record.axes.items() if name not in tuning.axes}
    return replace(record, axes=axes, rows=rows, tuning=None)


def how_chosen(record: SweepRecord) -> str:
    """Say in a sentence how the settings were chosen, if they were."""
    if (tuning := record.tuning) is None:
        return ""
    return (
        f"The values of {' and '.join(tuning.axes)} were chosen by the mean {criterion(record)} on "
        "the validation rows. Results are on the test rows."
    )


def criterion(record: SweepRecord) -> str:
    assert record.tuning is not None
    if record.tuning.is_by_loss:
        return "loss"
    return f"local {record.measure.name}" if record.tuning.is_local else record.measure.name
