"""A sweep's results in words and plain tables, for the terminal and for the report."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from p2p_recon.core.files import replacing, write_text
from p2p_recon.core.units import counted, format_bytes
from p2p_recon.experiments.report.page import bullets, cells, page, picture, table
from p2p_recon.experiments.report.style import as_svg, save
from p2p_recon.experiments.sweep.columns import CONTENTS, USES
from p2p_recon.experiments.sweep.plots import (
    MAX_CURVES,
    MAX_PANELS,
    byte_split_figure,
    matrices_figure,
    numeric_axis,
    sweep_ascent_figure,
    tradeoff_figure,
    trend_figure,
)
from p2p_recon.experiments.sweep.results import (
    GAINS,
    Curve,
    Estimate,
    Panel,
    Setting,
    in_domains,
    names_of,
    panels_of,
)
from p2p_recon.experiments.sweep.store import DONE, FAILED, PENDING, SweepRecord

_MOST_PRINTED = 5
_FINALS = {
    "Accuracy, %": "accuracy",
    "Base": "accuracy_base",
    "Field": "accuracy_field",
    "Cross-entropy": "cross_entropy",
    "Eval 0": "eval_0",
    "Eval 1": "eval_1",
    "Eval 2": "eval_2",
    "Average": "average_accuracy",
    "Own stage": "stage_accuracy",
    "Forgetting": "forgetting",
}
_TO_CONVERGE = {
    "Pool": ("pool_size", "{:.3g}".format),
    "Rounds": ("rounds_to_converge", "{:.0f}".format),
    "Bytes to converge": ("bytes_to_converge", format_bytes),
}


def cell_counts(record: SweepRecord) -> str:
    words = {DONE: "done", FAILED: "failed", PENDING: "still to run"}
    counts = {word: len(record.with_status(status)) for status, word in words.items()}
    seeds = counted(len({row.seed for row in record.rows}), "seed")
    states = ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)
    return f"{counted(len(record.rows), 'cell')} over {seeds}: {states}"


def need_rows(panel: Panel) -> list[list[str]]:
    """The bytes per client that each curve needs, under a header."""
    header = ["Bytes per client for", *(f"{gain:.0%} of the gain" for gain in GAINS), "Best gain"]
    return [header] + [
        [curve.name, *(_need(curve, gain) for gain in GAINS), _best_gain(curve)]
        for curve in panel.curves
    ]


def accuracy_rows(panels: Sequence[Panel]) -> list[list[str]]:
    """Every setting's final figures, under a header. A column that none has is left out."""
    names = names_of([setting for panel in panels for setting in panel.settings])
    columns = [["At the end", *names.values()]]
    for heading, measure in _FINALS.items():
        estimates = [setting.estimates[measure] for setting in names]
        is_repeat = measure == "accuracy_field" and in_domains(list(names))
        if not (is_repeat or all(math.isnan(mean) for mean, _ in estimates)):
            scale = 1 if measure == "cross_entropy" else 100
            columns.append([heading, *(with_margin(each, scale) for each in estimates)])
    for heading, (measure, form) in _TO_CONVERGE.items() if in_domains(list(names)) else ():
        means = (setting.mean(measure) for setting in names)
        columns.append([heading, *("n/a" if math.isnan(mean) else form(mean) for mean in means)])
    columns.append(["Bytes per client", *(format_bytes(setting.bytes) for setting in names)])
    return list(map(list, zip(*columns, strict=True)))


def with_margin(estimate: Estimate, scale: int = 100) -> str:
    margin = "" if math.isnan(estimate.margin) else f" ± {scale * estimate.margin:.2f}"
    return shown(scale * estimate.mean, ".2f") + margin


def _need(curve: Curve, gain: float) -> str:
    if (need := curve.need(gain)) is None:
        return "n/a" if _best_gain(curve) == "n/a" else "not reached"
    floors = need.bytes / curve.best[0].mean("floor")
    return f"{'≤ ' * need.is_bound}{format_bytes(need.bytes)} ({floors:,.1f}×)"


def _best_gain(curve: Curve) -> str:
    return shown(curve.best[-1].gain if curve.best else math.nan, ".1%")


def shown(number: float, form: str) -> str:
    return "n/a" if math.isnan(number) else format(number, f"z{form}")


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def overview(record: SweepRecord, panels: Sequence[Panel]) -> str:
    has_domains = in_domains([setting for panel in panels for setting in panel.settings])
    parts = [
        f"{panel.title}\n{aligned(need_rows(panel))}".lstrip()
        for panel in panels
        if len(panel.settings) > 1 and panel.front and not has_domains
    ]
    has_one_each = all(len(curve.settings) == 1 for panel in panels for curve in panel.curves)
    if has_domains or (panels and has_one_each) or not all(panel.front for panel in panels):
        parts.append(aligned(accuracy_rows(panels)))
    if notes := [f"Note: in some cells, {note}" for note in record.notes[:_MOST_PRINTED]]:
        more = len(record.notes) - _MOST_PRINTED
        parts.append(
            "\n".join(notes) + f"\nand {more:,} more, in the cells' summaries" * (more > 0)
        )
    if failed := record.with_status(FAILED):
        lines = [f"Failed: {row.name}: {row.values['error']}" for row in failed[:_MOST_PRINTED]]
        more = len(failed) - _MOST_PRINTED
        parts.append("\n".join(lines) + f"\nand {more:,} more, in results.csv" * (more > 0))
    return "\n\n".join([*parts, f"{record.name}: {cell_counts(record)}"])


FIGURES: dict[str, Callable[[Sequence[Panel]], Figure]] = {
    "regret": partial(tradeoff_figure, measure="regret"),
    "accuracy": partial(tradeoff_figure, measure="accuracy"),
    "bytes": byte_split_figure,
    "ascent": sweep_ascent_figure,
    "trend": trend_figure,
    "domains": matrices_figure,
}
_STYLE = """
h3 { font-size: 1rem; margin-bottom: 0.25rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 0.15rem 0.6rem; border-bottom: 1px solid #e5e5e5; white-space: nowrap }
.wide { overflow: auto; max-height: 32rem } details .wide { font-size: 0.75rem }
details th, details td { padding: 0.15rem 0.3rem } details th { white-space: normal }
"""
_MOST_NOTES = 20
_PDF: Any = {"pdf.fonttype": 42}
"""Publishers refuse the Type 3 fonts that are matplotlib's default."""


def write_report(folder: Path, record: SweepRecord) -> None:
    panels, svgs = panels_of(record), {}
    is_empty = {
        "trend": numeric_axis(panels) is None,
        "domains": not any(row.domains for row in record.rows),
    }
    (folder / "figures").mkdir(exist_ok=True)
    for name, draw in FIGURES.items():
        if is_empty.get(name):
            continue
        svgs[name] = as_svg(figure := draw(panels))
        write_text(folder / "figures" / f"{name}.svg", svgs[name])
        figure.set_layout_engine("none")  # It is laid out by now.
        with matplotlib.rc_context(_PDF), replacing(folder / "figures" / f"{name}.pdf") as scratch:
            save(figure, scratch, "pdf")
    body = _body(record, panels, svgs)
    write_text(folder / "report.html", page(f"p2p-recon sweep: {record.name}", body, _STYLE))


def needs_section(panels: Sequence[Panel]) -> str:
    return "".join(_titled(panel, _grid(need_rows(panel), 1)) for panel in panels)


def _body(record: SweepRecord, panels: list[Panel], svgs: dict[str, str]) -> str:
    settings = "".join(_titled(panel, _settings_table(record, panel)) for panel in panels)
    sections = _regret_sections(panels, svgs), _accuracy_sections(panels, svgs)
    return f"""<p>{cell_counts(record)}.</p>
{bullets(_notes(record, panels))}
{"".join(sections[::-1] if "domains" in svgs else sections)}
<h2>Where the bytes went</h2>
{picture(svgs["bytes"], "The bytes of each protocol, by content and by use")}
<p>Each protocol at its cheapest setting with {GAINS[0]:.0%} of the gain, or else at its best.</p>
{_failures_section(record)}
<h2>Every setting</h2>
<details><summary>Means over seeds, ± half the 95% interval</summary>{settings}</details>"""


def _regret_sections(panels: list[Panel], svgs: dict[str, str]) -> str:
    return f"""<h2>Regret against bytes</h2>
{picture(svgs["regret"], "Regret against bytes per client, for each protocol")}
<p><b>Regret</b> is how far the clients' mean accuracy lies below that of one <b>pooled</b> learner,
averaged over the missions. <b>Isolated</b> clients send nothing. Bytes are those really sent, an
aggregator's too, divided by the clients; the <b>floor</b> is each field prototype once, at a byte a
number. A point is a mean over seeds, with 95% Student-t intervals if there are two or more. A curve
joins a protocol's best settings. The <b>Pareto front</b> joins the best of all protocols: those
that no other setting beats on both bytes and regret.</p>
<h2>Bytes needed</h2>
{needs_section(panels)}
<p><b>Gain</b> is 1 − mean regret ÷ isolated's mean regret. Between the two best settings on either
side of a target, it is taken as linear in the logarithm of bytes. Nothing is extrapolated: ≤ marks
a target that the cheapest setting to send anything already meets, and “not reached” one that no
setting meets. Multiples of the floor are in brackets.</p>
<h2>Accuracy against bytes</h2>
{picture(svgs["accuracy"], "Final accuracy against bytes per client, for each protocol")}
<p>The same settings, at the end of each run. A protocol can score well here by speaking late, which
regret doesn't allow.</p>
"""


def _accuracy_sections(panels: list[Panel], svgs: dict[str, str]) -> str:
    words = """<p>The clients' mean, ± half its 95% interval over seeds. With rounds, <b>Eval 0</b>
is before deployment, <b>Eval 1</b> is the clients' before the last merge, and <b>Eval 2</b> is
after it.</p>"""
    if "domains" in svgs:
        words = f"""<p>The clients' mean over all domains, ± half its 95% interval over seeds.
<b>Average</b> is the mean over stages on the domains met so far, and <b>own stage</b> that on each
stage's own. <b>Rounds</b> and <b>bytes to converge</b> are until within a point of the end.</p>
<h2>Each domain after each stage</h2>
{picture(svgs["domains"], "Accuracy on each domain after each stage, for each setting")}"""
    return f"""<h2>Collective ascent</h2>
{picture(svgs["ascent"], "Accuracy as the runs go on, and against the bytes sent so far")}
<p>Means over seeds, with 95% intervals. With rounds, each is taken after its merge. A setting that
sends nothing is a level line on the right. Of more than {MAX_CURVES} settings, only the first
panel's are drawn, as for the bytes below.</p>
<h2>Final accuracy</h2>
{picture(svgs["trend"], "Final accuracy against an axis") if "trend" in svgs else ""}
{_grid(accuracy_rows(panels), 1)}
{words}
"""


def _notes(record: SweepRecord, panels: list[Panel]) -> list[str]:
    notes, seeds = [], len({row.seed for row in record.rows})
    if any(len(setting.rows) < seeds for panel in panels for setting in panel.settings):
        notes.append("Some means are over fewer seeds than others; the last table says which.")
    if len(panels) > MAX_PANELS:
        notes.append(f"Figures show the first {MAX_PANELS} of {len(panels):,} panels.")
    if any(len(panel.floors) > 1 for panel in panels):
        notes.append(
            "A projection has its own floor, pooled and isolated, and its regret and gain are "
            "against those. Only accuracy shows what the projection itself loses. The bounds "
            "and the Pareto front are those of the settings with the most numbers."
        )
    return notes + [f"In some cells: {note}" for note in record.notes[:_MOST_NOTES]]


def _failures_section(record: SweepRecord) -> str:
    failed = record.with_status(FAILED)
    rows = [[row.name, row.values["error"], f"cells/{row.values['cell']}"] for row in failed]
    listed = _grid([["Cell", "Error", "Folder"], *rows], 3)
    return f"<h2>Failed cells</h2>{listed}" if failed else ""


def _settings_table(record: SweepRecord, panel: Panel) -> str:
    axes = [name for name, is_setting in record.axes.items() if is_setting]
    axes = [name for name in axes if name not in ("gossip.protocol", "gossip.codec")]
    parts = [part.replace("_", " ").capitalize() for part in (*CONTENTS, *USES)]
    figures = ["Seeds", "Bytes", "Floors", "Regret, points", "Gain", "Accuracy, %", *parts]
    rows = [["Protocol", *axes, "Best of", *figures]]
    for curve in panel.curves:
        for setting in sorted(curve.settings, key=lambda each: each.bytes):
            rank = "all" if setting in panel.front else "protocol" * (setting in curve.best)
            labels = map(setting.rows[0].labels.__getitem__, axes)
            rows.append([curve.name, *labels, rank, *_figures_of(setting)])
    return _grid(rows, len(axes) + 2)


def _figures_of(setting: Setting) -> list[str]:
    shares = []
    for parts in (CONTENTS, USES):
        sizes = [setting.mean(f"bytes_{part}") for part in parts]
        shares += [f"{size / sum(sizes):.0%}" if any(sizes) else "" for size in sizes]
    return [
        str(len(setting.rows)),
        format_bytes(setting.bytes),
        f"{setting.mean('floors'):,.1f}",
        with_margin(setting.estimates["regret"]),
        shown(setting.gain, ".1%"),
        with_margin(setting.estimates["accuracy"]),
        *shares,
    ]


def _titled(panel: Panel, content: str) -> str:
    return f"<h3>{escape(panel.title)}</h3>{content}" if panel.title else content


def _grid(rows: list[list[str]], words: int) -> str:
    """The first row is the header. The first `words` columns are text, and the rest numbers."""
    tags = ["th", *["td"] * (len(rows) - 1)]
    lines = (
        cells(tag, row[:words]) + cells(tag, row[words:], "right")
        for tag, row in zip(tags, rows, strict=True)
    )
    return f'<div class="wide">{table(lines)}</div>'
