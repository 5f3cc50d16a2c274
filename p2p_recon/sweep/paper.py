"""A sweep's results as a paper takes them: figures of one column, and LaTeX and Markdown tables."""

import math
import re
from collections.abc import Iterator, Sequence

from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from p2p_recon.core.units import byte_scale
from p2p_recon.results.report.summary import printable
from p2p_recon.sweep.choosing import how_chosen
from p2p_recon.sweep.means import Panel, having, names_of, settings_in
from p2p_recon.sweep.store import SweepRecord

COLUMN_INCHES = 3.25
_PANEL_INCHES, _LEGEND_ROW_INCHES, _POINTS, _THINNING = 2.3, 0.14, 7, 0.65
_LETTERS_A_LINE = 58


def at_column_width(figure: Figure) -> Figure:
    """Lay a figure out again, with its panels one under another and its text at 7 points."""
    grid = figure.add_gridspec(len(figure.axes), 1)
    for place, axes in enumerate(figure.axes):
        axes.set_subplotspec(grid[place])
        axes.set_ylabel(_broken(axes.get_ylabel() or figure.axes[0].get_ylabel(), 38))
        axes.set_title(_broken(axes.get_title("left"), 48), loc="left", weight="bold")
        axes.tick_params(labelleft=True)
        for each in (axes, *axes.child_axes):
            each.tick_params(which="both", labelsize=_POINTS, width=0.5, pad=1.5)
    rows = 0
    if figure.legends:
        old = figure.legends.pop()
        labels = [_broken(text.get_text(), 50) for text in old.texts]
        columns = max(1, _LETTERS_A_LINE // (max(map(len, labels)) + 8))
        rows = math.ceil(len(labels) / columns)
        handles = [each for each in old.legend_handles if each]
        figure.legend(
            handles,
            labels,
            loc="outside lower center",
            ncols=columns,
            frameon=False,
            fontsize=_POINTS,
        )
    for artist in figure.findobj():
        if isinstance(artist, Text):
            artist.set_fontsize(_POINTS)
        elif isinstance(artist, Line2D):
            artist.set(
                lw=_THINNING * artist.get_linewidth(), ms=_THINNING * artist.get_markersize()
            )
        elif isinstance(artist, LineCollection):
            artist.set_linewidth(0.6)
    height = _PANEL_INCHES * len(figure.axes) + _LEGEND_ROW_INCHES * rows
    figure.set_size_inches(COLUMN_INCHES, height)
    figure.set_layout_engine("constrained")
    return figure


def _broken(text: str, width: int) -> str:
    """Break text that is escaped already into shorter lines."""
    return re.sub(rf"(.{{1,{width}}})(?: |$)", "\\1\n", " ".join(text.split("\n"))).rstrip()


def paper_tables(record: SweepRecord, panels: Sequence[Panel]) -> dict[str, str]:
    """Return table.tex and table.md, with a table for each panel."""
    tables = [(panel.title, list(_rows(panel, record))) for panel in panels]
    about = (
        "Means over seeds, with 95% Student-t intervals. Δ is the difference from the first "
        f"row, paired by seed. Made by p2p-recon {' and '.join(record.versions)}."
    )
    about = f"{how_chosen(record)} {about}".lstrip()
    latex = "".join(_latex(f"{title}. {about}".lstrip(". "), rows) for title, rows in tables)
    markdown = "".join(_markdown(title, rows) for title, rows in tables)
    return {
        "table.tex": f"% This needs the package booktabs.\n{latex}",
        "table.md": f"{markdown}{_in_markdown(about)}\n",
    }


def _rows(panel: Panel, record: SweepRecord) -> Iterator[list[str]]:
    settings = settings_in([panel])
    unit, size = byte_scale(max(setting.bytes for setting in settings))
    measures = {"accuracy": "Accuracy (%)", "regret": "Regret (points)"}
    measures = {name: title for name, title in measures.items() if having(name, settings)}
    headings = [text for name, title in measures.items() for text in (title, f"Δ {name}")]
    headings = list(map(record.measure.worded, headings))
    version = ["Version"] if len(record.versions) > 1 else []
    yield ["Setting", "Seeds", f"Sent per client ({unit})", *headings, *version]
    for setting, name in names_of(settings).items():
        cells = [setting.estimates["bytes_per_client"].text(1 / size)]
        for measure in measures:
            change = setting.difference(settings[0], measure).text_of(record.measure, "+")
            cells += [setting.text(measure), "" if setting is settings[0] else change]
        row = [name, str(len(setting.rows)), *(cell.replace("-", "−") for cell in cells)]
        yield [*row, setting.versions] if version else row


_IN_LATEX = str.maketrans(
    {each: f"\\{each}" for each in "&%$#_{}"}
    | {each: f"{{{each}}}" for each in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "−": "$-$", "Δ": r"$\Delta$", "²": "$^2$"}
)


def _latex(caption: str, rows: list[list[str]]) -> str:
    header, *body = (
        " & ".join(printable(cell).translate(_IN_LATEX) for cell in row) + r" \\" for row in rows
    )
    lines = [
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{printable(caption).translate(_IN_LATEX)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        *(r"\end{tabular}", r"\end{table*}"),
    ]
    return "\n".join(lines) + "\n"


def _in_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(text))


def _markdown(title: str, rows: list[list[str]]) -> str:
    header, *body = (f"| {' | '.join(map(_in_markdown, row))} |" for row in rows)
    rule = "|---|" + "--:|" * (len(rows[0]) - 1)
    heading = f"**{_in_markdown(title)}**\n\n" if title else ""
    return heading + "\n".join([header, rule, *body]) + "\n\n"
