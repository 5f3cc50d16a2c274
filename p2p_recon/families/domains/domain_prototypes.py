"""`domain-prototypes`: a table of prototypes for each domain that a client tells apart."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.learner import LearnerSetup
from p2p_recon.core.plugins import Traits, listed
from p2p_recon.core.scoring import Answers, Logits
from p2p_recon.core.state import Saved
from p2p_recon.core.workload import Mission, TaskSchedule
from p2p_recon.families.prototypes.head import HeadQueries
from p2p_recon.families.prototypes.learner import Learner
from p2p_recon.families.prototypes.table import Prototypes, Residuals
from p2p_recon.scenario.fields import Fraction


class DomainPrototypes(Learner):
    """This learner keeps a prototype for each class in each domain that the client has told apart.

    It matches a task against the tables that it knows, and files it under the best one or under a
    new one. The protocol carries (table, class) as if it were a class, so it is as exact as ever. A
    table has the identity of the task that began it, so clients that begin one together share it.
    """

    @dataclass(frozen=True)
    class Options:
        threshold: Fraction = listed(
            0.5,
            "A task gets a model of its own if its best [match](domains.md#pfeddil) is below this"
            " threshold. 0 keeps one model, and 1 keeps one per domain.",
            name="lambda",
        )

    predicts_by_clusters = True
    """So the head's rule for the clusters answers as `predict` does, and can be stored."""
    traits = Traits(
        needs=("domains",),
        gives=("means", "embeddings", "domain matching"),
        defaults={"missions.mode": "domains", "head": "own-covariance"},
    )
    _residuals: Saved[list[Residuals]]

    def __init__(self, setup: LearnerSetup) -> None:
        super().__init__(setup)
        self._residuals = []

    @classmethod
    def conflicts(cls, scenario: Any) -> Iterator[tuple[str, str]]:
        if scenario.gossip.variance:
            yield "gossip.variance", f"{scenario.learner.name} carries no variance"

    @property
    def table_size(self) -> int:
        return self.setup.classes * cast(TaskSchedule, self.setup.schedule).domains

    def observe(self, mission: Mission, known: Callable[[], Prototypes]) -> Mission | None:
        if mission.task is None or not len(mission.ids):
            return None
        tables = self._tables(known())
        matches = {
            identity: overlap(mission.classes, mission.embeddings, table)
            for identity, table in tables.items()
        }
        # With nothing known, λ = 0 still puts every client's task in one table.
        best = selected(matches or {0: 0.0}, self.setup.options.threshold)
        first = self.setup.classes * (mission.task.domain if best is None else best)
        self._residuals.append(Residuals.of_examples(mission.classes, mission.embeddings))
        return replace(mission, classes=first + mission.classes)

    def _tables(self, held: Prototypes) -> dict[int, Prototypes]:
        identities, classes = np.divmod(held.classes, self.setup.classes)
        masks = {identity: identities == identity for identity in np.unique(identities).tolist()}
        return {
            identity: Prototypes(classes[own], held.means[own], held.counts[own])
            for identity, own in masks.items()
        }

    def summarise(self, table: Prototypes) -> Prototypes:
        """Return one prototype per class, as pooled has, with those of the domains inside."""
        held = replace(table, residuals=tuple(self._residuals))
        classes, rows = np.unique(held.classes % self.setup.classes, return_inverse=True)
        counts, sums = np.zeros_like(classes), np.zeros((len(classes), self.setup.dimension))
        np.add.at(counts, rows, held.counts)
        np.add.at(sums, rows, held.counts[:, None] * held.means)
        return Prototypes(classes, sums / counts[:, None], counts, clusters=held)

    def predict(self, known: Prototypes, queries: HeadQueries) -> Answers:
        found = queries.classify(known.clusters or known)
        if isinstance(found, Logits):
            return _by_class(found, found.classes % self.setup.classes)
        return np.where(found < 0, found, found % self.setup.classes)

    def pool_size(self, known: Prototypes) -> int:
        return len(self._tables(known.clusters or known))


def selected(matches: Mapping[int, float], threshold: float) -> int | None:
    """Return the best match, or None to add a table. λ = 1 always adds, as ρ can round to 1."""
    best = max(matches, key=matches.__getitem__, default=None)
    return best if best is not None and threshold <= matches[best] and threshold < 1 else None


def overlap(labels: Integers, embeddings: Floats, known: Prototypes) -> float:
    """Return twice the share of examples nearer their class's known prototype than their own.

    For Gaussians that is the overlap of the two densities: about 1 in one domain, and towards 0 as
    they part. An example's own prototype leaves it out, and each squared distance is less what the
    noise of its mean adds. It is 0 if no known class has two examples.
    """
    own = Prototypes.of_examples(labels, embeddings)
    rows = own.classes.searchsorted(labels)
    is_evaluated = (own.counts[rows] > 1) & np.isin(labels, known.classes)
    if not is_evaluated.any():
        return 0.0
    examples, rows = embeddings[is_evaluated], rows[is_evaluated]
    theirs = known.classes.searchsorted(labels[is_evaluated])
    counts, to_own = own.counts[rows], np.square(examples - own.means[rows]).sum(axis=1)
    spread = (to_own * counts / (counts - 1)).mean()
    to_own = to_own * np.square(counts / (counts - 1)) - spread / (counts - 1)
    to_theirs = np.square(examples - known.means[theirs]).sum(axis=1)
    to_theirs = to_theirs - spread / known.counts[theirs]
    return min(1.0, 2 * float(np.mean(to_theirs <= to_own)))


def _by_class(logits: Logits, labels: Integers) -> Logits:
    """Give each class the logit of its nearest prototype."""
    classes = np.unique(labels)
    columns = [logits.values[:, labels == label].max(axis=1) for label in classes]
    return Logits(classes, np.transpose(columns).reshape(len(logits.values), len(classes)))
