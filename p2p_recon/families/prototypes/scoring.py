"""Scoring clients by their tables. Clients with equal tables are scored once."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import xxhash

from p2p_recon.core.arrays import Integers
from p2p_recon.core.learner import BaseLearner
from p2p_recon.core.scoring import Score
from p2p_recon.engine.scorer import Scorer
from p2p_recon.engine.test_set import TestSet, TestSums
from p2p_recon.families.prototypes.head import HeadQueries
from p2p_recon.families.prototypes.table import Prototypes


def _digest(table: Prototypes) -> bytes:
    hasher = xxhash.xxh3_128()
    for column in (
        table.classes,
        table.counts,
        table.means,
        *(at.offsets for at in table.residuals),
    ):
        hasher.update(column.tobytes())
    hasher.update(table.scatter.key if table.scatter else b"")
    parts = filter(None, (table.contributions, table.clusters))
    return hasher.digest() + b"".join(map(_digest, parts))


class TableScorer(Scorer):
    """This holds the head, and spares it the tables that are equal."""

    def __init__(self, test_set: TestSet, queries: HeadQueries, *, asks_the_head: bool) -> None:
        """Set up. Unless the learner only `asks_the_head`, equal tables may answer differently."""
        super().__init__(test_set)
        self.head, self._queries, self._asks_the_head = queries.head, queries, asks_the_head

    def mark_table(self, table: Prototypes) -> TestSums:
        return self.test_set.mark(self._queries.classify(table))

    def distinct(self, known: Iterable[Prototypes]) -> Iterator[Prototypes]:
        """Make equal tables one object, which they stay when they are pickled."""
        by_digest: dict[bytes, Prototypes] = {}
        return (by_digest.setdefault(_digest(table), table) for table in known)

    def scores(
        self, clients: Sequence[tuple[BaseLearner, Any]], time_us: int, *, with_answers: bool
    ) -> Iterator[tuple[Score, Integers | None]]:
        if not self._asks_the_head:
            return super().scores(clients, time_us, with_answers=with_answers)
        firsts: dict[Prototypes, BaseLearner] = {}
        for learner, table in clients:
            firsts.setdefault(table, learner)
        self.head.prepare(firsts)
        distinct = [(learner, table) for table, learner in firsts.items()]
        found = super().scores(distinct, time_us, with_answers=with_answers)
        by_table = dict(zip(firsts, found, strict=True))
        return (by_table[table] for _, table in clients)
