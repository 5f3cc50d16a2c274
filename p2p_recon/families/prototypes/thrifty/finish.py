"""With `exact_after`, `thrifty` finishes exact by running `ledger` once its versions stop changing.

Versions can't be made exact, since examples share slots and rivals share ranks. So after a quiet
spell a client logs its own examples under their whole ids.

Invariants:
- A class's row comes from the version or from the log, never from both. So nothing counts twice.
- The row with more examples wins. So a client that is cut off from the others' logs loses nothing.
- The timer is set just while there are examples to log. So a run falls silent.
"""

from dataclasses import replace

import numpy as np

from p2p_recon import LedgerPeer, Mission, PeerSetup, Prototypes, Saved, Stateful, Step
from p2p_recon.families.prototypes.thrifty.holding import Holdings

QUIET, LEDGER_BEAT = 2, 3
"""These are the tags of the finisher's timers."""


class Finisher(Stateful):
    ledger: Saved[LedgerPeer]
    _unlogged: Saved[set[int]]
    """The client has seen examples of these classes since it last wrote to the log."""
    _due_us: Saved[int]
    """The quiet spell ends at this time, unless a new version comes first."""

    def __init__(self, setup: PeerSetup, holdings: Holdings, quiet_us: int) -> None:
        self.ledger = LedgerPeer(replace(setup, options=LedgerPeer.Options()), LEDGER_BEAT)
        self._holdings, self._quiet_us = holdings, quiet_us
        self._unlogged, self._due_us = set(), 0

    def note_examples(self, step: Step, labels: list[int]) -> None:
        self.note_news(step)
        if not self._unlogged:
            step.set_timer(self._due_us, QUIET)
        self._unlogged.update(labels)

    def note_news(self, step: Step) -> None:
        """Begin the quiet spell again."""
        self._due_us = step.now_us + self._quiet_us

    def on_timer(self, step: Step, tag: int) -> None:
        if tag == LEDGER_BEAT:
            self.ledger.on_timer(step, tag)
        elif step.now_us < self._due_us:
            step.set_timer(self._due_us, QUIET)
        else:
            self.ledger.on_mission(step, self._take_unlogged())

    def _take_unlogged(self) -> Mission:
        """Return all the client's examples of those classes. The log skips any that it has."""
        rows = [
            (label, example, embedding)
            for label in sorted(self._unlogged)
            for in_slot in self._holdings[label].own.values()
            for example, embedding in in_slot.items()
        ]
        self._unlogged = set()
        labels, ids, embeddings = zip(*rows, strict=True)
        return Mission(np.array(labels, np.int64), np.array(ids, np.uint64), np.array(embeddings))

    def improved(self, table: Prototypes) -> Prototypes:
        """Put the log's row, and its scatter, in place of each that has no more examples."""
        if not self.ledger.log.size:
            return table
        logged, rows = self.ledger.prototypes(), table.rows()
        for label, row in logged.rows().items():
            if label not in rows or row[1] >= rows[label][1]:
                rows[label] = row
        # The log's scatter is exact once it covers as many examples as the versions do.
        is_whole = logged.counts.sum() >= table.counts.sum()
        scatter = logged.scatter if is_whole else table.scatter
        return replace(Prototypes.of_rows(rows, table.means.shape[1]), scatter=scatter)
