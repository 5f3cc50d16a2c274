"""How each class spread through the fleet."""

import numpy as np

from p2p_recon.experiments.record import Columns
from p2p_recon.experiments.report import canvas
from p2p_recon.experiments.report.canvas import Canvas, plain

_MOST_NAMED_CLASSES = 30
_TITLES = {
    "known": "Clients that have heard of it",
    "held": "Its examples that the mean client has",
}


def spread_figure(spread: Columns) -> Canvas:
    figure = canvas.new_canvas(10, 4)
    times, classes = spread["times"], spread["classes"]
    if not len(classes):
        canvas.say_instead(figure.subplots(), "No class was seen")
        return figure
    panels = figure.subplots(1, 2, sharey=True)
    order = np.argsort(np.isnan(spread["known"]).sum(axis=0), kind="stable")
    start = max(0, times[0] - np.ptp(times[:2]) / 2) if len(times) > 1 else 0
    edges = np.concatenate([[start], (times[:-1] + times[1:]) / 2, [max(times[-1], 1e-6)]])
    for axes, (name, title) in zip(panels, _TITLES.items(), strict=True):
        scale_s = canvas.label_time(axes, times[-1])
        cells = edges / scale_s, np.arange(len(classes) + 1) - 0.5, spread[name][:, order].T
        mesh = axes.pcolormesh(*cells, vmin=0, vmax=1, cmap="viridis", rasterized=True)
        axes.set_title(title, size=11)
    panels[0].invert_yaxis()
    panels[0].set_ylabel("Class, in order of first sighting")
    if len(classes) <= _MOST_NAMED_CLASSES:
        names = [plain(name)[-20:] for name in classes[order].tolist()]
        panels[0].set_yticks(range(len(classes)), names, size=7)
    figure.colorbar(mesh, ax=panels, format=canvas.PERCENT)
    return figure
