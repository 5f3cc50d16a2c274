"""Tables as LaTeX, in which a user's text stays text.

The file begins with a comment that has its engine and its preamble. That is pdflatex, unless some
character needs a font of the system.
"""

# ruff: noqa: RUF001

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from string import ascii_lowercase

from p2p_recon.results.report.fonts import fonts_for
from p2p_recon.results.report.summary import printable

_ROWS_A_TABLE, _TABLES_A_FLUSH = 36, 12
"""A table can't break across pages, and LaTeX holds only so many that wait for a place."""
_USUAL_FONT = "Noto Sans CJK JP"

_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho varsigma "
    "sigma tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_SIGNS = (
    "leq geq neq approx equiv sim ll gg pm mp times div cdot infty in to leftarrow leftrightarrow "
    "uparrow downarrow Rightarrow ell mu partial nabla sum surd"
)
_MATHS = {
    **dict(zip("αβγδεζηθικλμνξπρςστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", _GREEK.split(), strict=True)),
    **dict(zip("≤≥≠≈≡∼≪≫±∓×÷·∞∈→←↔↑↓⇒ℓµ∂∇∑√", _SIGNS.split(), strict=True)),
}
_ESCAPES = (
    {each: f"\\{each}" for each in "&%$#_{}"}
    | {each: f"{{{each}}}" for each in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {'"': r"\texttt{\char34}", "'": r"\textquotesingle{}", "`": r"\textasciigrave{}"}
    | {"−": "$-$"}
    | {each: f"$\\{name}$" for each, name in _MATHS.items()}
    | {each: f"$^{digit}$" for digit, each in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")}
    | {each: f"$_{digit}$" for digit, each in enumerate("₀₁₂₃₄₅₆₇₈₉")}
)
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
        strict=True,
    )
)
_IN_EVERY_FONT = "ßæÆœŒøØłŁıșȘțȚ–—‘’“”…°£€¥§¶©®™¡¿†‡•½¼¾‰"
_IN_T1 = "ąĄęĘįĮųŲðÐþÞđĐŋŊ«»‹›„‚"
"""pdflatex has these only in the font encoding T1."""


def latex_tables(tables: Sequence[tuple[str, list[list[str]]]]) -> str:
    """Write tables, each from its caption and its rows, of which the first is the header."""
    texts = (text for caption, rows in tables for text in (caption, *itertools.chain(*rows)))
    letters = set(_cleaned("".join(texts)))
    foreign = frozenset(letter for letter in letters if _escaped(letter) is None)
    installed = fonts_for(foreign)
    families = {letter: installed.get(letter, _USUAL_FONT) for letter in sorted(foreign)}
    suffixes = map("".join, itertools.product(ascii_lowercase, repeat=2))
    commands = {name: rf"\sweepfont{next(suffixes)}" for name in dict.fromkeys(families.values())}
    preamble = [r"\usepackage{booktabs}", r"\usepackage{graphicx}"]
    if foreign:
        preamble.append(r"\usepackage{fontspec}")
        preamble += [rf"\newfontfamily{command}{{{name}}}" for name, command in commands.items()]
    elif letters & set(_IN_T1):
        preamble.append(r"\usepackage[T1]{fontenc}")
    engine = "xelatex" if foreign else "pdflatex"
    lines = [f"% Compile with {engine}, and put these lines in your preamble:"]
    lines += [f"%   {line}" for line in preamble]
    if foreign:
        lines.append("% Any installed font that has the names' letters will do.")
    fonts = {letter: commands[name] for letter, name in families.items()}
    for number, (caption, rows) in enumerate(_in_pages(tables)):
        if number and number % _TABLES_A_FLUSH == 0:
            lines.append(r"\clearpage")
        lines += _table(caption, rows, fonts)
    return "\n".join(lines) + "\n"


def _in_pages(
    tables: Sequence[tuple[str, list[list[str]]]],
) -> Iterator[tuple[str, list[list[str]]]]:
    for caption, (header, *body) in tables:
        for start in range(0, len(body), _ROWS_A_TABLE):
            rows = [header, *body[start : start + _ROWS_A_TABLE]]
            yield "Continued from the table before." if start else caption, rows


def _table(caption: str, rows: list[list[str]], fonts: dict[str, str]) -> list[str]:
    header, *body = (" & ".join(_text(cell, fonts) for cell in row) + r" \\" for row in rows)
    return [
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{_text(caption, fonts)}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        *(r"\end{tabular}}", r"\end{table*}"),
    ]


def _text(text: str, fonts: dict[str, str]) -> str:
    """Escape a text. `fonts` has the command for each letter that needs a font of the system."""
    parts = []
    for font, letters in itertools.groupby(_cleaned(text), fonts.get):
        run = "".join(_escaped(letter) or letter for letter in letters)
        parts.append(f"{{{font} {run}}}" if font else run)
    return re.sub(r"([-,])(?=\1)", r"\1{}", "".join(parts))  # TeX would join these into one sign.


def _cleaned(text: str) -> str:
    return unicodedata.normalize("NFC", printable(re.sub(r"\s", " ", text)))


def _escaped(letter: str) -> str | None:
    """Write a letter so that every engine can set it, or return None if pdflatex can't."""
    if letter.isascii() or letter in _ESCAPES or letter in _IN_EVERY_FONT + _IN_T1:
        return _ESCAPES.get(letter, letter)
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
    return None
