"""The pieces of a report: one file that needs no network."""

import base64
from collections.abc import Iterable, Sequence
from html import escape

from matplotlib.figure import Figure

from p2p_recon.core.units import counted, format_bytes
from p2p_recon.experiments.record import Record
from p2p_recon.experiments.report.graph import traffic_figure
from p2p_recon.experiments.report.plots import ascent_figure, domains_figure, spread_figure
from p2p_recon.experiments.report.style import as_svg
from p2p_recon.experiments.report.table import (
    method_of,
    percent,
    rounding_codec,
    summary_rows,
    title_of,
)
from p2p_recon.network.topology import names_in

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2rem }
th, td { padding-right: 1.5rem; vertical-align: top }
img { max-width: 100% } p, li { color: #555 }
pre { background: #f5f5f5; padding: 1rem; overflow-x: auto }
"""


def page(heading: str, body: str, style: str = "") -> str:
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(heading)}</title>
<style>{_STYLE}{style}</style>
</head>
<body>
<h1>{escape(heading)}</h1>
{body}
</body>
</html>
"""


def cells(tag: str, texts: Sequence[str], align: str = "left") -> str:
    return "".join(f'<{tag} style="text-align: {align}">{escape(text)}</{tag}>' for text in texts)


def table(rows: Iterable[str]) -> str:
    return "<table>\n" + "".join(f"<tr>{row}</tr>\n" for row in rows) + "</table>"


def bullets(texts: Iterable[str]) -> str:
    items = "".join(f"<li>{escape(text)}</li>" for text in texts)
    return items and f"<ul>{items}</ul>"


def picture(svg: str, description: str) -> str:
    encoded = base64.b64encode(svg.encode()).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{encoded}">'


_MOST_GROUPS, _MOST_NAMES, _BUSIEST = 1_000, 6, 5


def render_report(record: Record) -> str:
    links = counted(record.graph.number_of_edges(), "link")
    accuracy = (
        "Accuracy is the mean over all the domains, met or not."
        if record.summary["domains"]
        else "Accuracy is the mean of base and field accuracy, over the classes that anyone has "
        "seen, so it can dip while new classes arrive."
    )
    body = f"""{summary_table(record)}
{_domains_section(record)}
<h2>Collective ascent</h2>
{ascent_picture(record)}
<p>{accuracy} <b>Pooled</b> is one learner of prototypes with every distinct example seen so far.
<b>Isolated</b> is the same clients with no messages. Neither sends bytes: against bytes, both are
drawn as they stood at the same moment. Regret is the mean gap to pooled during the missions.</p>
{_reach_section(record)}
<h2>Traffic</h2>
<p>{counted(record.summary["clients"], "client")} and {links}. {_busiest_links(record)}</p>
{_picture(traffic_figure(record), "The graph, with the bytes of each link and of each client")}
<h2>How each class spread</h2>
{_picture(spread_figure(record.spread), "The spread of each class over time")}
<p>A row is a field class, blank until someone sees it. Shares are of the evaluated clients,
and of the class's distinct examples that anyone has seen by then.</p>
<h2>Scenario</h2>
<details><summary>scenario.yaml</summary><pre>{escape(record.scenario_text)}</pre></details>"""
    return page(f"p2p-recon: {method_of(record.summary)}, {title_of(record.summary)}", body)


def summary_table(record: Record) -> str:
    rows = summary_rows(record.summary)
    listed = table(cells("th", [name]) + cells("td", [text]) for name, text in rows)
    return listed + bullets(record.summary["notes"])


def ascent_picture(record: Record) -> str:
    if record.summary["accuracy"]["pooled"] is None:
        return "<p>There are no test examples, so there is no accuracy to plot.</p>"
    figure = ascent_figure([(method_of(record.summary), record)], title_of(record.summary))
    return _picture(figure, "Accuracy against time and against bytes")


def _domains_section(record: Record) -> str:
    if not (found := record.summary["domains"]):
        return ""
    return f"""<h2>Domains</h2>
{_picture(domains_figure(found, record.domains), "Accuracy on each domain, stage by stage")}
<p>The clients' mean, in percent. If all of them met one domain in a stage, its cell is framed. A
fall below that cell is forgetting.</p>"""


def _reach_section(record: Record) -> str:
    groups, names = record.summary["reach"], names_in(record.graph)
    if not groups:
        return ""
    header = ("Component", "Clients", "Examples in reach", "Best accuracy", "Reached", "Exact")
    rows = [cells("th", header)]
    for group in groups[:_MOST_GROUPS]:
        clients = group["clients"]
        who = ", ".join(str(names[client]) for client in clients[:_MOST_NAMES])
        who += f" and {len(clients) - _MOST_NAMES:,} more" * (len(clients) > _MOST_NAMES)
        figures = f"{group['examples']:,}", percent(group["best"]), percent(group["accuracy"])
        is_exact = "yes" if group["exact"] else "no"
        if (
            not group["exact"]
            and (codec := rounding_codec(record.summary))
            and group["exact_counts"]
        ):
            is_exact = f"in counts; {codec} rounds the means"
        rows.append(cells("td", [str(group["component"]), who, *figures, is_exact]))
    more = f" summary.json has all {len(groups):,} rows." * (len(groups) > _MOST_GROUPS)
    return f"""<h2>What each component could reach</h2>
<div style="max-height: 22rem; overflow-y: auto">{table(rows)}</div>
<p>The best that any protocol could do: every example with a path to the client, over links as they
came and went, if they were instant and lossless. Clients of one component have rows of their own
where such paths differ. <b>Exact</b> is against that best.{more}</p>"""


def _busiest_links(record: Record) -> str:
    links, names = record.links, names_in(record.graph)
    busiest = [
        f"{names[links['source'][row]]} to {names[links['target'][row]]} ({format_bytes(sent)})"
        for row in (-links["bytes_sent"]).argsort(kind="stable")[:_BUSIEST]
        if (sent := links["bytes_sent"][row])
    ]
    return escape(f"The busiest, one way: {', '.join(busiest)}.") if busiest else ""


def _picture(figure: Figure, description: str) -> str:
    return picture(as_svg(figure), description)
