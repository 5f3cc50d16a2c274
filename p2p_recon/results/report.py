"""report.html: one file that needs no network."""

import base64
from html import escape
from typing import Any

from p2p_recon.results.outcome import Outcome
from p2p_recon.results.plots import ascent_figure, graph_figure
from p2p_recon.results.table import summary_rows

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2rem }
th { text-align: left; padding-right: 1.5rem; vertical-align: top }
img { max-width: 100% } p { color: #555 }
pre { background: #f5f5f5; padding: 1rem; overflow-x: auto }
"""


def render_report(outcome: Outcome, summary: dict[str, Any], scenario_text: str) -> str:
    plan, protocol = outcome.plan, summary["protocol"]
    title = f"{plan.clients:,} clients on {summary['data']}"
    rows = "\n".join(
        f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>"
        for name, text in summary_rows(summary)
    )
    ascent = "<p>There are no test examples, so there is no accuracy to plot.</p>"
    if summary["accuracy"]["mean"] is not None:
        figure = ascent_figure(outcome.points, protocol, title)
        ascent = _picture(figure, "Accuracy against time and against bytes")
    graph = graph_figure(plan)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>p2p-recon: {escape(protocol)}, {escape(title)}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>p2p-recon: {escape(protocol)}, {escape(title)}</h1>
<table>
{rows}
</table>
<h2>Collective ascent</h2>
{ascent}
<p>Accuracy is the mean of base and field accuracy, over the classes that anyone has seen, so it can
dip while new classes arrive. <b>Pooled</b> is one learner with every distinct example seen so far.
<b>Isolated</b> is the same clients with no messages. Neither sends bytes: against bytes, both are
drawn as they stood at the same moment. Regret is the mean gap to pooled during the missions.</p>
<h2>Graph</h2>
<p>{plan.clients:,} clients and {plan.graph.number_of_edges():,} links.</p>
{_picture(graph, "The graph of links") if graph else "<p>That is too many to draw.</p>"}
<h2>Scenario</h2>
<details><summary>scenario.yaml</summary><pre>{escape(scenario_text)}</pre></details>
</body>
</html>
"""


def _picture(svg: str, description: str) -> str:
    encoded = base64.b64encode(svg.encode()).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{encoded}">'
