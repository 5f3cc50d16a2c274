"""A sweep's figures. Each is drawn from the panels of its finished cells."""

import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter

from p2p_recon.core.arrays import Floats
from p2p_recon.core.registry import DRAWN_ALIKE, LEARNERS
from p2p_recon.core.units import format_bytes
from p2p_recon.results.report import style
from p2p_recon.results.report.style import LineStyle, literal, message_figure, new_figure
from p2p_recon.sweep.columns import CONTENTS, USES
from p2p_recon.sweep.grid import grouped
from p2p_recon.sweep.means import (
    Curve,
    Estimate,
    Panel,
    Setting,
    curves_in,
    estimate,
    having,
    measure_in,
    names_of,
    presenter_in,
    settings_in,
    varied_axes,
)

MAX_PANELS = 12
_MAX_POINTS, _MAX_ROWS, _MAX_NAME = 120, 40, 60
_LOG_SCALE_RATIO = 100
"""An axis whose values span this ratio gets a logarithmic scale."""

_COLOURS = (
    *(style.BLUE, style.ORANGE, style.GREEN, style.PINK, style.SKY, "#5e3c99", "#8c6d31"),
    *(style.RED, "#b2182b", "#01665e", "#999933", "#882255", "#4d4d4d"),
)
_PROTOCOL_STYLES = dict(zip(DRAWN_ALIKE, zip(_COLOURS, "os^DvpXPh<>d*", strict=True), strict=True))
_SPARES = tuple(zip(style.COLOURS, "osD^vP", strict=True))
"""Other methods take these, and then the rest, leaving out what a built-in one has in the sweep."""
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)))
_FILLS = ("full", "none", "left", "bottom")
_LABELS = {"regret": "Regret (points of accuracy)", "accuracy": "Final accuracy"}
_FRONT: LineStyle = {"color": "#e4e4e4", "lw": 7, "marker": "o", "ms": 11}
_POOLED: LineStyle = {"color": style.BLACK, "ls": "--", "lw": 1}
_ISOLATED: LineStyle = {"color": style.RED, "ls": ":", "lw": 1.6}
_FAINT: LineStyle = {"ls": "", "ms": 4, "alpha": 0.3}
_DARK_GREY = "#555555"
_BREAK: LineStyle = {"marker": [(-0.5, -1), (0.5, 1)], "ms": 8, "ls": "", "color": _DARK_GREY}
_SPLITS = {
    "What was sent": dict(
        zip(CONTENTS, ("#27496d", "#6c9bc3", "#c9dbea", "#b9a5d1", "#e8c4d8"), strict=True)
    ),
    "What became of it": dict(zip(USES, ("#2f6b4f", "#e0b252", "#d9805f", "#cccccc"), strict=True)),
}
_COMPACT: dict[str, Any] = {
    "frameon": False,
    "fontsize": 9,
    "handlelength": 1,
    "handletextpad": 0.4,
    "columnspacing": 1,
}
_MIN_LABELLED_SHARE = 0.08


def _curve_styles(panels: Sequence[Panel]) -> dict[str, LineStyle]:
    """Give each curve a style, by its name. Its codec or other variant sets the dashes."""
    curves, styles = curves_in(panels), _protocol_styles(panels)
    variants = list(dict.fromkeys(curve.variant for curve in curves))
    return {
        curve.name: styles[curve.protocol] | _dashes(variants.index(curve.variant))
        for curve in curves
    }


def _protocol_styles(panels: Sequence[Panel]) -> dict[str, LineStyle]:
    """Give each protocol a colour and a marker. A built-in one has the same in every sweep."""
    present = {curve.protocol for curve in curves_in(panels)}
    others = present - set(_PROTOCOL_STYLES)
    taken = {part for name in present - others for part in _PROTOCOL_STYLES[name]}
    colours, markers = (
        [each for each in dict.fromkeys(parts) if each not in taken] or parts
        for parts in zip(*_SPARES, *_PROTOCOL_STYLES.values(), strict=True)
    )
    spares = zip(cycle(colours), cycle(markers))
    pairs = _PROTOCOL_STYLES | dict(zip(sorted(others), spares, strict=False))
    return {name: {"color": colour, "marker": marker} for name, (colour, marker) in pairs.items()}


def _line_styles(panels: Sequence[Panel], lines: Iterable[Setting]) -> Iterator[LineStyle]:
    """Yield a style for the line of each setting: its method's, and its curve's if it is alone."""
    curve_of = {setting: curve for curve in curves_in(panels) for setting in curve.settings}
    curves, styles = [curve_of[setting] for setting in lines], _curve_styles(panels)
    names = Counter(curve.name for curve in curves)
    shared = {curve.protocol for curve in curves if names[curve.name] > 1}
    for place, curve in enumerate(curves):
        earlier = sum(other.protocol == curve.protocol for other in curves[:place])
        yield styles[curve.name] | (_dashes(earlier) if curve.protocol in shared else {})


def _dashes(variant: int) -> LineStyle:
    """Tell the lines of one protocol apart by their dashes and by how their markers are filled."""
    return {
        "linestyle": _DASHES[variant % len(_DASHES)],
        "fillstyle": _FILLS[variant % len(_FILLS)],
    }


def _panel_grid(count: int, legend_rows: int) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(3, count)
    rows = math.ceil(count / columns)
    width, height = {1: (7.2, 4.4), 2: (5.5, 4.0), 3: (4.6, 3.6)}[columns]
    figure = new_figure(width * columns, height * rows + 0.24 * legend_rows)
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


class _BytesAxis(NamedTuple):
    """The axis of bytes is logarithmic, so settings that sent nothing stand apart, at `zero`."""

    low: float
    high: float
    zero: float | None

    @classmethod
    def of(cls, settings: Sequence[Setting]) -> Self:
        sent = [each.bytes for each in settings if each.bytes] or [settings[0].mean("floor")]
        # A logarithmic axis can't show an interval that reaches nothing, so that one runs off it.
        intervals = (setting.estimates["bytes_per_client"] for setting in settings)
        sent += [end for mean, half in intervals for end in (mean - half, mean + half) if end > 0]
        ratio = max(sent) / min(sent)
        margin = max(ratio**0.06, (4 / ratio) ** 0.5)
        low, high = min(sent) / margin, max(sent) * margin
        has_zero = not all(setting.bytes for setting in settings)
        return cls(low, high, low / (high / low) ** 0.07 if has_zero else None)

    @property
    def left(self) -> float:
        return self.low if self.zero is None else self.zero * (self.zero / self.low) ** 0.6

    def x(self, settings: Sequence[Setting]) -> list[float]:
        return [setting.bytes or self.zero or 0 for setting in settings]


def tradeoff_figure(panels: Sequence[Panel], measure: str) -> Figure:
    """Draw a measure against the bytes that were sent. For regret, this is the main figure."""
    panels = panels[:MAX_PANELS]
    if not having(measure, settings_in(panels)):
        return message_figure(measure_in(panels).worded(f"No finished cell has measured {measure}"))
    styles = _curve_styles(panels)
    legend = _legend(panels, styles, measure)
    longest = max(map(len, legend))
    columns = max(1, (86 if len(panels) == 1 else 132) // (longest + 7))
    rows = math.ceil(len(legend) / columns)
    figure, grid = _panel_grid(len(panels), rows)
    for axes, panel in zip(grid, panels, strict=True):
        alike = (other for other in panels if other.floors == panel.floors)  # These share an axis.
        span = _BytesAxis.of([setting for other in alike for setting in other.settings])
        _lay_out_bytes(axes, panel, span)
        for curve in reversed(panel.curves):  # The first curve is drawn on top.
            _draw_curve(axes, curve, measure, span, styles[curve.name])
        if measure == "regret":
            front = [setting for setting in panel.front if setting.bytes]
            axes.plot(span.x(front), [each.mean("regret") for each in front], zorder=0.6, **_FRONT)
        if measure in _LABELS:
            _draw_bounds(axes, panel, measure, span)
        else:
            axes.set_ylabel(style.wrapped(measure, 32))
        style.set_heading(axes, panel.title, 64 if len(panels) == 1 else 40)
    spacing = {"fontsize": 9.5, "handlelength": 2.4, "columnspacing": 1.4}
    style.legend_below(figure, legend.items(), math.ceil(len(legend) / rows), **spacing)
    return figure


def _legend(
    panels: Sequence[Panel], styles: dict[str, LineStyle], measure: str
) -> dict[str, Line2D]:
    curves = curves_in(panels)
    if measure not in _LABELS:
        curves = [curve for curve in curves if having(measure, curve.settings)]
    legend = {curve.name: Line2D([], [], ms=6, lw=1.8, **styles[curve.name]) for curve in curves}
    if measure == "regret" and any(each.bytes for panel in panels for each in panel.front):
        legend["Pareto front"] = Line2D([], [], **_FRONT)
    if any(len(curve.best_by(measure)) < len(having(measure, curve.settings)) for curve in curves):
        legend["other settings"] = Line2D([], [], marker="o", color=_DARK_GREY, **_FAINT)
    return legend


def _lay_out_bytes(axes: Axes, panel: Panel, span: _BytesAxis) -> None:
    axes.set_xscale("log")
    axes.set_xlim(span.left, span.high)
    axes.set_xlabel("Bytes sent per client")
    axes.set_axisbelow(True)
    axes.grid(color="#000000", alpha=0.07)
    axes.spines[:].set_color(_DARK_GREY)
    _set_ticks(axes.xaxis, span, 1, style.bytes_text)
    if span.zero is not None:
        places = [span.low * (span.zero / span.low) ** share for share in (0.3, 0.45)]
        axes.plot(places, [0, 0], transform=axes.get_xaxis_transform(), clip_on=False, **_BREAK)
    if len(panel.floors) == 1:
        (floor,) = panel.floors
        top = axes.secondary_xaxis("top")
        top.set_xlabel(f"Multiples of the floor ({floor:,.0f} bytes)", size=9, color=_DARK_GREY)
        _set_ticks(top.xaxis, span, floor, lambda floors: f"{floors:,g}×")
        top.tick_params(which="both", labelsize=9, colors=_DARK_GREY)


def _set_ticks(axis: Axis, span: _BytesAxis, unit: float, text_of: Callable[[float], str]) -> None:
    """Put ticks at round multiples of `unit` bytes, as many as there is room for."""
    low, high = span.low / unit, span.high / unit
    powers = [10.0**n for n in range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)]

    def multiples(steps: Sequence[int]) -> list[float]:
        return [step * power for power in powers for step in steps if low <= step * power <= high]

    steps = [(1, 2, 5), (1, 3)]
    choices = map(multiples, steps if high > 10 * low else [(1, 2, 3, 5), *steps])
    major = next((ticks for ticks in choices if len(ticks) <= 6), multiples([1]))
    ticks = {tick * unit: text_of(tick) for tick in major[:: math.ceil(len(major) / 7) or 1]}
    if span.zero is not None:
        ticks[span.zero] = "0"
    axis.set_ticks(list(ticks), list(ticks.values()))
    axis.set_ticks([tick * unit for tick in multiples(range(1, 10))], minor=True)
    axis.set_minor_formatter(NullFormatter())


def _draw_curve(
    axes: Axes, curve: Curve, measure: str, span: _BytesAxis, line_style: LineStyle
) -> None:
    best = curve.best_by(measure)
    others = [setting for setting in curve.settings if setting not in best]
    dots = {key: value for key, value in line_style.items() if key != "linestyle"}
    axes.plot(span.x(others), [setting.mean(measure) for setting in others], **dots, **_FAINT)
    silent = [setting for setting in best if not setting.bytes]
    for part in filter(None, (silent, best[len(silent) :])):
        y, y_margin = np.transpose([setting.estimates[measure] for setting in part])
        x_margin = [setting.estimates["bytes_per_client"].margin for setting in part]
        bars: dict[str, Any] = {"fmt": "none", "ecolor": line_style["color"], "elinewidth": 0.9}
        axes.errorbar(span.x(part), y, y_margin, x_margin, alpha=0.65, zorder=2.5, **bars)
        axes.plot(span.x(part), y, ms=6, lw=1.8, zorder=3, **line_style)


def _draw_bounds(axes: Axes, panel: Panel, measure: str, span: _BytesAxis) -> None:
    """Draw pooled and isolated, and fit the y axis to them and to every interval that is drawn."""
    shown = measure_in([panel])
    if measure == "regret":
        pooled, isolated = Estimate(0.0, math.nan), panel.bound("isolated_regret")
        ticks = FuncFormatter(lambda gap, _: f"{round(shown.scale * gap, 6):zg}")
    else:
        pooled, isolated = panel.bound("pooled"), panel.bound("isolated")
        ticks = style.ticks_of(shown)
    axes.yaxis.set_major_formatter(ticks)
    label = shown.worded(_LABELS[measure])
    if measure == "accuracy" and not math.isnan(panel.bound("accuracy_base").mean):
        label += ", mean of base and field"
    if measure == "regret" and len(panel.by_model) > 1:
        label += ",\neach against its own pooled"
    axes.set_ylabel(label)
    means = [pooled.mean, isolated.mean, *(setting.mean(measure) for setting in panel.settings)]
    drawn = (each.estimates[measure] for curve in panel.curves for each in curve.best_by(measure))
    means += [
        end for mean, half in (pooled, isolated, *drawn) for end in (mean - half, mean + half)
    ]
    if not (known := [mean for mean in means if not math.isnan(mean)]):
        return
    room = 0.09 * (max(known) - min(known)) or 0.01
    axes.set_ylim(min(known) - room, max(known) + room)
    left = 0.015 if span.zero is None else 0.11
    bounds = [("pooled", pooled, _POOLED), ("isolated", isolated, _ISOLATED)]
    suffixes = [""] * len(bounds)
    if measure == "accuracy" and len(panel.by_model) > 1:
        each_pooled = [("pooled", panel.bound("pooled", name), _POOLED) for name in panel.by_model]
        bounds = [*each_pooled, bounds[1]]
        suffixes = [*(f", {literal(name) or LEARNERS.default}" for name in panel.by_model), ""]
    for (name, (mean, margin), line_style), suffix in zip(bounds, suffixes, strict=True):
        if math.isnan(mean):
            continue
        axes.axhline(mean, zorder=1, **line_style)
        if margin > 0:
            axes.axhspan(mean - margin, mean + margin, color=line_style["color"], alpha=0.06, lw=0)
        is_upper = (name == "isolated") == (measure == "regret")
        # The name goes outside the bounds, at the end that the curves are far from.
        axes.annotate(
            name + suffix,
            (left if name == "pooled" else 0.985, mean),
            (0, 2.5 if is_upper else -3.5),
            xycoords=axes.get_yaxis_transform(),
            textcoords="offset points",
            ha="left" if name == "pooled" else "right",
            va="bottom" if is_upper else "top",
            size=9,
            color=line_style["color"],
        )
    if measure == "regret" and len(panel.floors) == 1 and isolated.mean > 0:
        gains = (0, 0.25, 0.5, 0.75, 0.9, 1)
        right = axes.secondary_yaxis("right")
        regrets = [isolated.mean * (1 - gain) for gain in gains]
        right.set_yticks(regrets, [f"{gain:.0%}" for gain in gains])
        right.set_ylabel("Share of the gain", size=9, color=_DARK_GREY)
        right.tick_params(labelsize=9, colors=_DARK_GREY)


def sweep_ascent_figure(panels: Sequence[Panel]) -> Figure:
    """Draw accuracy as the runs go on. Of too many settings, only typical ones are drawn."""
    settings = settings_in(panels)
    names = names_of(settings)
    if len(settings) > style.MAX_CURVES:
        settings = [curve.typical for curve in panels[0].curves][: style.MAX_CURVES]
    ascents = {setting: each for setting in settings if (each := _ascents_of(setting))}
    if not ascents:
        return message_figure(f"No finished cell has measured {measure_in(panels).name}")
    clock = next(iter(next(iter(ascents.values()))[0]))
    ascents = {setting: each for setting, each in ascents.items() if clock in each[0]}
    figure = new_figure(10, 3.9 + 0.12 * len(ascents))
    by_clock, by_bytes = figure.subplots(1, 2, sharey=True)
    by_clock.set_xlabel("Round")
    by_clock.locator_params("x", integer=clock == "round")
    last = max(each[clock][-1] for seeds in ascents.values() for each in seeds)
    scale = style.label_time(by_clock, last) if clock == "time" else 1
    lines: dict[Setting, Artist] = {}
    styles = _line_styles(panels, ascents)
    for (setting, seeds), line_style in zip(ascents.items(), styles, strict=True):
        x, sent, (mean, margin) = _over_seeds(seeds, clock)
        # Lines that coincide have their markers at different places, so that both show.
        line_style = line_style | {"ms": 5, "lw": 1.5, "markevery": (0.037 * len(lines) % 0.2, 0.2)}
        (lines[setting],) = by_clock.plot(x / scale, mean, **line_style)
        low, high = np.clip([mean - margin, mean + margin], measure_in(panels).least, 1)
        by_clock.fill_between(x / scale, low, high, color=line_style["color"], alpha=0.15, lw=0)
        if sent.any():
            by_bytes.plot(sent[sent > 0], mean[sent > 0], **line_style)
        else:
            by_bytes.axhline(mean[-1], **line_style | {"marker": ""})
    bounds = _draw_references(panels, list(ascents), clock, scale, by_clock, by_bytes)
    style.label_accuracy(by_clock, presenter_in(settings).accuracy_scope, measure_in(panels))
    style.cut_off_low_scores(by_clock, by_clock.dataLim.ymax)
    style.tidy_axes(by_clock)
    if any(setting.bytes for setting in ascents):
        by_bytes.set(xscale="log", xlabel="Bytes sent per client")
        by_bytes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: style.bytes_text(size)))
        style.tidy_axes(by_bytes)
    else:
        by_clock.set_subplotspec(figure.add_gridspec()[0])
        by_bytes.remove()
    _add_legend(figure, bounds | {names[setting]: line for setting, line in lines.items()})
    return figure


def _draw_references(
    panels: Sequence[Panel],
    drawn: list[Setting],
    clock: str,
    scale: float,
    by_clock: Axes,
    by_bytes: Axes,
) -> dict[str, Artist]:
    """Draw each panel's pooled and isolated as they rise, and against bytes as they end."""
    lines: dict[str, Artist] = {}
    for panel in (panel for panel in panels if set(panel.settings).intersection(drawn)):
        best = max(panel.comparable, key=lambda setting: np.nan_to_num(setting.mean("pooled")))
        for name, line_style in (("pooled", _POOLED), ("isolated", _ISOLATED)):
            if math.isnan(final := panel.bound(name).mean):
                continue
            by_bytes.axhline(final, zorder=1, **line_style)
            seeds = _ascents_of(best)
            if seeds and all(clock in each and name in each for each in seeds):
                x, _, (mean, _) = _over_seeds(seeds, clock, name)
                (line,) = by_clock.plot(x / scale, mean, zorder=3, **line_style)
            else:  # An older cell has only the final values.
                line = by_clock.axhline(final, zorder=3, **line_style)
            lines[f"{name} (reference)"] = line
    return lines


def _ascents_of(setting: Setting) -> list[dict[str, list[float]]]:
    return [row.ascent for row in setting.rows if row.ascent and row.ascent["accuracy"]]


def _over_seeds(
    seeds: list[dict[str, list[float]]], clock: str, measure: str = "accuracy"
) -> tuple[Floats, Floats, Floats]:
    """Return x, the mean bytes, and accuracy's mean and margin. A run that ended stays level."""
    x = np.unique(np.concatenate([each[clock] for each in seeds]))
    x = x[::-1][:: math.ceil(len(x) / _MAX_POINTS)][::-1]
    sent, accuracy = (
        np.array([np.interp(x, each[clock], np.array(each[name], float)) for each in seeds])
        for name in ("bytes", measure)
    )
    return x, sent.mean(axis=0), np.transpose([estimate(column) for column in accuracy.T])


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
    axis, styles = numeric_axis(list(protocols)), _protocol_styles(panels)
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
    figure = new_figure(7.2, 1.1 + 0.3 * len(drawn), _left_out(len(settings), _MAX_ROWS))
    axes = figure.add_subplot(xlabel=style.wrapped(column, 50), ylim=(len(drawn) - 0.5, -0.5))
    for place, (setting, (_, line_style)) in enumerate(drawn):
        mean, margin = setting.estimates[column]
        axes.errorbar([mean], [place], xerr=[margin], capsize=3, **line_style)
    axes.set_yticks(range(len(drawn)), [literal(name[:_MAX_NAME]) for _, (name, _) in drawn])
    style.tidy_axes(axes)
    return figure


def _left_out(count: int, limit: int) -> str:
    """Return a title that says how many curves or settings are drawn, if not all of them are."""
    return f"The first {limit} of {count:,}" if count > limit else ""


def _against_axis(
    panels: Sequence[Panel], axis: str, labels: dict[str, str], curves: dict[str, list[Setting]]
) -> Figure:
    """Draw measures side by side against an axis of numbers. `labels` maps each to its y label."""
    styles = _line_styles(panels, [own[0] for own in curves.values()])
    drawn = list(zip(curves.items(), styles, strict=True))[: style.MAX_CURVES]
    title = _left_out(len(curves), style.MAX_CURVES)
    figure = new_figure(4.4 + 2.8 * len(labels), 4 + 0.12 * len(drawn), title)
    x = {each: float(each.rows[0].labels[axis]) for own in curves.values() for each in own}
    lines: dict[str, Artist] = {}
    for place, (measure, label) in enumerate(labels.items(), 1):
        axes = figure.add_subplot(1, len(labels), place, xlabel=literal(axis), ylabel=label)
        for (name, own), line_style in drawn:
            points = np.transpose(sorted((x[each], *each.estimates[measure]) for each in own))
            x_values, means, margins = points
            lines[name] = axes.errorbar(x_values, means, margins, capsize=3, **line_style)[0]
        if 0 < _LOG_SCALE_RATIO * min(x.values()) <= max(x.values()):
            axes.set_xscale("log")
        style.tidy_axes(axes)
    _add_legend(figure, lines)
    return figure


def _add_legend(figure: Figure, lines: dict[str, Artist]) -> None:
    longest = min(_MAX_NAME, max(map(len, lines)))
    columns = max(1, int(11 * figure.get_figwidth()) // (longest + 8))
    style.legend_below(figure, [(name[:_MAX_NAME], line) for name, line in lines.items()], columns)


def byte_split_figure(panels: Sequence[Panel]) -> Figure:
    """Draw what each curve's typical setting sent, and what became of those bytes."""
    shown = [
        (panel.title, sending)
        for panel in panels[:MAX_PANELS]
        if (sending := {each.name: each.typical for each in panel.curves if each.typical.bytes})
    ]
    if not shown:
        return message_figure("No bytes were sent")
    unused = {"headers", "retries"}
    for setting in settings_in(panels):
        unused -= {part for part in unused if setting.mean(f"bytes_{part}")}
    heights = [len(settings) for _, settings in shown]
    figure = new_figure(9.5, 0.3 * sum(heights) + 0.45 * len(shown) + 0.75)
    grid = figure.subplots(
        len(shown), 2, sharex=True, sharey="row", squeeze=False, height_ratios=heights
    )
    for (left, right), (title, settings) in zip(grid, shown, strict=True):
        for axes, colours in zip((left, right), _SPLITS.values(), strict=True):
            used = {part: colour for part, colour in colours.items() if part not in unused}
            _draw_shares(axes, list(settings.values()), used)
        names = [
            f"{literal(textwrap.shorten(name, 60))}: {format_bytes(setting.bytes)}"
            for name, setting in settings.items()
        ]
        left.set_yticks(range(len(names)), names)
        left.set_ylim(len(names) - 0.5, -0.5)
        style.set_heading(left, title, 44)
    for axes, title in zip(grid[-1], _SPLITS, strict=True):
        axes.legend(title=title, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=5, **_COMPACT)
    return figure


def _draw_shares(axes: Axes, settings: list[Setting], colours: dict[str, str]) -> None:
    sizes = np.array([[each.mean(f"bytes_{part}") for each in settings] for part in colours])
    shares = sizes / sizes.sum(axis=0)
    for index, (part, colour) in enumerate(colours.items()):
        start, label = shares[:index].sum(axis=0), part.replace("_", " ")
        widths = shares[index]
        bars = axes.barh(range(len(settings)), widths, 0.75, start, color=colour, label=label)
        texts = [f"{share:.0%}" if share >= _MIN_LABELLED_SHARE else "" for share in widths]
        ink = style.BLACK if index else "white"
        axes.bar_label(bars, texts, label_type="center", size=8.5, color=ink)
    axes.set(xlim=(0, 1), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def figures_of(panels: Sequence[Panel]) -> dict[str, Callable[[], Figure]]:
    """Return a function that draws each figure of the report, by its name."""
    names = names_of(settings := settings_in(panels))
    details = [(names[setting], [row.details for row in setting.rows]) for setting in settings]
    own = presenter_in(settings).sweep_figures()
    return {
        "regret": partial(tradeoff_figure, panels, "regret"),
        measure_in(panels).key: partial(tradeoff_figure, panels, "accuracy"),
        "bytes": partial(byte_split_figure, panels),
        "ascent": partial(sweep_ascent_figure, panels),
        "trend": partial(trend_figure, panels),
        **{name: partial(draw, details) for name, draw in own.items()},
    }
