"""All that a model is scored on: the test rows, any validation rows, and each client's own of both.

A model answers all the queries once. Each test set then marks its part of those answers.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from p2p_recon.core.arrays import Integers
from p2p_recon.core.scoring import NO_SCORE, Answers, Logits, Queries, Score
from p2p_recon.core.workload import period_at
from p2p_recon.engine.test_set import BaseTestSet


class Attempt(NamedTuple):
    """This is what one model makes of the queries."""

    answers: Answers
    known: Integers
    """These are the field classes that it has heard of."""
    losses: tuple[float, float] | None = None
    """A learner with a loss of its own gives that, on the test rows and the validation rows."""
    has_diverged: bool = False


class Marks(NamedTuple):
    """This is the little that must be kept of an attempt, to score it at any time."""

    test: Any
    validation: Any
    known: Integers
    losses: tuple[float, float] | None
    has_diverged: bool


class Paper(NamedTuple):
    """This is a test set, with the places of its rows among the queries."""

    places: slice | Integers
    test_set: BaseTestSet

    def part_of(self, answers: Answers) -> Answers:
        if isinstance(answers, Logits):
            return answers._replace(values=answers.values[self.places])
        return answers[self.places]

    def mark(self, answers: Answers) -> Any:
        return self.test_set.mark(self.part_of(answers))


class Sitting(NamedTuple):
    """From a time on, these test sets mark the answers. There are several in a run that drifts."""

    start_us: int
    test: Paper
    validation: Paper | None
    own: dict[int, tuple[Paper | None, Paper | None]]
    """This holds the test rows and the validation rows of each client that has either."""

    @classmethod
    def of(
        cls,
        start_us: int,
        rows: Integers,
        tested: int,
        own_rows: Mapping[int, Integers],
        test_set_of: Callable[[Integers], BaseTestSet],
        asked: Integers | None = None,
    ) -> Self:
        """`rows` are the queries' rows in the data set. The first `tested` are the test rows.

        With `asked`, only those rows count. If it has no validation row, then all of those do.
        """
        test: slice | Integers = slice(tested)
        validation: slice | Integers = slice(tested, None)
        is_asked = np.ones(len(rows), np.bool_) if asked is None else np.isin(rows, asked)
        is_asked[validation] |= not is_asked[validation].any()
        if not is_asked.all():
            places = np.flatnonzero(is_asked)
            test, validation = places[places < tested], places[places >= tested]

        def paper(places: slice | Integers) -> Paper | None:
            return Paper(places, test_set_of(rows[places])) if len(rows[places]) else None

        papers = {}
        place_of = {row: place for place, row in enumerate(rows.tolist())} if own_rows else {}
        for client, own in own_rows.items():
            places = np.array([place_of[row] for row in own.tolist() if row in place_of], np.int64)
            if len(places):
                places = places[is_asked[places]]
                papers[client] = paper(places[places < tested]), paper(places[places >= tested])
        return cls(start_us, Paper(test, test_set_of(rows[test])), paper(validation), papers)


class Exam:
    def __init__(
        self, queries: Queries, sittings: list[Sitting], *, tells_cross_entropy: bool
    ) -> None:
        self.queries, self._tells_cross_entropy = queries, tells_cross_entropy
        self._sittings = sittings
        self.move_to(0)

    def move_to(self, time_us: int) -> None:
        """Take up the test sets of a time. Marks are of use only until `start_us` changes."""
        sitting = self._sittings[period_at(self._sittings, time_us)]
        self.start_us, self.test, self.validation, self.own = sitting

    def mark(self, attempt: Attempt) -> Marks:
        validation = self.validation and self.validation.mark(attempt.answers)
        return Marks(self.test.mark(attempt.answers), validation, *attempt[1:])

    def score(self, marks: Marks, time_us: int) -> Score:
        test, validation = self.test.test_set.score(marks.test, time_us, marks.known), NO_SCORE
        if self.validation:
            validation = self.validation.test_set.score(marks.validation, time_us, marks.known)
        losses = [test.loss, *(marks.losses or (test.loss, validation.loss))]
        if marks.has_diverged:
            losses = [each if math.isnan(each) else math.inf for each in losses]
        return test._replace(
            cross_entropy=losses[0] if self._tells_cross_entropy else math.nan,
            loss=losses[1],
            validation_loss=losses[2],
            validation_accuracy=validation.accuracy,
        )

    def mark_own(self, attempt: Attempt, client: int) -> list[Any]:
        return [paper and paper.mark(attempt.answers) for paper in self.own.get(client, ())]

    def with_local(self, score: Score, own_marks: list[Any], client: int, time_us: int) -> Score:
        """Add a client's accuracies on its own rows, from what `mark_own` gave."""
        if client not in self.own:
            return score
        test, validation = (
            paper.test_set.score(marks, time_us).accuracy if paper else math.nan
            for paper, marks in zip(self.own[client], own_marks, strict=True)
        )
        return score._replace(local_accuracy=test, validation_local_accuracy=validation)
