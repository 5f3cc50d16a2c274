"""A run's replay as an animated GIF, for a page or a talk that can't run the report's script."""

from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from numpy.typing import NDArray
from PIL import Image

from p2p_recon.core.arrays import Floats
from p2p_recon.core.errors import InputError
from p2p_recon.results.record import Record
from p2p_recon.results.report import style
from p2p_recon.results.report.gaps import broken
from p2p_recon.results.report.replay import Replay

FRAMES, _FRAME_MS, _LAST_FRAME_MS = 120, 90, 1500
_FRAMES_A_MESSAGE = 3
"""While its link is up, a message is drawn for at least so many frames, so that it is seen."""


def write_animation(record: Record, path: Path) -> None:
    if not record.clients or np.isnan(record.clients["accuracy"].astype(float)).all():
        raise InputError("the run has no accuracies in a clients.csv, so there is nothing to draw")
    scene = _Scene(record)
    frames = list(map(scene.frame, np.linspace(0, record.summary["time"], FRAMES)))
    palette = frames[FRAMES // 2].quantize(128, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [_FRAME_MS] * len(rest) + [_LAST_FRAME_MS]
    first.save(path, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)


class _Scene:
    """This draws the fleet beside the ascent, at any time."""

    def __init__(self, record: Record) -> None:
        self._replay, self._summary = Replay(record), record.summary
        figure = style.new_figure(8.4, 3.9)
        self._canvas, (fleet, ascent) = FigureCanvasAgg(figure), figure.subplots(1, 2)
        positions, count = self._replay.positions, len(self._replay.peers)
        self._links = LineCollection([], colors="#bbbbbb", linewidths=0.8, zorder=1)
        fleet.add_collection(self._links)
        fleet.update_datalim(np.column_stack([positions["x"], positions["y"]]))
        self._messages = fleet.scatter([], [], s=7, c=style.BLACK, lw=0, zorder=2)
        accuracies = self._replay.scores["score"]
        measure, best = record.measure, np.nanmax(accuracies)
        worst = min(best, max(np.nanmin(accuracies), style.LOWEST_SHOWN))
        shades = {"vmin": worst, "vmax": best, "cmap": "viridis"}
        size = min(110, 4_500 / count**0.9)
        self._dots = fleet.scatter([], [], size, [], ec=style.BLACK, lw=0.5, zorder=3, **shades)
        self._dots.set_cmap(self._dots.get_cmap().with_extremes(bad="white"))
        title = f"A client's {measure.name}"
        figure.colorbar(self._dots, label=title, format=style.ticks_of(measure), shrink=0.8)
        fleet.set(aspect="equal", frame_on=False, xticks=[], yticks=[])
        remarks = [self._replay.limits, "A hollow client is down, or has no current test."]
        if self._replay.messages:
            remarks.append("Dots are delivered messages, slowed down.")
        fleet.set_xlabel(style.wrapped(" ".join(remarks).strip(), 72), size=7)
        self._title = fleet.set_title(" ", size=10)
        scale_s = style.label_time(ascent, record.summary["time"])
        for name, label, colour, dashes in (
            ("pooled", "All examples pooled", style.BLACK, "--"),
            ("mean", f"Gossip ({record.summary['protocol']})", style.BLUE, "-"),
            ("isolated", "No messages", style.GREY, ":"),
        ):
            times, values = record.metrics["time"], record.metrics[f"accuracy_{name}"]
            if name != "pooled":
                times, values = broken(record, times), broken(record, values)
            text = style.legend_text(label)
            ascent.plot(times / scale_s, values, dashes, color=colour, label=text)
        for fault in record.incidents:
            if fault["start"] == fault["end"]:
                ascent.axvline(fault["start"] / scale_s, color="#000000", alpha=0.3, lw=1)
                continue
            span = np.minimum([fault["start"], fault["end"] or np.inf], record.summary["time"])
            ascent.axvspan(*span / scale_s, color="#000000", alpha=0.06, lw=0)
        style.label_accuracy(ascent, record.presenter.accuracy_scope, measure)
        style.cut_off_low_scores(ascent, ascent.dataLim.ymax)
        style.tidy_axes(ascent)
        ascent.legend(
            loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize=8
        )
        self._cursor = ascent.axvline(0, color=style.RED, lw=1)
        figure.draw_without_rendering()
        figure.set_layout_engine("none")

    def frame(self, time: float) -> Image.Image:
        replay, places = self._replay, self._places(time)
        links, scores, away = replay.links, replay.scores, replay.absences
        is_up = (links["start"] <= time) & (time < links["end"])
        ends = np.stack([places[links["one"][is_up]], places[links["other"][is_up]]], axis=1)
        self._links.set_segments(list(ends))
        accuracies, rows = np.full(len(places), np.nan), scores["time"] <= time
        rows &= time < scores["until"]
        accuracies[scores["peer"][rows]] = scores["score"][rows]
        accuracies[away["peer"][(away["start"] <= time) & (time < away["end"])]] = np.nan
        self._dots.set(offsets=places, array=accuracies)
        linked = np.zeros((len(places), len(places)), bool)
        linked[links["one"][is_up], links["other"][is_up]] = True
        self._messages.set_offsets(self._in_flight(time, places, linked | linked.T))
        faults = self._summary["faults"]
        now = [each["what"] for each in faults if each["start"] <= time < (each["end"] or np.inf)]
        self._title.set_text(
            style.wrapped(", ".join([self._replay.unit.text(time, 1), *now[:2]]), 50)
        )
        self._cursor.set_xdata([time / self._replay.unit.seconds])
        self._canvas.draw()  # type: ignore[no-untyped-call]
        return Image.fromarray(np.asarray(self._canvas.buffer_rgba())).convert("RGB")  # type: ignore[no-untyped-call]

    def _places(self, time: float) -> Floats:
        table, places = self._replay.positions, np.full((len(self._replay.peers), 2), np.nan)
        peers, starts = np.unique(table["peer"], return_index=True)
        for peer, rows in zip(
            peers, np.split(np.arange(len(table["peer"])), starts[1:]), strict=True
        ):
            places[peer] = [np.interp(time, table["time"][rows], table[key][rows]) for key in "xy"]
        return places

    def _in_flight(self, time: float, places: Floats, linked: NDArray[np.bool_]) -> Floats:
        if not (table := self._replay.messages):
            return np.empty((0, 2))
        least = _FRAMES_A_MESSAGE * self._summary["time"] / FRAMES or 1
        shares = (time - table["sent"]) / np.maximum(table["ended"] - table["sent"], least)
        is_delivered = np.array(self._replay.labels["fate"], str)[table["fate"]] == "delivered"
        rows = (shares > 0) & (shares < 1) & is_delivered
        rows &= (time < table["ended"]) | linked[table["sender"], table["receiver"]]
        start, end = places[table["sender"][rows]], places[table["receiver"][rows]]
        flying: Floats = start + shares[rows, None] * (end - start)
        return flying
