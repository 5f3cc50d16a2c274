"""The one unit in which a run's figures and its report give simulated time."""

from typing import NamedTuple


class TimeUnit(NamedTuple):
    name: str
    seconds: int

    def text(self, time_s: float, digits: int) -> str:
        return f"{time_s / self.seconds:,.{digits}f} {self.name}"


SECONDS = TimeUnit("s", 1)
_LONGER = TimeUnit("days", 86_400), TimeUnit("h", 3_600), TimeUnit("min", 60)


def time_unit(last_s: float) -> TimeUnit:
    """Return the longest unit that fits ten times into a run."""
    return next((unit for unit in _LONGER if last_s >= 10 * unit.seconds), SECONDS)
