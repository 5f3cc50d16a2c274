"""Regret, or accuracy, against the bytes that were sent: a sweep's main figure."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter

from p2p_recon.experiments.report import canvas
from p2p_recon.experiments.report.canvas import Canvas
from p2p_recon.experiments.sweep.figures.panels import (
    MAX_PANELS,
    empty_figure,
    looks_of,
    panel_grid,
    set_heading,
)
from p2p_recon.experiments.sweep.settings import Curve, Panel, Setting

Measure = Literal["regret", "accuracy"]

_LABELS = {"regret": "Regret (points of accuracy)", "accuracy": "Final accuracy"}
_FRONT: dict[str, Any] = {"color": "#e4e4e4", "lw": 7, "marker": "o", "ms": 11}
_POOLED: dict[str, Any] = {"color": canvas.BLACK, "ls": "--", "lw": 1}
_ISOLATED: dict[str, Any] = {"color": canvas.RED, "ls": ":", "lw": 1.6}
_FAINT: dict[str, Any] = {"ls": "", "ms": 4, "alpha": 0.3}
_SOFT = "#555555"
_BREAK: dict[str, Any] = {"marker": [(-0.5, -1), (0.5, 1)], "ms": 8, "ls": "", "color": _SOFT}


class _Span(NamedTuple):
    """The x axis. A log scale has no zero, so no bytes at all stand apart, on its left."""

    low: float
    high: float
    zero: float | None

    @classmethod
    def of(cls, settings: Sequence[Setting]) -> Self:
        sent = [at.bytes for at in settings if at.bytes] or [settings[0].mean("floor")]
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


def tradeoff_figure(panels: Sequence[Panel], measure: Measure) -> Canvas:
    panels = panels[:MAX_PANELS]
    settings = [setting for panel in panels for setting in panel.settings]
    if all(math.isnan(setting.mean(measure)) for setting in settings):
        return empty_figure(f"No finished cell has measured {measure}")
    evaluations = looks_of(panels)
    legend = _legend(panels, evaluations, measure)
    longest = max(map(len, legend))
    columns = max(1, (86 if len(panels) == 1 else 132) // (longest + 7))
    rows = math.ceil(len(legend) / columns)
    figure, grid = panel_grid(len(panels), rows)
    for axes, panel in zip(grid, panels, strict=True):
        alike = (other for other in panels if other.floors == panel.floors)  # They share an axis.
        span = _Span.of([setting for other in alike for setting in other.settings])
        _lay_out_bytes(axes, panel, span)
        for curve in reversed(panel.curves):  # The first one is drawn on top.
            _draw_curve(axes, curve, measure, span, evaluations[curve.name])
        if measure == "regret":
            _draw_front(axes, panel, span)
        _draw_bounds(axes, panel, measure, span)
        set_heading(axes, panel.title, 64 if len(panels) == 1 else 40)
    figure.legend(
        legend.values(),
        list(map(canvas.legend_text, legend)),
        loc="outside lower center",
        ncols=math.ceil(len(legend) / rows),
        frameon=False,
        fontsize=9.5,
        handlelength=2.4,
        columnspacing=1.4,
    )
    return figure


def _legend(
    panels: Sequence[Panel], evaluations: dict[str, dict[str, Any]], measure: Measure
) -> dict[str, Line2D]:
    legend = {
        name: Line2D([], [], ms=6, lw=1.8, **evaluation) for name, evaluation in evaluations.items()
    }
    if measure == "regret" and any(at.bytes for panel in panels for at in panel.front):
        legend["Pareto front"] = Line2D([], [], **_FRONT)
    curves = [curve for panel in panels for curve in panel.curves]
    if any(len(curve.best_by(measure)) < len(curve.settings) for curve in curves):
        legend["other settings"] = Line2D([], [], marker="o", color=_SOFT, **_FAINT)
    return legend


def _lay_out_bytes(axes: Axes, panel: Panel, span: _Span) -> None:
    axes.set_xscale("log")
    axes.set_xlim(span.left, span.high)
    axes.set_xlabel("Bytes sent a client")
    axes.set_axisbelow(True)
    axes.grid(color="#000000", alpha=0.07)
    axes.spines[:].set_color(_SOFT)
    _set_ticks(axes.xaxis, span, 1, canvas.bytes_text)
    if span.zero is not None:
        places = [span.low * (span.zero / span.low) ** share for share in (0.3, 0.45)]
        axes.plot(places, [0, 0], transform=axes.get_xaxis_transform(), clip_on=False, **_BREAK)
    if len(panel.floors) == 1:
        (floor,) = panel.floors
        top = axes.secondary_xaxis("top")
        top.set_xlabel(f"Multiples of the floor ({floor:,.0f} bytes)", size=9, color=_SOFT)
        _set_ticks(top.xaxis, span, floor, lambda floors: f"{floors:,g}×")
        top.tick_params(which="both", labelsize=9, colors=_SOFT)


def _set_ticks(axis: Axis, span: _Span, unit: float, text_of: Callable[[float], str]) -> None:
    """At round numbers of `unit` bytes, as many as there is room for."""
    low, high = span.low / unit, span.high / unit
    powers = [10.0**n for n in range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)]

    def multiples(steps: Sequence[int]) -> list[float]:
        return [step * power for power in powers for step in steps if low <= step * power <= high]

    choices = map(multiples, ((1, 2, 3, 5), (1, 2, 5), (1, 3))[high > 10 * low :])
    major = next((ticks for ticks in choices if len(ticks) <= 6), multiples([1]))
    ticks = {tick * unit: text_of(tick) for tick in major[:: math.ceil(len(major) / 7) or 1]}
    ticks |= {} if span.zero is None else {span.zero: "0"}
    axis.set_ticks(list(ticks), list(ticks.values()))
    axis.set_ticks([tick * unit for tick in multiples(range(1, 10))], minor=True)
    axis.set_minor_formatter(NullFormatter())


def _draw_curve(
    axes: Axes, curve: Curve, measure: Measure, span: _Span, evaluation: dict[str, Any]
) -> None:
    best = curve.best_by(measure)
    others = [setting for setting in curve.settings if setting not in best]
    dots = {key: value for key, value in evaluation.items() if key != "linestyle"}
    axes.plot(span.x(others), [at.mean(measure) for at in others], **dots, **_FAINT)
    silent = [setting for setting in best if not setting.bytes]
    for part in filter(None, (silent, best[len(silent) :])):
        y, y_margin = np.transpose([setting.estimates[measure] for setting in part])
        x_margin = [setting.estimates["bytes_per_client"].margin for setting in part]
        bars: dict[str, Any] = {"fmt": "none", "ecolor": evaluation["color"], "elinewidth": 0.9}
        axes.errorbar(span.x(part), y, y_margin, x_margin, alpha=0.65, zorder=2.5, **bars)
        axes.plot(span.x(part), y, ms=6, lw=1.8, zorder=3, **evaluation)


def _draw_front(axes: Axes, panel: Panel, span: _Span) -> None:
    front = [setting for setting in panel.front if setting.bytes]
    axes.plot(span.x(front), [setting.mean("regret") for setting in front], zorder=0.6, **_FRONT)


def _draw_bounds(axes: Axes, panel: Panel, measure: Measure, span: _Span) -> None:
    """They set the y axis, with the means: the wide interval of two seeds may run off it."""
    if measure == "regret":
        pooled, isolated = (0.0, math.nan), panel.bound("isolated_regret")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda gap, _: f"{round(100 * gap, 4):zg}"))
    else:
        pooled, isolated = panel.bound("pooled"), panel.bound("isolated")
        axes.yaxis.set_major_formatter(canvas.PERCENT)
    is_mixed = measure == "accuracy" and not math.isnan(panel.bound("accuracy_base").mean)
    axes.set_ylabel(_LABELS[measure] + ", mean of base and field" * is_mixed)
    means = [pooled[0], isolated[0], *(setting.mean(measure) for setting in panel.settings)]
    if not (known := [mean for mean in means if not math.isnan(mean)]):
        return
    room = 0.09 * (max(known) - min(known)) or 0.01
    axes.set_ylim(min(known) - room, max(known) + room)
    left = 0.015 if span.zero is None else 0.11
    bounds = [("pooled", pooled, _POOLED), ("isolated", isolated, _ISOLATED)]
    for name, (mean, margin), style in bounds:
        if math.isnan(mean):
            continue
        axes.axhline(mean, zorder=1, **style)
        if margin > 0:
            axes.axhspan(mean - margin, mean + margin, color=style["color"], alpha=0.06, lw=0)
        is_upper = (name == "isolated") == (measure == "regret")
        axes.annotate(  # Outside the bounds, and at the end that the curves are far from.
            name,
            (left if name == "pooled" else 0.985, mean),
            (0, 2.5 if is_upper else -3.5),
            xycoords=axes.get_yaxis_transform(),
            textcoords="offset points",
            ha="left" if name == "pooled" else "right",
            va="bottom" if is_upper else "top",
            size=9,
            color=style["color"],
        )
    if measure == "regret" and len(panel.floors) == 1 and isolated[0] > 0:
        gains = (0, 0.25, 0.5, 0.75, 0.9, 1)
        right = axes.secondary_yaxis("right")
        right.set_yticks([isolated[0] * (1 - at) for at in gains], [f"{at:.0%}" for at in gains])
        right.set_ylabel("Share of the gain", size=9, color=_SOFT)
        right.tick_params(labelsize=9, colors=_SOFT)
