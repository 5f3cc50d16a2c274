"""The figures of a run's losses, and of each client's score on its own test rows."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from p2p_recon.results.record import Record
from p2p_recon.results.report import style
from p2p_recon.results.report.gaps import broken
from p2p_recon.results.report.summary import title_of

Runs: TypeAlias = Sequence[tuple[str, Record]]
"""Each run comes with its name in the legend."""

_POOLED = {"color": style.BLACK, "ls": "--", "lw": 1.2}
_ISOLATED = {"color": style.RED, "ls": ":", "lw": 2}
_MEAN = {"marker": "o", "ms": 3}
_LINEAR_RANGE = 20
"""Losses that span more than this factor get a logarithmic axis."""


def has_values(record: Record, column: str) -> bool:
    """Say whether a column has any number. An earlier version's run may lack the column."""
    is_stored = column in record.metrics and column not in record.extra_columns
    return is_stored and bool(np.isfinite(record.metrics[column]).any())


def _against_time(axes: Axes, runs: Runs, lines: list[tuple[Record, str, str, Any]]) -> None:
    """Draw lines, each given by its run, its column, its name and its look."""
    scale_s = style.label_time(axes, max(record.metrics["time"][-1] for _, record in runs))
    for record, column, name, look in lines:
        if has_values(record, column):
            points: list[Any] = [record.metrics["time"] / scale_s, record.metrics[column]]
            if not column.endswith("pooled"):
                points = [broken(record, each) for each in points]
            axes.plot(*points, label=style.literal(name), **look)
    axes.set_xlim(left=0)
    style.tidy_axes(axes)


def loss_figure(runs: Runs) -> Figure:
    """Draw the clients' mean losses against time, with the first run's pooled and isolated."""
    if not any(has_values(record, "loss_test") for _, record in runs):
        return style.message_figure("No loss was measured")
    first, lines = runs[0][1], list[tuple[Record, str, str, Any]]()
    for (name, record), colour in zip(runs, itertools.cycle(style.RUN_COLOURS)):
        for rows, part, own_colour, look in (
            ("test", "test", style.BLUE, _MEAN),
            ("validation", "validation", style.GREEN, {"ls": "-."}),
            ("training", "train", style.ORANGE, {"lw": 1}),
        ):
            shade = {"color": colour if len(runs) > 1 else own_colour}
            lines.append((record, f"loss_{part}", f"{name}: {rows}", look | shade))
    lines.append((first, "loss_pooled", "pooled: test", _POOLED))
    lines.append((first, "loss_isolated", "isolated: test", _ISOLATED))
    figure = style.new_figure(7.2, 4, title_of(first.summary))
    _against_time(axes := figure.add_subplot(ylabel="Mean loss"), runs, lines)
    if 0 < _LINEAR_RANGE * axes.dataLim.ymin < axes.dataLim.ymax:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def local_figure(runs: Runs) -> Figure:
    """Draw the local scores against time, and each final one beside training alone."""
    first, lines = runs[0][1], list[tuple[Record, str, str, Any]]()
    if not has_values(first, "local_accuracy_mean"):
        return style.message_figure("No client has test rows of its own")
    figure, measure = style.new_figure(10, 4.1, title_of(first.summary)), first.measure
    by_time, by_client = figure.subplots(1, 2, width_ratios=[3, 2])
    for (name, record), colour in zip(runs, itertools.cycle(style.RUN_COLOURS)):
        lines.append((record, "local_accuracy_mean", f"{name}: mean", _MEAN | {"color": colour}))
        lines.append((record, "local_accuracy_p10", "worst decile", {"color": colour, "lw": 0.8}))
        if has_values(record, "local_accuracy_isolated"):
            table = record.clients
            is_last = table["time"] == record.metrics["time"][-1]
            alone, own = (table[f"local_accuracy{end}"][is_last] for end in ("_isolated", ""))
            if is_last.any():
                by_client.scatter(alone, own, 18, colour, alpha=0.6, lw=0)
    lines.append((first, "local_accuracy_pooled", "pooled", _POOLED))
    lines.append((first, "local_accuracy_isolated", "isolated", _ISOLATED))
    _against_time(by_time, runs, lines)
    by_time.set_ylabel(f"{measure.title} on a client's own test rows")
    style.cut_off_low_scores(by_time, by_time.dataLim.ymax)
    if by_client.collections:
        ends = sorted([*by_client.get_xlim(), *by_client.get_ylim()])[::3]
        by_client.plot(ends, ends, color=style.GREY, lw=0.8, zorder=0)
        by_client.set(xlabel="Each client, isolated", ylabel="The same client in the run")
        style.tidy_axes(by_client)
        for axis in (by_client.xaxis, by_client.yaxis):
            axis.set_major_formatter(style.ticks_of(measure))
    else:
        style.show_message(by_client, "No client has a final score beside isolated")
    by_time.yaxis.set_major_formatter(style.ticks_of(measure))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure
