"""Accuracy against time, with the faults marked, and against bytes."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from p2p_recon.core.arrays import Floats
from p2p_recon.core.units import byte_scale
from p2p_recon.experiments.record import Columns, Record
from p2p_recon.experiments.report import style
from p2p_recon.experiments.report.style import literal, new_figure

_COLOURS = (style.BLUE, style.GREEN, style.PINK, style.SKY)
_MOST_NAMED_FAULTS = 6


def ascent_figure(runs: Sequence[tuple[str, Record]], title: str) -> Figure:
    """Pooled and isolated are those of the first run."""
    figure = new_figure(10, 4.1, title)
    by_time, by_bytes = figure.subplots(1, 2, sharey=True)
    by_time.set_ylabel(style.accuracy_label(in_domains=bool(runs[0][1].summary["domains"])))
    by_time.yaxis.set_major_formatter(style.PERCENT)
    last_s = max(record.metrics["time"][-1] for _, record in runs)
    scale_s = style.label_time(by_time, last_s)
    _draw(by_time, runs, [record.metrics["time"] / scale_s for _, record in runs])
    _mark_faults(by_time, runs, last_s, scale_s)
    sent = [record.metrics["bytes_per_client"] for _, record in runs]
    if most := max(each[-1] for each in sent):
        unit, scale = byte_scale(most)
        by_bytes.set_xlabel(f"Bytes sent per client ({unit})")
        _draw(by_bytes, runs, [each / scale for each in sent])
    else:
        style.show_message(by_bytes, "No bytes were sent")
    handles, labels = by_time.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _draw(axes: Axes, runs: Sequence[tuple[str, Record]], xs: list[Floats]) -> None:
    for (name, record), x, colour in zip(runs, xs, itertools.cycle(_COLOURS)):
        mean, worst, best = (record.metrics[f"accuracy_{key}"] for key in ("mean", "min", "max"))
        size = 3.5 if len(x) < 60 else 2
        axes.plot(x, mean, "o-", color=colour, ms=size, label=f"{literal(name)}: mean")
        error = record.metrics.get("sampling_error", 0 * mean)
        if is_sampled := (error > 0).any():
            named = "95% interval of a sample" if record is runs[0][1] else ""
            axes.vlines(x, mean - error, mean + error, color=colour, lw=1, label=named)
        label = f"worst to best {'sampled ' * int(is_sampled)}client" if len(runs) == 1 else None
        axes.fill_between(x, worst, best, color=colour, alpha=0.18, lw=0, label=label)
    x, metrics = xs[0], runs[0][1].metrics
    marker = "_" if len(x) == 1 else ""
    pooled, isolated = metrics["accuracy_pooled"], metrics["accuracy_isolated"]
    axes.plot(x, pooled, f"{marker}--", color=style.BLACK, lw=1.2, label="pooled")
    axes.plot(x, isolated, f"{marker}:", color=style.RED, lw=2, label="isolated")
    axes.set_xlim(left=0)
    style.tidy_axes(axes)


def _mark_faults(
    axes: Axes, runs: Sequence[tuple[str, Record]], last_s: float, scale_s: float
) -> None:
    """A band for each fault, and its name on a line of its own above the curves."""
    faults = {
        (fault["start"], min(last_s, fault["end"] or last_s), fault["what"])
        for _, record in runs
        for fault in record.summary["faults"]
        if fault["start"] < last_s
    }
    if not faults:
        return
    lanes = min(len(faults), _MOST_NAMED_FAULTS)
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
            text = f" {literal(what)[:48]} "
            axes.text(x, height + 0.005, text, size=8, ha=side, va="bottom", transform=along_time)


_MOST_LABELLED = 12


def domains_figure(found: dict[str, Any], rows: Columns) -> Figure:
    """`found` is the summary's `domains`, and `rows` is domains.csv."""
    figure = new_figure(10, 4.2)
    if not found["matrix"]:
        style.show_message(figure.subplots(), "No stage was finished")
        return figure
    heat, curves = figure.subplots(1, 2, width_ratios=(4, 5))
    draw_matrix(heat, found["matrix"], found["names"], found["sequence"])
    heat.set_title("Accuracy after each stage", size=11)
    rounds = rows["round"].max()
    line_styles = itertools.cycle(itertools.product(("-", "--"), style.COLOURS))
    for name, (dashes, colour) in zip(found["names"][:_MOST_LABELLED], line_styles, strict=False):
        own = rows["domain"] == name
        done = (rows["stage"][own] - 1) * rounds + rows["round"][own]
        label = style.legend_text(name[:30])
        curves.plot(done, rows["accuracy"][own], ".", ls=dashes, color=colour, label=label)
    for stage in range(1, len(found["matrix"])):
        curves.axvline(stage * rounds, color=style.GREY, lw=0.8)
    curves.set(xlabel="Round", xlim=(0, None), ylim=(0, 1.02))
    curves.locator_params("x", integer=True)
    curves.set_title("And round by round", size=11)
    curves.yaxis.set_major_formatter(style.PERCENT)
    curves.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    style.tidy_axes(curves)
    return figure


def draw_matrix(axes: Axes, matrix: Any, names: list[str], sequence: list[str] | None) -> None:
    """A row a stage. If all clients met one domain in it, that cell is framed."""
    values = 100 * np.array(matrix, dtype=float)
    axes.imshow(values, vmin=0, vmax=100, cmap="viridis", aspect="auto")
    axes.set(xlabel="Tested on", ylabel="After stage")
    if max(values.shape) > _MOST_LABELLED:
        return
    labels = [literal(name[:14]) for name in names]
    is_crowded = len(names) * max(map(len, labels)) > 32
    axes.set_xticks(
        range(len(names)), labels, rotation=35 * is_crowded, ha="right" if is_crowded else "center"
    )
    stages = [str(stage + 1) for stage in range(len(values))]
    for stage, name in enumerate((sequence or [])[: len(values)]):
        stages[stage] += f": {literal(name[:14])}"
        axes.add_patch(
            Rectangle(
                (names.index(name) - 0.47, stage - 0.47),
                0.94,
                0.94,
                fill=False,
                color=style.RED,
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


_MOST_NAMED_CLASSES = 30
_TITLES = {
    "known": "Clients that have heard of it",
    "held": "Its examples that the mean client has",
}


def spread_figure(spread: Columns) -> Figure:
    figure = new_figure(10, 4)
    times, classes = spread["times"], spread["classes"]
    if not len(classes):
        style.show_message(figure.subplots(), "No class was seen")
        return figure
    panels = figure.subplots(1, 2, sharey=True)
    order = np.argsort(np.isnan(spread["known"]).sum(axis=0), kind="stable")
    start = max(0, times[0] - np.ptp(times[:2]) / 2) if len(times) > 1 else 0
    edges = np.concatenate([[start], (times[:-1] + times[1:]) / 2, [max(times[-1], 1e-6)]])
    for axes, (name, title) in zip(panels, _TITLES.items(), strict=True):
        scale_s = style.label_time(axes, times[-1])
        cells = edges / scale_s, np.arange(len(classes) + 1) - 0.5, spread[name][:, order].T
        mesh = axes.pcolormesh(*cells, vmin=0, vmax=1, cmap="viridis", rasterized=True)
        axes.set_title(title, size=11)
    panels[0].invert_yaxis()
    panels[0].set_ylabel("Class, in order of first sighting")
    if len(classes) <= _MOST_NAMED_CLASSES:
        names = [literal(name)[-20:] for name in classes[order].tolist()]
        panels[0].set_yticks(range(len(classes)), names, size=7)
    figure.colorbar(mesh, ax=panels, format=style.PERCENT)
    return figure
