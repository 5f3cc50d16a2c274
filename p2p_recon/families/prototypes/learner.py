"""The `Learner` interface, whose default is to keep a mean for each class, and its ablations."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats
from p2p_recon.core.errors import RunError
from p2p_recon.core.learner import BaseLearner, LearnerSetup
from p2p_recon.core.peer import Peer
from p2p_recon.core.plugins import Traits, traits_of
from p2p_recon.core.scoring import Answers
from p2p_recon.core.state import Saved
from p2p_recon.core.workload import Mission
from p2p_recon.families.prototypes.head import HeadQueries
from p2p_recon.families.prototypes.table import Prototypes


class Learner(BaseLearner):
    """A learner turns one client's examples into knowledge. By default it keeps class means."""

    traits = Traits(gives=("means", "batch means", "embeddings", "retractions"))

    def observe(self, mission: Mission, known: Callable[[], Prototypes]) -> Mission | None:
        """Learn from a mission, and return what the peer is told of it, if anything.

        `known` gives the table that the peer has now.
        """
        return mission if len(mission.ids) else None

    def batches(self, ids: list[int]) -> list[list[int]]:
        """Group one class's new examples into the batches whose means are sent."""
        return [ids]

    def merge_mean(self, label: int, old: Floats, count: int, mean: Floats, added: int) -> Floats:
        """Return a class's mean at an aggregator, by Eq. 11 of Federated Reconnaissance."""
        return old + np.float64(added / (count + added)) * (mean - old)

    def summarise(self, table: Prototypes) -> Prototypes:
        """Return what the client knows of each field class, given its peer's table."""
        return table

    def predict(self, known: Prototypes, queries: HeadQueries) -> Answers:
        """Classify the test set, given what `summarise` has just returned."""
        return queries.classify(known)

    def take_mission(self, mission: Mission, peer: Peer) -> Mission | None:
        if type(self).observe is not Learner.observe:
            mission = replace(mission, _rows=None)  # They would be wrong for changed embeddings.
        told = self.observe(mission, partial(self._table_of, peer))
        return told if told is None or told is mission else _checked(told, mission, self)

    def knowledge_of(self, peer: Peer) -> Prototypes:
        """Return the client's table. It is checked, since it may come from a user's code."""
        table, setup = self._table_of(peer), self.setup
        if flaw := _flaw_in(table, self.table_size, setup.dimension):
            raise RunError(f"{type(peer).__name__}.prototypes must give {flaw}")
        if (known := self.summarise(table)) is table:
            return table
        width = setup.dimension if "means" in traits_of(type(self)).gives else 0
        if flaw := _flaw_in(known, setup.classes, width):
            raise RunError(f"{type(self).__name__}.summarise must give {flaw}")
        return known

    def classes_of(self, peer: Peer) -> Iterable[int]:
        if type(self).summarise is not Learner.summarise:
            return super().classes_of(peer)
        if hasattr(peer, "known_classes"):
            return cast(Iterable[int], peer.known_classes())
        table = self._table_of(peer)
        return cast(list[int], table.classes[table.counts > 0].tolist())

    def _table_of(self, peer: Peer) -> Prototypes:
        if hasattr(peer, "prototypes"):
            return cast(Prototypes, peer.prototypes())
        return Prototypes.of_rows({}, self.setup.dimension)


def _are_integers_for(rows: NDArray[Any], *columns: NDArray[Any]) -> bool:
    return all(each.dtype.kind in "iu" and each.shape == (len(rows),) for each in columns)


def _checked(told: object, given: Mission, learner: Learner) -> Mission:
    """Return a changed mission with the types that peers rely on, or refuse it."""
    who = f"{type(learner).__name__}.observe must give a Mission"
    if not isinstance(told, Mission):
        raise RunError(f"{who} or None, not {type(told).__name__}")
    classes, ids, vectors = map(np.asarray, (told.classes, told.ids, told.embeddings))
    if not _are_integers_for(vectors, classes, ids):
        raise RunError(f"{who} with an integer class and id for each embedding")
    if vectors.shape[1:] != given.embeddings.shape[1:] or not np.isfinite(vectors).all():
        raise RunError(f"{who} with finite embeddings of {given.embeddings.shape[1]} numbers")
    if ((classes < 0) | (classes >= learner.table_size)).any():
        raise RunError(f"{who} with classes from 0 to {learner.table_size - 1}")
    return replace(
        told,
        time_us=given.time_us,
        classes=classes.astype(np.int64),
        ids=ids.astype(np.uint64),
        embeddings=vectors.astype(given.embeddings.dtype),
    )


def _flaw_in(held: object, count: int, dimension: int) -> str | None:
    if not isinstance(held, Prototypes):
        return f"Prototypes, not {type(held).__name__}"
    classes, means, counts = held.classes, held.means, held.counts
    if not all(isinstance(each, np.ndarray) for each in (classes, means, counts)):
        return "numpy arrays"
    if not _are_integers_for(means, classes, counts):
        return "an integer class and an integer count for each mean"
    if means.shape[1:] != (dimension,):
        return f"means of the shape (classes, {dimension}), not {means.shape}"
    if (labels := [-1, *classes.tolist(), count]) != sorted(set(labels)):
        return f"classes in rising order, from 0 to {count - 1}"
    if min(counts.tolist(), default=0) < 0 or not np.isfinite(means).all():
        return "finite means, and no count below 0"
    return None


class Stored(Learner):
    """This is Federated Reconnaissance's second variant, which sends and keeps every embedding."""

    traits = Traits(
        ("batches",), ("means", "embeddings", "single examples"), {"gossip.protocol": "central"}
    )
    _stored: Saved[dict[int, list[Floats]]]

    def __init__(self, setup: LearnerSetup) -> None:
        super().__init__(setup)
        self._stored = {}

    def batches(self, ids: list[int]) -> list[list[int]]:
        return [[example] for example in ids]

    def merge_mean(self, label: int, old: Floats, count: int, mean: Floats, added: int) -> Floats:
        self._stored.setdefault(label, []).append(mean)
        merged: Floats = np.mean(self._stored[label], axis=0, dtype=np.float64)
        return merged


class SquaredStep(Learner):
    """This ablation merges as the code published with Federated Reconnaissance does.

    There a client first moves its copy of a prototype by n/(k+n) of the way to its batch's mean.
    The server then takes that for the batch's mean, and moves by the same share of that way.
    """

    traits = Stored.traits._replace(needs=("merge rule",), gives=("means", "embeddings"))

    def merge_mean(self, label: int, old: Floats, count: int, mean: Floats, added: int) -> Floats:
        moved = super().merge_mean(label, old, count, mean, added)
        return super().merge_mean(label, old, count, moved, added)
