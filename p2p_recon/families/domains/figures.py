"""The accuracy on each domain after each stage, in a run and in a sweep."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from p2p_recon.results.presenter import CellDetails
from p2p_recon.results.record import Record
from p2p_recon.results.report import style
from p2p_recon.results.report.gaps import broken
from p2p_recon.results.report.style import literal, new_figure

_MAX_NAMED_DOMAINS = 12


def domains_figure(record: Record) -> Figure:
    found, rows = record.summary["domains"], record.domains
    if not found["matrix"]:
        return style.message_figure("No stage was finished", 10)
    figure = new_figure(10, 4.2)
    heat, curves = figure.subplots(1, 2, width_ratios=(4, 5))
    _draw_matrix(heat, found["matrix"], found["names"], found["sequence"])
    heat.set_title("Accuracy after each stage", size=11)
    rounds = rows["round"].max()
    for name, line in zip(found["names"][:_MAX_NAMED_DOMAINS], style.line_styles(), strict=False):
        own = rows["domain"] == name
        done = (rows["stage"][own] - 1) * rounds + rows["round"][own]
        label = style.legend_text(name[:30])
        points = (broken(record, each, rows["time"][own]) for each in (done, rows["accuracy"][own]))
        curves.plot(*points, marker=".", label=label, **line)
    for stage in range(1, len(found["matrix"])):
        curves.axvline(stage * rounds, color=style.GREY, lw=0.8)
    curves.set(xlabel="Round", xlim=(0, None), ylim=(0, 1.02))
    curves.locator_params("x", integer=True)
    curves.set_title("Accuracy round by round", size=11)
    curves.yaxis.set_major_formatter(style.PERCENT)
    curves.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    style.tidy_axes(curves)
    return figure


def _draw_matrix(axes: Axes, matrix: Any, names: list[str], sequence: list[str] | None) -> None:
    """Draw a heat map with a row per stage, and frame the domain that all clients met in it."""
    values = 100 * np.array(matrix, dtype=float)
    axes.imshow(values, vmin=0, vmax=100, cmap="viridis", aspect="auto")
    axes.set(xlabel="Tested on", ylabel="After stage")
    if max(values.shape) > _MAX_NAMED_DOMAINS:
        return
    labels = [literal(name[:14]) for name in names]
    rotation, side = (35, "right") if len(names) * max(map(len, labels)) > 32 else (0, "center")
    axes.set_xticks(range(len(names)), labels, rotation=rotation, ha=side)
    stages = [str(stage + 1) for stage in range(len(values))]
    for stage, name in enumerate((sequence or [])[: len(values)]):
        stages[stage] += f": {literal(name[:14])}"
        corner = names.index(name) - 0.47, stage - 0.47
        axes.add_patch(Rectangle(corner, 0.94, 0.94, fill=False, color=style.RED, lw=1.5))
    axes.set_yticks(range(len(values)), stages)
    for (stage, column), value in np.ndenumerate(values):
        text = "" if np.isnan(value) else f"{value:.{int(len(names) < 8)}f}"
        ink = style.ON_LIGHT if value > 45 else style.ON_DARK
        axes.text(column, stage, text, ha="center", va="center", size=9, color=ink)


def matrices_figure(settings: CellDetails) -> Figure:
    """Draw a heat map per setting: the mean over seeds, of the stages that all of them finished."""
    found = ((name, [each for each in own if each and each["matrix"]]) for name, own in settings)
    drawn = [(name, seeds) for name, seeds in found if seeds][: style.MAX_CURVES]
    if not drawn:
        return style.message_figure("No finished cell has domains")
    columns = min(3, len(drawn))
    rows = math.ceil(len(drawn) / columns)
    figure = new_figure(3.9 * columns, 2.3 * rows)
    for place, (name, seeds) in enumerate(drawn, 1):
        stages, first = min(len(each["matrix"]) for each in seeds), seeds[0]
        mean = np.array([each["matrix"][:stages] for each in seeds], dtype=float).mean(axis=0)
        is_shared = all(each["sequence"] == first["sequence"] for each in seeds)
        axes = figure.add_subplot(rows, columns, place)
        _draw_matrix(axes, mean, first["names"], first["sequence"] if is_shared else None)
        style.set_heading(axes, name, 30)
    return figure
