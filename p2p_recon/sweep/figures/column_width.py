"""A figure laid out again for one column of a paper."""

import math
import re

from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from p2p_recon.results.report.fonts import letters_wide

COLUMN_INCHES = 3.25
_PANEL_INCHES, _LEGEND_ROW_INCHES, _POINTS, _THINNING = 2.3, 0.14, 7, 0.65
_LETTERS_A_LINE = 58


def at_column_width(figure: Figure) -> Figure:
    """Lay a figure out again, with its panels one under another and its text at 7 points."""
    grid = figure.add_gridspec(len(figure.axes), 1)
    for place, axes in enumerate(figure.axes):
        axes.set_subplotspec(grid[place])
        axes.set_ylabel(_broken(axes.get_ylabel() or figure.axes[0].get_ylabel(), 38))
        axes.set_title(_broken(axes.get_title("left"), 48), loc="left", weight="bold")
        axes.tick_params(labelleft=True)
        for each in (axes, *axes.child_axes):
            each.tick_params(which="both", labelsize=_POINTS, width=0.5, pad=1.5)
    rows = 0
    if figure.legends:
        old = figure.legends.pop()
        labels = [_broken(text.get_text(), 50) for text in old.texts]
        columns = max(1, _LETTERS_A_LINE // (max(map(letters_wide, labels)) + 8))
        title = old.get_title().get_text()
        rows = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns) + bool(title)
        handles = [each for each in old.legend_handles if each]
        figure.legend(
            handles,
            labels,
            loc="outside lower center",
            ncols=columns,
            title=title,
            frameon=False,
            fontsize=_POINTS,
        )
    for artist in figure.findobj():
        if isinstance(artist, Text):
            artist.set_fontsize(_POINTS)
        elif isinstance(artist, Line2D):
            artist.set(
                lw=_THINNING * artist.get_linewidth(), ms=_THINNING * artist.get_markersize()
            )
        elif isinstance(artist, LineCollection):
            artist.set_linewidth(0.6)
    height = _PANEL_INCHES * len(figure.axes) + _LEGEND_ROW_INCHES * rows
    figure.set_size_inches(COLUMN_INCHES, height)
    figure.set_layout_engine("constrained")
    return figure


def _broken(text: str, width: int) -> str:
    """Break text that is escaped already into shorter lines."""
    text = text.replace("\n", " ")
    width = width * len(text) // letters_wide(text) if text else width
    return "\n".join(re.findall(rf"(.{{1,{width}}}(?= |$)|(?:\\\$|.){{{width}}}) ?", text))
