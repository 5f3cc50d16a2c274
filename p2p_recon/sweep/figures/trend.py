"""A final value against an axis of numbers, and the figures of users' metrics and counters."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from p2p_recon.results.report import style
from p2p_recon.results.report.style import LineStyle, literal, message_figure, new_figure
from p2p_recon.sweep.figures.styles import add_legend, line_styles, protocol_styles, spread_key
from p2p_recon.sweep.figures.ticks import log_limits, set_log_ticks
from p2p_recon.sweep.figures.tradeoff import tradeoff_figure
from p2p_recon.sweep.grid import grouped
from p2p_recon.sweep.means import (
    Panel,
    Setting,
    curves_in,
    having,
    measure_in,
    names_of,
    presenter_in,
    settings_in,
    varied_axes,
)

_MAX_ROWS = 40
_LOG_SCALE_RATIO = 100
"""An axis whose values span this ratio gets a logarithmic scale."""


def numeric_axis(settings: Sequence[Setting]) -> str | None:
    """Find the first axis that varies and whose values are plain numbers."""
    for name in varied_axes(settings):
        with suppress(ValueError):
            if all(math.isfinite(float(each.rows[0].labels[name])) for each in settings):
                return name
    return None


def trend_figure(panels: Sequence[Panel]) -> Figure:
    """Draw final accuracy, and any measures of the family's, against the first axis of numbers."""
    settings = settings_in(panels)
    if (axis := numeric_axis(settings)) is None:
        return message_figure("No axis has plain numbers for values")
    curves = grouped(settings, names_of(settings, without=axis).__getitem__)
    others = presenter_in(settings).trend_labels([setting.means for setting in settings])
    measures = {"accuracy": f"Final {measure_in(panels).name}"} | others
    figure = _against_axis(panels, axis, measures, curves)
    figure.axes[0].yaxis.set_major_formatter(style.ticks_of(measure_in(panels)))
    return figure


def column_figure(panels: Sequence[Panel], column: str) -> Figure:
    """Draw a metric or a counter of the cells, leaving out the settings that have no value.

    It goes against an axis of numbers if there is one. Otherwise it goes against bytes if some
    curve has several settings, and is a point per setting if none has.
    """
    curves = curves_in(panels)
    protocols = {
        each: curve.protocol for curve in curves for each in having(column, curve.settings)
    }
    if not protocols:
        return message_figure(f"No finished cell has measured {column}")
    axis, styles = numeric_axis(list(protocols)), protocol_styles(panels)
    if axis is None and any(len(having(column, curve.settings)) > 1 for curve in curves):
        return tradeoff_figure([each for each in panels if having(column, each.settings)], column)
    names = names_of(settings_in(panels), without=axis)
    if axis is None:
        rows = {each: (names[each], styles[protocol]) for each, protocol in protocols.items()}
        return _point_figure(column, rows)
    lines = grouped(protocols, names.__getitem__)
    return _against_axis(panels, axis, {column: style.wrapped(column, 32)}, lines)


def _point_figure(column: str, settings: dict[Setting, tuple[str, LineStyle]]) -> Figure:
    """Draw a row for each setting, with its name, its mean and its interval."""
    drawn = list(settings.items())[:_MAX_ROWS]
    names = [style.wrapped(name, 26) for _, (name, _) in drawn]
    height = 1.3 + len(drawn) * (0.3 + 0.15 * max(name.count("\n") for name in names))
    figure = new_figure(7.2, height, _left_out(len(settings), _MAX_ROWS))
    if key := spread_key(settings, column):
        figure.supxlabel(key, size=10)
    axes = figure.add_subplot(xlabel=style.wrapped(column, 50), ylim=(len(drawn) - 0.5, -0.5))
    for place, (setting, (_, line_style)) in enumerate(drawn):
        mean, margin = setting.spread(column)
        axes.errorbar([mean], [place], xerr=[margin], capsize=3, **line_style)
    axes.set_yticks(range(len(drawn)), names)
    style.tidy_axes(axes)
    return figure


def _left_out(count: int, limit: int) -> str:
    """Return a title that says how many curves or settings are drawn, if not all of them are."""
    return f"The first {limit} of {count:,}" if count > limit else ""


def _against_axis(
    panels: Sequence[Panel], axis: str, labels: dict[str, str], curves: dict[str, list[Setting]]
) -> Figure:
    """Draw measures side by side against an axis of numbers. `labels` maps each to its y label."""
    styles = line_styles(panels, [own[0] for own in curves.values()])
    drawn = list(zip(curves.items(), styles, strict=True))[: style.MAX_CURVES]
    title = _left_out(len(curves), style.MAX_CURVES)
    figure = new_figure(4.4 + 2.8 * len(labels), 4.2 + 0.12 * len(drawn), title)
    x = {each: float(each.rows[0].labels[axis]) for own in curves.values() for each in own}
    lines: dict[str, Artist] = {}
    for place, (measure, label) in enumerate(labels.items(), 1):
        axes = figure.add_subplot(1, len(labels), place, xlabel=literal(axis), ylabel=label)
        for (name, own), line_style in drawn:
            points = np.transpose(sorted((x[each], *each.spread(measure)) for each in own))
            x_values, means, margins = points
            lines[name] = axes.errorbar(x_values, means, margins, capsize=3, **line_style)[0]
        if 0 < _LOG_SCALE_RATIO * min(x.values()) <= max(x.values()):
            axes.set(xscale="log", xlim=log_limits(list(x.values())))
            set_log_ticks(axes, axes.xaxis, axes.get_xlim(), "{:g}".format)
        else:
            axes.locator_params("x", nbins=5)
        style.tidy_axes(axes)
    add_legend(figure, lines, spread_key(x, next(iter(labels))))
    return figure
