"""The pieces of a report: one file that needs no network."""

import base64
from collections.abc import Iterable, Sequence
from html import escape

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
