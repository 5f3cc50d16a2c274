"""Accuracy on each domain: after each stage, and as the rounds go by."""

import itertools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from p2p_recon.experiments.record import Columns
from p2p_recon.experiments.report import canvas
from p2p_recon.experiments.report.canvas import Canvas, plain

_MOST_LABELLED = 12


def domains_figure(found: dict[str, Any], rows: Columns) -> Canvas:
    """`found` is the summary's `domains`, and `rows` is domains.csv."""
    figure = canvas.new_canvas(10, 4.2)
    if not found["matrix"]:
        canvas.say_instead(figure.subplots(), "No stage was finished")
        return figure
    heat, curves = figure.subplots(1, 2, width_ratios=(4, 5))
    draw_matrix(heat, found["matrix"], found["names"], found["sequence"])
    heat.set_title("Accuracy after each stage", size=11)
    rounds = rows["round"].max()
    evaluations = itertools.cycle(itertools.product(("-", "--"), canvas.COLOURS))
    for name, (dashes, colour) in zip(found["names"][:_MOST_LABELLED], evaluations, strict=False):
        own = rows["domain"] == name
        done = (rows["stage"][own] - 1) * rounds + rows["round"][own]
        label = canvas.legend_text(name[:30])
        curves.plot(done, rows["accuracy"][own], ".", ls=dashes, color=colour, label=label)
    for stage in range(1, len(found["matrix"])):
        curves.axvline(stage * rounds, color=canvas.GREY, lw=0.8)
    curves.set(xlabel="Round", xlim=(0, None), ylim=(0, 1.02))
    curves.locator_params("x", integer=True)
    curves.set_title("And round by round", size=11)
    curves.yaxis.set_major_formatter(canvas.PERCENT)
    curves.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    canvas.tidy_axes(curves)
    return figure


def draw_matrix(axes: Axes, matrix: Any, names: list[str], sequence: list[str] | None) -> None:
    """A row a stage. If all clients met one domain in it, that cell is framed."""
    values = 100 * np.array(matrix, dtype=float)
    axes.imshow(values, vmin=0, vmax=100, cmap="viridis", aspect="auto")
    axes.set(xlabel="Tested on", ylabel="After stage")
    if max(values.shape) > _MOST_LABELLED:
        return
    labels = [plain(name[:14]) for name in names]
    is_crowded = len(names) * max(map(len, labels)) > 32
    axes.set_xticks(
        range(len(names)), labels, rotation=35 * is_crowded, ha="right" if is_crowded else "center"
    )
    stages = [str(stage + 1) for stage in range(len(values))]
    for stage, name in enumerate((sequence or [])[: len(values)]):
        stages[stage] += f": {plain(name[:14])}"
        axes.add_patch(
            Rectangle(
                (names.index(name) - 0.47, stage - 0.47),
                0.94,
                0.94,
                fill=False,
                color=canvas.RED,
                lw=1.5,
            )
        )
    axes.set_yticks(range(len(values)), stages)
    for (stage, column), value in np.ndenumerate(values):
        text = "" if np.isnan(value) else f"{value:.{int(len(names) < 8)}f}"
        axes.text(
            column,
            stage,
            text,
            ha="center",
            va="center",
            size=9,
            color="black" if value > 55 else "white",
        )
