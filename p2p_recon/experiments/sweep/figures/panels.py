"""What a sweep's figures share: a grid of panels, and the look of each protocol."""

import math
import textwrap
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes

from p2p_recon.experiments.report import canvas
from p2p_recon.experiments.report.canvas import Canvas, plain
from p2p_recon.experiments.sweep.settings import Panel

MAX_PANELS = 12

_LOOKS = {
    "thrifty": (canvas.BLUE, "o"),
    "central": (canvas.ORANGE, "s"),
    "flood": (canvas.GREEN, "^"),
    "average": (canvas.PINK, "D"),
    "push-sum": (canvas.SKY, "v"),
    "ledger": ("#5e3c99", "p"),
    "naive": ("#8c6d31", "X"),
    "isolated": (canvas.RED, "P"),
}
_SPARE_COLOURS = ("#b2182b", "#01665e", "#4d4d4d", "#999933", "#882255")
_SPARE_MARKERS = "h<>d"
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)))
_FILLS = ("full", "none", "left", "bottom")


def looks_of(panels: Sequence[Panel]) -> dict[str, dict[str, Any]]:
    """By a curve's name. A protocol has a colour and a marker; a codec, a dash and a fill."""
    curves = [curve for panel in panels for curve in panel.curves]
    others = sorted({curve.protocol for curve in curves} - _LOOKS.keys())
    spares = zip(cycle(_SPARE_COLOURS), cycle(_SPARE_MARKERS))
    evaluations = _LOOKS | dict(zip(others, spares, strict=False))
    variants = list(dict.fromkeys(curve.variant for curve in curves))
    return {
        curve.name: {
            "color": evaluations[curve.protocol][0],
            "marker": evaluations[curve.protocol][1],
            "linestyle": _DASHES[variants.index(curve.variant) % len(_DASHES)],
            "fillstyle": _FILLS[variants.index(curve.variant) % len(_FILLS)],
        }
        for curve in curves
    }


def panel_grid(count: int, legend_rows: int) -> tuple[Canvas, list[Axes]]:
    columns = 2 if count == 4 else min(3, count)
    rows = math.ceil(count / columns)
    width, height = {1: (7.2, 4.4), 2: (5.5, 4.0), 3: (4.6, 3.6)}[columns]
    figure = canvas.new_canvas(width * columns, height * rows + 0.24 * legend_rows)
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def set_heading(axes: Axes, text: str, width: int) -> None:
    lines = textwrap.fill(plain(text), width, max_lines=3, break_on_hyphens=False)
    axes.set_title(lines, loc="left", size=10.5, weight="bold")


def empty_figure(text: str) -> Canvas:
    figure = canvas.new_canvas(7.2, 1)
    canvas.say_instead(figure.subplots(), text)
    return figure
