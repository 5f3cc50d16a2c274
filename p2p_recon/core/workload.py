"""The timetable of a run with domains. Every peer knows it.

A stage is one domain for each client: some rounds of training, then a closing round in which
nobody trains and the last models get round. Rounds count from 0.
"""

from typing import NamedTuple


class TaskSchedule(NamedTuple):
    stages: int
    rounds: int
    every_us: int
    domains: int

    def start_us(self, stage: int, round_: int = 0) -> int:
        return self.every_us * (1 + stage * (self.rounds + 1) + round_)

    def end_us(self, stage: int, round_: int | None = None) -> int:
        """The last instant of a round, or of the stage."""
        return self.start_us(stage, 1 + (self.rounds if round_ is None else round_)) - 1

    def number_at(self, time_us: int) -> int:
        """Of the round in the whole run, from 1. Messages carry it."""
        return time_us // self.every_us

    def evaluated_rounds(self, one_in: int) -> list[int]:
        return [*range(one_in - 1, self.rounds - 1, one_in), self.rounds]


class Task(NamedTuple):
    """One client's part in one stage."""

    stage: int
    domain: int
    active: tuple[int, ...]
    """The rounds in which it trains."""
