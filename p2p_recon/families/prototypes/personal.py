"""`personal-prototypes`: a client answers with the shared table, moved towards its own examples.

Invariant: the peer's table is never changed, so the messages are those of `prototypes`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.learner import LearnerSetup
from p2p_recon.core.plugins import option
from p2p_recon.core.state import Saved
from p2p_recon.core.workload import Mission
from p2p_recon.families.prototypes.learner import Learner
from p2p_recon.families.prototypes.table import Prototypes, SeenExamples
from p2p_recon.scenario.fields import Fraction


class PersonalPrototypes(Learner):
    @dataclass(frozen=True)
    class Options:
        own_weight: Fraction = option(
            0.5, "How far each prototype is moved towards the mean of the client's own examples."
        )
        own_classes: bool = option(
            False, "Whether a client answers only with the classes that it has seen itself."
        )

    _seen: Saved[SeenExamples]

    def __init__(self, setup: LearnerSetup) -> None:
        super().__init__(setup)
        self._seen = SeenExamples()

    def observe(self, mission: Mission, known: Callable[[], Prototypes]) -> Mission | None:
        self._seen.add(mission)
        return super().observe(mission, known)

    def summarise(self, table: Prototypes) -> Prototypes:
        """Blend the classes that the client has seen. With none, it answers as `prototypes`."""
        own, options = (
            Prototypes.of_rows(self._seen.rows(), table.means.shape[1]),
            self.setup.options,
        )
        if not len(own.classes):
            return table
        _, rows, own_rows = np.intersect1d(table.classes, own.classes, True, return_indices=True)
        shifts = np.zeros(table.means.shape)
        shifts[rows] = options.own_weight * (own.means[own_rows] - table.means[rows])

        def moved(each: Prototypes) -> Prototypes:
            kept: NDArray[np.bool_] = np.isin(each.classes, own.classes) | (not options.own_classes)
            means = each.means + shifts[table.classes.searchsorted(each.classes)]
            classes, counts = each.classes[kept], each.counts[kept]
            return replace(each, classes=classes, means=means[kept], counts=counts)

        # Contributions move with their class, since a head may read their spread about its mean.
        parts = table.contributions and moved(table.contributions)
        return replace(moved(table), contributions=parts, shared=table)
