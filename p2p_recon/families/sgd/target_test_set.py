"""The test set of a task that has targets. Every row counts, whoever has seen its like."""

import math
from typing import Any

from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.scoring import NO_SCORE, Answers, Logits, Score
from p2p_recon.core.tasks import LearningTask
from p2p_recon.engine.test_set import BaseTestSet


class TargetTestSet(BaseTestSet):
    """Answers that aren't `Logits` are those of a model that has diverged."""

    def __init__(self, task: LearningTask, targets: Floats) -> None:
        self._task, self.labels = task, targets

    def mark(self, answers: Answers) -> Score:
        if not len(self.labels):
            return NO_SCORE
        measure, loss = self._task.measure.least, math.inf
        if isinstance(answers, Logits):
            measure = self._task.score(answers.values, self.labels)
            loss = float(self._task.losses(answers.values, self.labels).mean())
        return Score(math.nan, measure, measure, loss=loss)

    def score(self, marks: Score, time_us: int, known: Integers | None = None) -> Score:
        return marks

    def predictions(self, answers: Answers) -> NDArray[Any]:
        outputs = answers.values if isinstance(answers, Logits) else self.labels * math.nan
        return self._task.answers(outputs).reshape(self.labels.shape)
