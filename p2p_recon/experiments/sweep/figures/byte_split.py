"""What each protocol's bytes held, and what became of them."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from p2p_recon.core.units import format_bytes
from p2p_recon.experiments.report import canvas
from p2p_recon.experiments.report.canvas import Canvas, plain
from p2p_recon.experiments.sweep.columns import CONTENTS, USES
from p2p_recon.experiments.sweep.figures.panels import MAX_PANELS, empty_figure, set_heading
from p2p_recon.experiments.sweep.settings import Panel, Setting

_SPLITS = {
    "What was sent": dict(zip(CONTENTS, ("#27496d", "#6c9bc3", "#c9dbea"), strict=True)),
    "What became of it": dict(zip(USES, ("#2f6b4f", "#e0b252", "#d9805f", "#cccccc"), strict=True)),
}
_LEAST_LABELLED = 0.08


def byte_split_figure(panels: Sequence[Panel]) -> Canvas:
    """A bar for each curve, at its typical setting."""
    shown = [
        (panel.title, sending)
        for panel in panels[:MAX_PANELS]
        if (sending := {at.name: at.typical for at in panel.curves if at.typical.bytes})
    ]
    if not shown:
        return empty_figure("No bytes were sent")
    heights = [len(settings) for _, settings in shown]
    figure = canvas.new_canvas(9.5, 0.3 * sum(heights) + 0.45 * len(shown) + 0.75)
    grid = figure.subplots(
        len(shown), 2, sharex=True, sharey="row", squeeze=False, height_ratios=heights
    )
    for (left, right), (title, settings) in zip(grid, shown, strict=True):
        for axes, colours in zip((left, right), _SPLITS.values(), strict=True):
            _draw(axes, list(settings.values()), colours)
        names = [
            f"{textwrap.shorten(plain(name), 60)}: {format_bytes(setting.bytes)}"
            for name, setting in settings.items()
        ]
        left.set_yticks(range(len(names)), names)
        left.set_ylim(len(names) - 0.5, -0.5)
        set_heading(left, title, 44)
    for axes, title in zip(grid[-1], _SPLITS, strict=True):
        axes.legend(
            title=title,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            ncols=4,
            frameon=False,
            fontsize=9,
            handlelength=1,
            handletextpad=0.4,
            columnspacing=1,
        )
    return figure


def _draw(axes: Axes, settings: list[Setting], colours: dict[str, str]) -> None:
    sizes = np.array([[at.mean(f"bytes_{part}") for at in settings] for part in colours])
    shares = sizes / sizes.sum(axis=0)
    for index, (part, colour) in enumerate(colours.items()):
        start, label = shares[:index].sum(axis=0), part.replace("_", " ")
        bars = axes.barh(
            range(len(settings)), shares[index], 0.75, start, color=colour, label=label
        )
        texts = [f"{share:.0%}" * bool(share >= _LEAST_LABELLED) for share in shares[index]]
        ink = canvas.BLACK if index else "white"
        axes.bar_label(bars, texts, label_type="center", size=8.5, color=ink)
    axes.set(xlim=(0, 1), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
