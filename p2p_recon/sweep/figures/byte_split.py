"""What the bytes held, and what became of them."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from p2p_recon.core.units import format_bytes
from p2p_recon.results.report import style
from p2p_recon.results.report.style import message_figure, new_figure
from p2p_recon.sweep.columns import CONTENTS, USES
from p2p_recon.sweep.figures.styles import MAX_PANELS
from p2p_recon.sweep.means import Panel, Setting, settings_in

_SPLITS = {
    "What was sent": dict(
        zip(CONTENTS, ("#35618f", "#6c9bc3", "#c9dbea", "#b9a5d1", "#e8c4d8"), strict=True)
    ),
    "What became of it": dict(zip(USES, ("#2f6b4f", "#e0b252", "#d9805f", "#cccccc"), strict=True)),
}
_MIN_LABELLED_SHARE = 0.08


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
    lines = max(style.wrapped(name, 24).count("\n") for _, own in shown for name in own)
    figure = new_figure(9.5, (0.42 + 0.16 * lines) * sum(heights) + 0.7 * len(shown) + 0.4)
    grid = figure.subplots(
        len(shown), 2, sharex=True, sharey="row", squeeze=False, height_ratios=heights
    )
    for (left, right), (title, settings) in zip(grid, shown, strict=True):
        for axes, (split, colours) in zip((left, right), _SPLITS.items(), strict=True):
            axes.set_xlabel(split)
            used = {part: colour for part, colour in colours.items() if part not in unused}
            _draw_shares(axes, list(settings.values()), used)
        names = [
            f"{style.wrapped(name, 24)}\n{format_bytes(setting.bytes)}"
            for name, setting in settings.items()
        ]
        left.set_yticks(range(len(names)), names)
        left.set_ylim(len(names) - 0.5, -0.5)
        style.set_heading(left, title, 44)
    parts = [(str(bars.get_label()), bars[0]) for axes in grid[0] for bars in axes.containers]
    style.legend_below(figure, parts, len(parts), handlelength=1, columnspacing=1)
    return figure


def _draw_shares(axes: Axes, settings: list[Setting], colours: dict[str, str]) -> None:
    sizes = np.array([[each.mean(f"bytes_{part}") for each in settings] for part in colours])
    shares = sizes / sizes.sum(axis=0)
    for index, (part, colour) in enumerate(colours.items()):
        start, label = shares[:index].sum(axis=0), part.replace("_", " ")
        widths = shares[index]
        bars = axes.barh(range(len(settings)), widths, 0.75, start, color=colour, label=label)
        texts = [f"{share:.0%}" if share >= _MIN_LABELLED_SHARE else "" for share in widths]
        ink = style.ON_LIGHT if index else style.ON_DARK
        axes.bar_label(bars, texts, label_type="center", size=9, color=ink)
    axes.set(xlim=(0, 1), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
