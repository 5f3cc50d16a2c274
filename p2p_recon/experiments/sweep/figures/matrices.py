"""A sweep's stage-by-domain accuracies: a heat map for each setting."""

import math
from collections.abc import Sequence

import numpy as np

from p2p_recon.experiments.report import canvas
from p2p_recon.experiments.report.canvas import Canvas
from p2p_recon.experiments.report.domains import draw_matrix
from p2p_recon.experiments.sweep.figures.accuracy import MAX_CURVES
from p2p_recon.experiments.sweep.figures.panels import empty_figure, set_heading
from p2p_recon.experiments.sweep.settings import Panel, names_of

_COLUMNS = 3


def matrices_figure(panels: Sequence[Panel]) -> Canvas:
    """Means over seeds, of the stages that every seed finished."""
    names = names_of([setting for panel in panels for setting in panel.settings])
    found = {
        at: [row.domains for row in at.rows if row.domains and row.domains["matrix"]]
        for at in names
    }
    drawn = [(names[at], seeds) for at, seeds in found.items() if seeds][:MAX_CURVES]
    if not drawn:
        return empty_figure("No finished cell has domains")
    columns = min(_COLUMNS, len(drawn))
    rows = math.ceil(len(drawn) / columns)
    figure = canvas.new_canvas(3.9 * columns, 2.3 * rows)
    for place, (name, seeds) in enumerate(drawn, 1):
        stages, first = min(len(each["matrix"]) for each in seeds), seeds[0]
        mean = np.array([each["matrix"][:stages] for each in seeds], dtype=float).mean(axis=0)
        is_shared = all(each["sequence"] == first["sequence"] for each in seeds)
        axes = figure.add_subplot(rows, columns, place)
        draw_matrix(axes, mean, first["names"], first["sequence"] if is_shared else None)
        set_heading(axes, name, 30)
    return figure
