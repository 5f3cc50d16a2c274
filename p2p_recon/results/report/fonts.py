"""Installed fonts for the letters that matplotlib's own font lacks, such as those of Japanese."""

import unicodedata
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


def letters_wide(text: str) -> int:
    """Count a text's letters, and those of East Asian scripts twice."""
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def add_missing_fonts(figure: Figure) -> None:
    """Let each text fall back on installed fonts, if its own lacks some of its letters."""
    for text in figure.findobj(Text):
        if text.get_text().isascii():
            continue
        own = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
        letters = filter(str.isprintable, text.get_text())
        lacking = frozenset(letter for letter in letters if not own.get_char_index(ord(letter)))
        if others := sorted(set(fonts_for(lacking).values())):
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *others])))
            text.set_fontweight("normal")  # Many such fonts have no bold.


@cache
def fonts_for(letters: frozenset[str]) -> dict[str, str]:
    """Map each letter to the family of an installed font that has it, using few families."""
    found: dict[str, str] = {}
    if not letters:
        return found
    having = {path: letters.intersection(own) for path, own in _installed().items()}
    for path in sorted(having, key=lambda path: -len(having[path])):
        if new := having[path] - found.keys():
            found |= dict.fromkeys(new, _registered(path))
    return found


@cache
def _registered(path: str) -> str:
    """Return a font's family. matplotlib's cached list lacks any that was installed after it."""
    font_manager.fontManager.addfont(path)
    return FT2Font(path).family_name


@cache
def _installed() -> dict[str, str]:
    """Map the file of each upright font of normal weight to the letters that it has."""
    fonts = {}
    for path in sorted(font_manager.findSystemFonts()):
        with suppress(OSError, RuntimeError):  # A font may be damaged, or have only bitmaps.
            font = FT2Font(path)
            entry = font_manager.ttfFontProperty(font)
            is_plain = (entry.style, entry.weight) == ("normal", 400)
            if is_plain and not entry.name.startswith("."):  # macOS hides fonts by a dot.
                fonts[path] = "".join(map(chr, font.get_charmap()))
    return fonts
