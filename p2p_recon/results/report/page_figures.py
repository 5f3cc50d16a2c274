"""How a figure goes on a page, so that it can be read on a phone and in the dark.

A figure is laid out at most twice: as it was made, and in one narrow column. Each drawing carries a
style sheet that swaps paper and ink in the dark. No other colour changes, so a scale keeps its key.
"""

import io
import math
import re
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator
from matplotlib.transforms import ScaledTranslation

from p2p_recon.results.report import style

_NARROW_INCHES, _PANEL_INCHES, _LINE_INCHES = 4.6, 2.9, 0.19
_LEAST_POINTS, _LEAST_PIXELS = 9.5, 10
"""In the narrow drawing, text of so many points has so many pixels on a screen 400 wide."""
_MARGIN_PIXELS, _PAGE_PIXELS = 48, 992
_LETTERS_A_LINE = 54

_DARK_INK, _DARK_PAPER = "#e6e6e6", "#16181c"
"""These are also in page.html."""
_IN_THE_DARK = {
    "#ffffff": _DARK_PAPER,
    "#000000": _DARK_INK,
    style.BLACK: _DARK_INK,
    style.BLANK: "#50545b",
}
_SWAPS = "".join(
    f'[style*="{part}: {light}"]{{{part}:{dark}!important}}'
    for light, dark in _IN_THE_DARK.items()
    for part in ("fill", "stroke")
)
_THEME = f"<style>@media (prefers-color-scheme:dark){{svg{{fill:{_DARK_INK}}}{_SWAPS}}}</style>"
_TEXT_AS_TEXT: Any = {"svg.fonttype": "none", "font.sans-serif": ["DejaVu Sans"]}
"""This is smaller than outlines, and the browser has fonts for every script."""


class PageFigure(NamedTuple):
    """The macro `picture` shows this. The drawings are SVG."""

    narrow: str
    wide: str = ""
    least_pixels: int = 0
    """The wide drawing needs a window this wide."""


def for_page(figure: Figure, *, is_small: bool = False) -> PageFigure:
    """Draw a figure for a page, which spoils it for other uses. A small one is only narrow."""
    if is_small or not any(axes.has_data() for axes in figure.axes):
        return PageFigure(_themed_svg(_narrowed(figure)))
    wide = _themed_svg(figure)
    smallest = min(float(text.get_fontsize()) for text in figure.findobj(Text))
    pixels = min(_PAGE_PIXELS, 72 * figure.get_figwidth() * _LEAST_PIXELS / smallest)
    return PageFigure(_themed_svg(_narrowed(figure)), wide, round(pixels) + _MARGIN_PIXELS)


def _themed_svg(figure: Figure) -> str:
    figure.set_dpi(style.DPI)
    with style.saving(), matplotlib.rc_context(_TEXT_AS_TEXT):
        # `savefig` would go through the whole figure twice.
        canvas: Any = FigureCanvasSVG(figure)
        canvas.print_svg(text := io.StringIO(), metadata=style.UNDATED)
    return text.getvalue().replace("</svg>", f"{_THEME}</svg>")


def _narrowed(figure: Figure) -> Figure:
    """Put the panels one under another, break long lines, and enlarge small text."""
    panels = [axes for axes in figure.axes if axes.get_subplotspec()]  # A colour bar has none.
    heights = [_inches_for(axes, figure.get_figheight()) for axes in panels]
    grid = figure.add_gridspec(len(panels), 1, height_ratios=heights)
    lines = 0
    for place, axes in enumerate(panels):
        axes.set_subplotspec(grid[place])
        lines += _fit_panel(axes, panels)
    for old in [*figure.legends]:
        old.remove()
        handles, options, rows = _reflowed(old)
        figure.legend(handles=handles, loc="outside lower center", **options)
        lines += rows
    for text in figure.texts:
        _break(text, 42)
    for text in figure.findobj(Text):
        text.set_fontsize(max(_LEAST_POINTS, float(text.get_fontsize())))
    lines += 2 * len(figure.texts)
    figure.set_layout_engine("constrained")
    figure.set_size_inches(_NARROW_INCHES, sum(heights) + _LINE_INCHES * lines)
    return figure


def _inches_for(axes: Axes, whole: float) -> float:
    """Return a panel's height, which has room for every row that is named."""
    if not axes.has_data():
        return 0.8
    if not axes.axison:
        return min(whole, _NARROW_INCHES + 1)
    rows = len(axes.get_yticks()) if isinstance(axes.yaxis.get_major_locator(), FixedLocator) else 0
    rows *= max((label.get_text().count("\n") + 1 for label in axes.get_yticklabels()), default=1)
    return max(min(whole, _PANEL_INCHES), 1 + _LINE_INCHES * rows)


def _fit_panel(axes: Axes, panels: list[Axes]) -> int:
    """Make a panel stand alone in the column, and return the lines that this adds to it."""
    sharing = (each for each in panels if axes.get_shared_y_axes().joined(axes, each))
    axes.set_ylabel(axes.get_ylabel() or next(sharing, axes).get_ylabel())
    axes.tick_params(labelleft=True)
    _break(axes.yaxis.label, 30)
    _break(axes.xaxis.label, 44)
    lines = 0
    for text in axes.get_children():
        is_title = isinstance(text, Text) and text not in axes.texts
        if isinstance(text, Text) and (is_title or not axes.has_data()):
            lines += _break(text, 30 if is_title else _LETTERS_A_LINE)
    if old := axes.get_legend():
        handles, options, rows = _reflowed(old)
        drop = ScaledTranslation(0, -0.45 if axes.get_xlabel() else 0, axes.figure.dpi_scale_trans)
        options |= {"bbox_to_anchor": (0.5, 0), "bbox_transform": axes.transAxes + drop}
        axes.legend(handles=handles, loc="upper center", **options)
        lines += rows + 1
    return lines


def _reflowed(legend: Legend) -> tuple[list[Any], dict[str, Any], int]:
    """Return the handles, options and lines of a legend like this one that fits the column."""
    longest = min(_LETTERS_A_LINE, max((len(each.get_text()) for each in legend.texts), default=0))
    columns = max(1, _LETTERS_A_LINE // (longest + 6))
    lines = sum(_break(text, _LETTERS_A_LINE - 10) for text in legend.texts)
    options = {
        "labels": [text.get_text() for text in legend.texts],
        "title": legend.get_title().get_text(),
        "ncols": columns,
        "columnspacing": 1,
        "fontsize": _LEAST_POINTS,
        "frameon": False,
    }
    return legend.legend_handles, options, math.ceil(lines / columns)


def _break(text: Text, width: int) -> int:
    """Break a text that is escaped already into short lines, and count them."""
    words = text.get_text().replace("\n", " ")
    lines = re.findall(rf"(.{{1,{width}}}(?= |$)|(?:\\\$|.){{{width}}}) ?", words)
    text.set_text("\n".join(lines))
    return len(lines)
