"""What every figure shares: its colours, its axes, and how it is saved or shown."""

import io
import textwrap
import warnings
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from p2p_recon.core.units import byte_scale

BLUE, GREEN, PINK, SKY = "#0072b2", "#009e73", "#cc79a7", "#56b4e9"
BLACK, RED, ORANGE, GREY = "#222222", "#d55e00", "#e69f00", "#999999"
COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY, RED)
PERCENT = FuncFormatter(lambda share, _: f"{round(100 * share, 2):g}%")


class Canvas(Figure):
    """A figure that pyplot doesn't hold on to, and that a notebook shows all the same."""

    def _repr_svg_(self) -> str:
        return as_svg(self)


def new_figure(width: float, height: float, title: str = "") -> Canvas:
    figure = Canvas(figsize=(width, height), layout="constrained")
    if title:
        figure.suptitle(literal(title))
    return figure


def literal(text: object) -> str:
    """A user's text, which matplotlib must not take for mathematics."""
    return "".join(filter(str.isprintable, str(text))).replace("$", r"\$")


def legend_text(name: str) -> str:
    return f"\N{ZERO WIDTH SPACE}{literal(name)}"  # Else `_mine` is left out.


def bytes_text(size: float) -> str:
    unit, scale = byte_scale(size)
    return f"{size / scale:g} {unit}"


def accuracy_label(*, in_domains: bool) -> str:
    return "Accuracy over all domains" if in_domains else "Accuracy on the classes seen so far"


def label_time(axes: Axes, last_s: float) -> float:
    """Label the x axis in a unit that suits, and return the seconds in one of it."""
    scales = {"days": 86_400, "h": 3_600, "min": 60}
    unit = next((unit for unit, scale in scales.items() if last_s >= 10 * scale), "s")
    axes.set_xlabel(f"Simulated time ({unit})")
    return scales.get(unit, 1)


def tidy_axes(axes: Axes) -> None:
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def show_message(axes: Axes, text: str) -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, text, ha="center", transform=axes.transAxes)


def save(figure: Figure, file: Path | io.StringIO, kind: str) -> None:
    metadata = {"Date": None, "Creator": None} if kind == "svg" else None
    with matplotlib.rc_context({"svg.hashsalt": "p2p-recon"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format=kind, dpi=150, metadata=metadata)


def as_svg(figure: Figure) -> str:
    save(figure, text := io.StringIO(), "svg")
    return text.getvalue()


def set_heading(axes: Axes, text: str, width: int) -> None:
    lines = textwrap.fill(literal(text), width, max_lines=3, break_on_hyphens=False)
    axes.set_title(lines, loc="left", size=10.5, weight="bold")


def message_figure(text: str) -> Canvas:
    figure = new_figure(7.2, 1)
    show_message(figure.subplots(), text)
    return figure
