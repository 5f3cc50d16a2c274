"""A sweep's accuracy: as the runs go on, and at their end against an axis of numbers."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.ticker import FuncFormatter

from p2p_recon.core.arrays import Floats
from p2p_recon.experiments.report import canvas
from p2p_recon.experiments.report.canvas import Canvas, plain
from p2p_recon.experiments.sweep.figures.panels import empty_figure
from p2p_recon.experiments.sweep.grouping import grouped
from p2p_recon.experiments.sweep.settings import (
    Panel,
    Setting,
    estimate,
    in_domains,
    names_of,
    varied_axes,
)

MAX_CURVES = 18
_MOST_POINTS, _WORTH_LOGARITHMS = 120, 100


def sweep_ascent_figure(panels: Sequence[Panel]) -> Canvas:
    """Of many settings, each protocol's typical one in the first panel."""
    settings = [setting for panel in panels for setting in panel.settings]
    names = names_of(settings)
    if len(settings) > MAX_CURVES:
        settings = [curve.typical for curve in panels[0].curves][:MAX_CURVES]
    ascents = {at: each for at in settings if (each := _ascents_of(at))}
    if not ascents:
        return empty_figure("No finished cell has measured accuracy")
    clock = next(iter(next(iter(ascents.values()))[0]))
    ascents = {at: each for at, each in ascents.items() if clock in each[0]}
    figure = canvas.new_canvas(10, 3.9 + 0.12 * len(ascents))
    by_clock, by_bytes = figure.subplots(1, 2, sharey=True)
    by_clock.set_xlabel("Round")
    by_clock.locator_params("x", integer=clock == "round")
    last = max(each[clock][-1] for seeds in ascents.values() for each in seeds)
    scale = canvas.label_time(by_clock, last) if clock == "time" else 1
    lines: dict[Setting, Artist] = {}
    for (setting, seeds), evaluation in zip(ascents.items(), _evaluations(), strict=False):
        x, sent, (mean, margin) = _over_seeds(seeds, clock)
        (lines[setting],) = by_clock.plot(x / scale, mean, **evaluation)
        low, high = np.clip([mean - margin, mean + margin], 0, 1)
        by_clock.fill_between(x / scale, low, high, **_band(evaluation))
        if sent.any():
            by_bytes.plot(sent[sent > 0], mean[sent > 0], **evaluation)
        else:
            by_bytes.axhline(mean[-1], **evaluation)
    by_clock.set_ylabel(canvas.accuracy_label(in_domains=in_domains(settings)))
    by_clock.yaxis.set_major_formatter(canvas.PERCENT)
    canvas.tidy_axes(by_clock)
    if any(setting.bytes for setting in ascents):
        by_bytes.set(xscale="log", xlabel="Bytes sent a client")
        by_bytes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: canvas.bytes_text(size)))
        canvas.tidy_axes(by_bytes)
    else:
        by_clock.set_subplotspec(figure.add_gridspec()[0])
        by_bytes.remove()
    _add_legend(figure, {names[setting]: line for setting, line in lines.items()})
    return figure


def _ascents_of(setting: Setting) -> list[dict[str, list[float]]]:
    return [row.ascent for row in setting.rows if row.ascent and row.ascent["accuracy"]]


def _over_seeds(seeds: list[dict[str, list[float]]], clock: str) -> tuple[Floats, Floats, Floats]:
    """Places, mean bytes, and accuracy's mean and margin. A run that has ended stays as it was."""
    x = np.unique(np.concatenate([each[clock] for each in seeds]))
    x = x[::-1][:: math.ceil(len(x) / _MOST_POINTS)][::-1]
    sent, accuracy = (
        np.array([np.interp(x, each[clock], each[name]) for each in seeds])
        for name in ("bytes", "accuracy")
    )
    return x, sent.mean(axis=0), np.transpose([estimate(column) for column in accuracy.T])


def numeric_axis(panels: Sequence[Panel]) -> str | None:
    """The first axis whose values are plain numbers."""
    settings = [setting for panel in panels for setting in panel.settings]
    for name in varied_axes(settings):
        with suppress(ValueError):
            if all(math.isfinite(float(at.rows[0].labels[name])) for at in settings):
                return name
    return None


def trend_figure(panels: Sequence[Panel]) -> Canvas:
    if (axis := numeric_axis(panels)) is None:
        return empty_figure("No axis has plain numbers for values")
    settings = [setting for panel in panels for setting in panel.settings]
    names = names_of(settings, without=axis)
    curves = list(grouped(settings, names.__getitem__).items())[:MAX_CURVES]
    measures = {"accuracy": "Final accuracy"}
    if any(setting.mean("pool_size") > 1 for setting in settings):
        measures["pool_size"] = "Pool size"
    figure = canvas.new_canvas(4.4 + 2.8 * len(measures), 4 + 0.12 * len(curves))
    values, lines = sorted(float(at.rows[0].labels[axis]) for at in settings), {}
    for place, (measure, label) in enumerate(measures.items(), 1):
        axes = figure.add_subplot(1, len(measures), place, xlabel=plain(axis), ylabel=label)
        for (name, own), evaluation in zip(curves, _evaluations(), strict=False):
            points = sorted((float(at.rows[0].labels[axis]), *at.estimates[measure]) for at in own)
            lines[name] = axes.errorbar(*np.transpose(points), marker="o", capsize=3, **evaluation)[
                0
            ]
        if values[0] > 0 and values[-1] >= _WORTH_LOGARITHMS * values[0]:
            axes.set_xscale("log")
        canvas.tidy_axes(axes)
    figure.axes[0].yaxis.set_major_formatter(canvas.PERCENT)
    _add_legend(figure, lines)
    return figure


def _evaluations() -> Iterator[dict[str, Any]]:
    """The first is thick, so that it shows under an exact method's equal curve."""
    for place, (dashes, colour) in enumerate(itertools.product(("-", "--", ":"), canvas.COLOURS)):
        yield {"color": colour, "linestyle": dashes, "lw": 1.5 if place else 3}


def _band(evaluation: dict[str, Any]) -> dict[str, Any]:
    return {"color": evaluation["color"], "alpha": 0.15, "lw": 0}


def _add_legend(figure: Canvas, lines: dict[str, Artist]) -> None:
    labels = [canvas.legend_text(name[:60]) for name in lines]
    columns = max(1, int(11 * figure.get_figwidth()) // (max(map(len, labels)) + 7))
    figure.legend(lines.values(), labels, loc="outside lower center", ncols=columns, frameon=False)
