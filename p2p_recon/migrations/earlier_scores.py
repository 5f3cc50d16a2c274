"""The cross-entropy of a run that began with version 0.1 or 0.2."""

import math

from p2p_recon.core.arrays import Integers
from p2p_recon.core.scoring import mean_of_defined
from p2p_recon.engine.evaluator import TestSet, TestSums


class EarlierTestSet(TestSet):
    """Its loss leaves out the field classes that a client has no example of."""

    def _loss(self, marks: TestSums, seen: Integers, known: Integers) -> float:
        if marks.losses is None or not len(marks.answered):
            return math.nan
        return mean_of_defined(*(self._share(marks.losses, each) for each in (self._base, known)))
