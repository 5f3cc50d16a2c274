"""A run's figures. Its traffic is drawn in graph.py."""

import itertools
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from p2p_recon.core.arrays import Floats
from p2p_recon.core.errors import InputError, suggest
from p2p_recon.core.units import byte_scale
from p2p_recon.network.topology import names_in
from p2p_recon.results.record import Record
from p2p_recon.results.report import style
from p2p_recon.results.report.graph import traffic_figure
from p2p_recon.results.report.score_plots import Runs, local_figure, loss_figure
from p2p_recon.results.report.style import literal, new_figure
from p2p_recon.results.report.summary import method_of, title_of

MAX_COLUMN_FIGURES = 12
"""A report draws at most this many of a user's metrics and counters."""
_MAX_NAMED_FAULTS, _MAX_NAMED_CLASSES, _MAX_NAME = 6, 30, 28
_SPREAD_TITLES = {
    "known": "Clients that have heard of it",
    "held": "Its examples that the mean client has",
}

_OF_SCORES = {"loss": loss_figure, "local": local_figure}


def run_figure(record: Record, kind: str, beside: Mapping[str, Record]) -> Figure:
    """Draw the figure that `Result.plot` was asked for."""
    runs = [(method_of(record.summary), record), *beside.items()]
    if kind == "ascent":
        if any(other.measure != record.measure for other in beside.values()):
            raise InputError(f"must be runs that measure {record.measure.name}", key="beside")
        return _ascent_figure(runs)
    if kind in _OF_SCORES and kind not in record.extra_columns:
        return _OF_SCORES[kind](runs)
    figures = {
        "traffic": traffic_figure,
        "spread": spread_figure,
        "holdings": holdings_figure,
        **record.presenter.run_figures(),
    }
    if kind not in figures:
        return time_figure(
            runs, find_column(kind, record.extra_columns, ["ascent", *_OF_SCORES, *figures])
        )
    if beside:
        raise InputError("only the ascent and a metric can show other runs", key="beside")
    return figures[kind](record)


def find_column(kind: str, columns: Collection[str], figures: Iterable[str]) -> str:
    """Find the column to plot. A prefix reaches a column that has a built-in figure's name."""
    for name in (kind, kind.removeprefix("metric_"), kind.removeprefix("counter_")):
        if name in columns:
            return name
    raise InputError(suggest(kind, [*figures, *columns]), key="kind")


def time_figure(runs: Runs, column: str) -> Figure:
    """Draw a user's metric or counter against time, for each run that has values of it."""
    drawn = [(name, record.metrics) for name, record in runs if column in record.metrics]
    if not any(np.isfinite(metrics[column]).any() for _, metrics in drawn):
        return style.message_figure(f"No value was measured for {column}")
    figure = new_figure(7.2, 3.6, title_of(runs[0][1].summary))
    axes = figure.add_subplot(ylabel=style.wrapped(column, 32))
    scale_s = style.label_time(axes, max(metrics["time"][-1] for _, metrics in drawn))
    for (_, metrics), colour in zip(drawn, itertools.cycle(style.RUN_COLOURS)):
        axes.plot(metrics["time"] / scale_s, metrics[column], "o-", color=colour, ms=3)
    axes.set_xlim(left=0)
    style.tidy_axes(axes)
    style.legend_below(figure, zip((name for name, _ in drawn), axes.lines, strict=True), 3)
    return figure


def _ascent_figure(runs: Runs) -> Figure:
    """Draw accuracy against time and against bytes, with the first run's pooled and isolated."""
    figure = new_figure(10, 4.1, title_of(runs[0][1].summary))
    by_time, by_bytes = figure.subplots(1, 2, sharey=True)
    style.label_accuracy(by_time, runs[0][1].presenter.accuracy_scope, runs[0][1].measure)
    last_s = max(record.metrics["time"][-1] for _, record in runs)
    scale_s = style.label_time(by_time, last_s)
    _draw_accuracy(by_time, runs, [record.metrics["time"] / scale_s for _, record in runs])
    style.cut_off_low_scores(by_time, by_time.dataLim.ymax)
    _mark_faults(by_time, runs, last_s, scale_s)
    sent = [record.metrics["bytes_per_client"] for _, record in runs]
    if most := max(each[-1] for each in sent):
        unit, scale = byte_scale(most)
        by_bytes.set_xlabel(f"Bytes sent per client ({unit})")
        _draw_accuracy(by_bytes, runs, [each / scale for each in sent])
    else:
        style.show_message(by_bytes, "No bytes were sent")
    handles, labels = by_time.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _draw_accuracy(axes: Axes, runs: Runs, xs: list[Floats]) -> None:
    for (name, record), x, colour in zip(runs, xs, itertools.cycle(style.RUN_COLOURS)):
        mean, worst, best = (record.metrics[f"accuracy_{key}"] for key in ("mean", "min", "max"))
        size = 3.5 if len(x) < 60 else 2
        axes.plot(x, mean, "o-", color=colour, ms=size, label=f"{literal(name)}: mean")
        error = record.metrics.get("sampling_error", 0 * mean)
        if is_sampled := (error > 0).any():
            named = "95% interval of a sample" if record is runs[0][1] else ""
            axes.vlines(x, mean - error, mean + error, color=colour, lw=1, label=named)
        label = "worst to best sampled client" if is_sampled else "worst to best client"
        label = label if len(runs) == 1 else ""
        axes.fill_between(x, worst, best, color=colour, alpha=0.18, lw=0, label=label)
    x, metrics = xs[0], runs[0][1].metrics
    marker = "_" if len(x) == 1 else ""
    pooled, isolated = metrics["accuracy_pooled"], metrics["accuracy_isolated"]
    axes.plot(x, pooled, f"{marker}--", color=style.BLACK, lw=1.2, label="pooled")
    axes.plot(x, isolated, f"{marker}:", color=style.RED, lw=2, label="isolated")
    axes.set_xlim(left=0)
    style.tidy_axes(axes)


def _mark_faults(axes: Axes, runs: Runs, last_s: float, scale_s: float) -> None:
    """Shade the time of each fault, and name it on a line of its own above the curves."""
    faults = {
        (fault["start"], min(last_s, fault["end"] or last_s), fault["what"])
        for _, record in runs
        for fault in record.summary["faults"]
        if fault["start"] < last_s
    }
    if not faults:
        return
    lanes = min(len(faults), _MAX_NAMED_FAULTS)
    low, high = axes.get_ylim()
    axes.set_ylim(low, low + (high - low) / (1 - 0.07 * lanes))
    axes.set_yticks([tick for tick in axes.get_yticks() if low <= tick <= min(1, high)])
    along_time = axes.get_xaxis_transform()
    for lane, (start, end, what) in enumerate(sorted(faults)):
        span, height = (start / scale_s, end / scale_s), 0.94 - 0.07 * lane
        axes.axvspan(*span, color=style.ORANGE, alpha=0.16 / len(faults) ** 0.5, lw=0, zorder=0)
        if lane < lanes:
            axes.plot(span, [height] * 2, "|-", color=style.ORANGE, transform=along_time)
            x, side = (span[0], "left") if start < 0.55 * last_s else (span[1], "right")
            text = f" {literal(what[:48])} "
            axes.text(x, height + 0.005, text, size=8, ha=side, va="bottom", transform=along_time)


def _row_title(record: Record) -> str:
    return "Class" if record.has_classes else "Stratum"


def spread_figure(record: Record) -> Figure:
    """Draw how each class spread through the clients over time."""
    spread = record.spread
    times, classes = spread["times"], spread["classes"]
    if not len(classes):
        return style.message_figure("No class was seen", 10)
    figure = new_figure(10, 4)
    panels = figure.subplots(1, 2, sharey=True)
    order = np.argsort(np.isnan(spread["known"]).sum(axis=0), kind="stable")
    start = max(0, times[0] - np.ptp(times[:2]) / 2) if len(times) > 1 else 0
    edges = np.concatenate([[start], (times[:-1] + times[1:]) / 2, [max(times[-1], 1e-6)]])
    for axes, (name, title) in zip(panels, _SPREAD_TITLES.items(), strict=True):
        scale_s = style.label_time(axes, times[-1])
        cells = edges / scale_s, np.arange(len(classes) + 1) - 0.5, spread[name][:, order].T
        mesh = axes.pcolormesh(*cells, vmin=0, vmax=1, cmap="viridis", rasterized=True)
        axes.set_title(title, size=11)
    panels[0].invert_yaxis()
    panels[0].set_ylabel(f"{_row_title(record)}, in order of first observation")
    if len(classes) <= _MAX_NAMED_CLASSES:
        names = [literal(str(name)[-_MAX_NAME:]) for name in classes[order].tolist()]
        panels[0].set_yticks(range(len(classes)), names, size=7)
    figure.colorbar(mesh, ax=panels, format=style.PERCENT)
    return figure


def holdings_figure(record: Record) -> Figure:
    """Draw how many distinct examples of each class each client observed."""
    seen, names = record.observations, names_in(record.graph)
    if not len(seen["client"]):
        return style.message_figure("No example was seen", 10)
    classes, rows = np.unique(seen["class"], return_inverse=True)
    examples = np.unique(seen["example"], return_inverse=True)[1]
    clients = record.summary["clients"]
    firsts = np.unique(examples * clients + seen["client"], return_index=True)[1]
    counts = np.zeros((len(classes), clients), np.int32)
    np.add.at(counts, (rows[firsts], seen["client"][firsts]), 1)
    figure = new_figure(10, 4)
    axes = figure.add_subplot(xlabel="Client", ylabel=_row_title(record))
    cells = np.arange(clients + 1) - 0.5, np.arange(len(classes) + 1) - 0.5
    mesh = axes.pcolormesh(*cells, np.ma.masked_equal(counts, 0), vmin=0, rasterized=True)
    axes.invert_yaxis()
    axes.locator_params(integer=True)
    if len(classes) <= _MAX_NAMED_CLASSES:
        labels = [literal(str(name)[-_MAX_NAME:]) for name in classes.tolist()]
        axes.set_yticks(range(len(classes)), labels, size=8)
    if clients <= _MAX_NAMED_CLASSES:
        labels = [literal(str(names[client])[-20:]) for client in range(clients)]
        rotation = 90 if max(map(len, labels)) > 3 else 0
        axes.set_xticks(range(clients), labels, size=8, rotation=rotation)
    figure.colorbar(mesh, label="Examples", ticks=MaxNLocator(integer=True))
    return figure
