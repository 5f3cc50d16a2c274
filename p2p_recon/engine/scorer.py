"""How clients are scored. A family has a subclass where it can share work, or measures more."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from p2p_recon.core.arrays import Integers
from p2p_recon.core.learner import BaseLearner, Knowledge
from p2p_recon.core.scoring import Score
from p2p_recon.engine.test_set import TestSet, TestSums


class Scorer:
    """Every Host has one of these, which asks each learner to classify the test set."""

    def __init__(self, test_set: TestSet) -> None:
        self.test_set = test_set

    def distinct(self, known: Iterable[Any]) -> Iterator[Knowledge]:
        """Give each client's knowledge in turn. Equal ones may become one object."""
        return iter(known)

    def scores(
        self, clients: Sequence[tuple[BaseLearner, Any]], time_us: int, *, with_answers: bool
    ) -> Iterator[tuple[Score, Integers | None]]:
        """Give the score of each learner with its knowledge, and if asked its predictions."""
        queries = self.test_set.queries
        for learner, known in clients:
            answers = queries.checked(learner.predict(known, queries), learner, "predict")
            sums = self.test_set.mark(answers)
            score = self._score(sums, time_us, known)._replace(pool=learner.pool_size(known))
            yield score, sums.predictions if with_answers else None

    def _score(self, sums: TestSums, time_us: int, known: Knowledge) -> Score:
        return self.test_set.score(sums, time_us, known.classes)

    def fleet_part(self, learners: Sequence[Any]) -> Sequence[Any] | None:
        """Return one Host's part of any measures of the whole fleet, as plain data."""
        return None

    def fleet_columns(self, parts: Sequence[Sequence[Any]]) -> Mapping[str, float]:
        """Return those measures, for metrics.csv, from the Hosts' parts."""
        return {}
