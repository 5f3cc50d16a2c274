"""Accuracy against time, with the faults marked, and against bytes."""

import itertools
from collections.abc import Sequence

from matplotlib.axes import Axes

from p2p_recon.core.arrays import Floats
from p2p_recon.core.units import byte_scale
from p2p_recon.experiments.record import Record
from p2p_recon.experiments.report import canvas
from p2p_recon.experiments.report.canvas import Canvas, plain

_COLOURS = (canvas.BLUE, canvas.GREEN, canvas.PINK, canvas.SKY)
_MOST_NAMED_FAULTS = 6


def ascent_figure(runs: Sequence[tuple[str, Record]], title: str) -> Canvas:
    """Pooled and isolated are those of the first run."""
    figure = canvas.new_canvas(10, 4.1, title)
    by_time, by_bytes = figure.subplots(1, 2, sharey=True)
    by_time.set_ylabel(canvas.accuracy_label(in_domains=bool(runs[0][1].summary["domains"])))
    by_time.yaxis.set_major_formatter(canvas.PERCENT)
    last_s = max(record.metrics["time"][-1] for _, record in runs)
    scale_s = canvas.label_time(by_time, last_s)
    _draw(by_time, runs, [record.metrics["time"] / scale_s for _, record in runs])
    _mark_faults(by_time, runs, last_s, scale_s)
    sent = [record.metrics["bytes_per_client"] for _, record in runs]
    if most := max(each[-1] for each in sent):
        unit, scale = byte_scale(most)
        by_bytes.set_xlabel(f"Bytes sent a client ({unit})")
        _draw(by_bytes, runs, [each / scale for each in sent])
    else:
        canvas.say_instead(by_bytes, "No bytes were sent")
    handles, labels = by_time.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _draw(axes: Axes, runs: Sequence[tuple[str, Record]], xs: list[Floats]) -> None:
    for (name, record), x, colour in zip(runs, xs, itertools.cycle(_COLOURS)):
        mean, worst, best = (record.metrics[f"accuracy_{key}"] for key in ("mean", "min", "max"))
        size = 3.5 if len(x) < 60 else 2
        axes.plot(x, mean, "o-", color=colour, ms=size, label=f"{plain(name)}: mean")
        error = record.metrics.get("sampling_error", 0 * mean)
        if is_sampled := (error > 0).any():
            named = "95% interval of a sample" if record is runs[0][1] else ""
            axes.vlines(x, mean - error, mean + error, color=colour, lw=1, label=named)
        label = f"worst to best {'sampled ' * int(is_sampled)}client" if len(runs) == 1 else None
        axes.fill_between(x, worst, best, color=colour, alpha=0.18, lw=0, label=label)
    x, metrics = xs[0], runs[0][1].metrics
    marker = "_" if len(x) == 1 else ""
    pooled, isolated = metrics["accuracy_pooled"], metrics["accuracy_isolated"]
    axes.plot(x, pooled, f"{marker}--", color=canvas.BLACK, lw=1.2, label="pooled")
    axes.plot(x, isolated, f"{marker}:", color=canvas.RED, lw=2, label="isolated")
    axes.set_xlim(left=0)
    canvas.tidy_axes(axes)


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
        axes.axvspan(*span, color=canvas.ORANGE, alpha=0.16 / len(faults) ** 0.5, lw=0, zorder=0)
        if lane < lanes:
            axes.plot(span, [height] * 2, "|-", color=canvas.ORANGE, transform=along_time)
            x, side = (span[0], "left") if start < 0.55 * last_s else (span[1], "right")
            text = f" {plain(what)[:48]} "
            axes.text(x, height + 0.005, text, size=8, ha=side, va="bottom", transform=along_time)
