"""Ticks whose labels never overprint. They are chosen as a figure is drawn, at whatever size."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, Locator, NullFormatter

Ticks: TypeAlias = dict[float, str]
"""Each place has its label. If two labels collide, the earlier one stays."""

_MOST_TICKS = 7
_LETTER_EMS, _LINE_EMS, _GAP_EMS = 0.68, 1.25, 0.6
_ROUND_STEPS = ((1, 2, 5), (1, 3))


class _Spaced(Locator):
    """This takes the first choice of ticks that has room, after those that must be shown."""

    def __init__(self, axes: Axes, choices: Sequence[Ticks], first: Ticks) -> None:
        self._axes, self._choices, self._first = axes, choices, first

    def __call__(self) -> list[float]:
        fitting = (ticks for ticks in self._choices if len(self._kept(ticks)) == len(ticks))
        return sorted(self._kept(self._first | next(fitting, self._choices[-1])))

    def _kept(self, ticks: Ticks) -> list[float]:
        assert isinstance(self.axis, Axis)
        is_upright = self.axis.axis_name == "y"  # type: ignore[attr-defined]
        em = float(self.axis.majorTicks[0].label1.get_fontsize()) * self._axes.figure.dpi / 72
        spans: dict[float, tuple[float, float]] = {}
        for place, label in ticks.items():
            pixel = self._axes.transData.transform((place, place))[int(is_upright)]
            half = em * (_LINE_EMS if is_upright else _LETTER_EMS * len(label) + _GAP_EMS) / 2
            if all(abs(pixel - other) >= half + room for other, room in spans.values()):
                spans[place] = pixel, half
        return list(spans)


def set_ticks(axes: Axes, axis: Axis, choices: Sequence[Ticks], first: Ticks | None = None) -> None:
    """Label an axis of `axes`, or a secondary one that has the same scale."""
    labels = {place: text for ticks in (*choices, first or {}) for place, text in ticks.items()}
    axis.set_major_locator(_Spaced(axes, choices, first or {}))
    axis.set_major_formatter(FuncFormatter(lambda place, _: labels.get(place, "")))


def set_log_ticks(
    axes: Axes,
    axis: Axis,
    limits: tuple[float, float],
    text_of: Callable[[float], str],
    *,
    unit: float = 1,
    zero: float | None = None,
) -> None:
    """Put ticks at round multiples of `unit`, and a 0 at `zero`, where that is drawn apart."""
    low, high = limits[0] / unit, limits[1] / unit
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)

    def multiples(steps: Sequence[int], stride: int = 1) -> Ticks:
        found = (step * 10.0**n for n in exponents if n % stride == 0 for step in steps)
        return {tick * unit: text_of(tick) for tick in found if low <= tick <= high}

    choices = [multiples((1, 2, 3, 5))] if high <= 10 * low else []
    choices += map(multiples, _ROUND_STEPS)
    choices += [multiples([1], stride) for stride in range(1, len(exponents) + 1)]
    few = [ticks for ticks in choices if 2 <= len(ticks) <= _MOST_TICKS]
    axis.set_ticks(list(multiples(range(1, 10))), minor=True)
    axis.set_minor_formatter(NullFormatter())
    set_ticks(axes, axis, few or choices[:1], None if zero is None else {zero: "0"})


def log_limits(values: Sequence[float]) -> tuple[float, float]:
    """Return limits with a margin, and far enough apart for two round numbers."""
    ratio = max(values) / min(values)
    margin = max(ratio**0.06, (4 / ratio) ** 0.5)
    return min(values) / margin, max(values) * margin
