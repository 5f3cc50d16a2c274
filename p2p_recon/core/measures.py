"""The measure of a task, of which higher is better: its names, and how its values are written.

Inside the engine every measure travels under the word `accuracy`. Keys and columns get the
measure's own word as they leave for a file or a user, and lose it as they are read back.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
_LARGE = 1000


class Measure(NamedTuple):
    key: str
    """This stands for it in keys and columns."""
    name: str
    is_percent: bool = False
    least: float = 0.0
    """A model that has diverged scores this."""

    @property
    def title(self) -> str:
        return self.name[0].upper() + self.name[1:]

    @property
    def scale(self) -> int:
        return 100 if self.is_percent else 1

    @property
    def digits(self) -> int:
        """Return the decimals of a value, once it has been multiplied by `scale`."""
        return 2 if self.is_percent else 4

    def text(self, value: float | None) -> str:
        if value is None:
            return "n/a"
        return f"{value:.1%}" if self.is_percent else self._plain(value)

    def gap(self, value: float | None) -> str:
        """Write a difference between two values, such as a regret."""
        if value is None:
            return "n/a"
        return f"{100 * value:.2f} points" if self.is_percent else self._plain(value)

    def _plain(self, value: float) -> str:
        return f"{value:z.{self.digits}f}" if abs(value) < _LARGE else f"{value:.3g}"

    def worded(self, text: str) -> str:
        """Put its name into a text of the product's own that was written for accuracy."""
        if self == ACCURACY:
            return text
        text = re.sub("[Aa]ccuracies", f"{self.name} values", text)
        text = re.sub(r"[Aa]ccuracy(, %| \(%\))?", self.name, text)
        return re.sub(r"(, points| \(points\)|points of )", "", text)

    def outward(self, named: Mapping[str, T], own: Collection[str] = ()) -> dict[str, T]:
        """Give keys or columns their public names. Those in `own` are a user's, and stay."""
        return _renamed(named, self._words, own)

    def inward(self, named: Mapping[str, T], own: Collection[str] = ()) -> dict[str, T]:
        return _renamed(named, {new: old for old, new in self._words.items()}, own)

    @property
    def _words(self) -> dict[str, str]:
        if self == ACCURACY:
            return {}
        return {"accuracy": self.key, "class": "stratum", "classes": "strata"}


ACCURACY = Measure("accuracy", "accuracy", is_percent=True)
R2 = Measure("r2", "R²", least=-1e9)
F1 = Measure("f1", "F1")
MEASURES = {each.key: each for each in (ACCURACY, R2, F1)}


def _renamed(named: Mapping[str, T], words: dict[str, str], own: Collection[str]) -> dict[str, T]:
    if not words:
        return dict(named)
    return {
        name if name in own else "_".join(words.get(word, word) for word in name.split("_")): value
        for name, value in named.items()
    }


def measure_of(summary: Mapping[str, Any]) -> Measure:
    return MEASURES[summary.get("measure", ACCURACY.key)]
