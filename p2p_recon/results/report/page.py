"""The HTML templates of reports, and a run's report.html."""

import base64
from typing import Any

import jinja2

from p2p_recon.core.units import counted, format_bytes
from p2p_recon.network.topology import names_in
from p2p_recon.results.record import Record
from p2p_recon.results.report.graph import traffic_figure
from p2p_recon.results.report.plots import (
    MAX_COLUMN_FIGURES,
    holdings_figure,
    run_figure,
    spread_figure,
    time_figure,
)
from p2p_recon.results.report.replay import Replay
from p2p_recon.results.report.score_plots import has_values, local_figure, loss_figure
from p2p_recon.results.report.style import as_svg
from p2p_recon.results.report.summary import method_of, summary_rows, title_of

_MAX_LINKS = 5

_LOADERS = (
    jinja2.PackageLoader("p2p_recon.results.report"),
    jinja2.PackageLoader("p2p_recon", "families"),
)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.ChoiceLoader(_LOADERS),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
_TEMPLATES.filters["counted"] = counted


def render(template: str, **values: object) -> str:
    """Fill in a file of templates/. Every value is escaped, so a user's text stays text."""
    return _TEMPLATES.get_template(template).render(values)


def render_report(record: Record) -> str:
    summary, extras, presenter = record.summary, record.extra_columns, record.presenter
    runs = [(method_of(summary), record)]
    return render(
        presenter.run_page,
        **presenter.page_values(record),
        **_overview(record),
        method=method_of(summary),
        title=title_of(summary),
        figures={name: as_svg(draw(record)) for name, draw in presenter.run_figures().items()},
        columns={name: as_svg(time_figure(runs, name)) for name in extras[:MAX_COLUMN_FIGURES]},
        loss=has_values(record, "loss_test") and as_svg(loss_figure(runs)),
        local=has_values(record, "local_accuracy_mean") and as_svg(local_figure(runs)),
        column_count=len(extras),
        replay=Replay(record) if record.clients else None,
        holdings=summary["workload"] == "static" and as_svg(holdings_figure(record)),
        link_count=record.graph.number_of_edges(),
        busiest_links=_busiest_links(record),
        traffic=as_svg(traffic_figure(record)),
        spread=record.has_classes and as_svg(spread_figure(record)),
        scenario_text=record.scenario_text,
    )


def render_for_notebook(record: Record) -> str:
    return render("run_notebook.html", **_overview(record))


def _overview(record: Record) -> dict[str, Any]:
    """Gather what both the report and a notebook show."""
    has_accuracy = record.summary["accuracy"]["pooled"] is not None
    ascent = as_svg(run_figure(record, "ascent", {})) if has_accuracy else None
    values = {"summary": record.summary, "rows": summary_rows(record), "ascent": ascent}
    return values | {"measure": record.measure, "has_classes": record.has_classes}


def _busiest_links(record: Record) -> list[str]:
    links, names = record.links, names_in(record.graph)
    return [
        f"{names[links['source'][row]]} to {names[links['target'][row]]} ({format_bytes(sent)})"
        for row in (-links["bytes_sent"]).argsort(kind="stable")[:_MAX_LINKS]
        if (sent := links["bytes_sent"][row])
    ]
