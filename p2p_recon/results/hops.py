"""The hops by which classes travelled, from knowledge.csv. `explain` and the replay share them."""

from bisect import bisect_left
from collections import defaultdict

import numpy as np

from p2p_recon.core.arrays import Columns, Integers
from p2p_recon.results.record import rows_of


def previous_hops(knowledge: Columns) -> Integers:
    """For each row, give the row in which its sender had last learnt of the class, or else -1."""
    times = knowledge["time"].tolist()
    gains: defaultdict[tuple[object, int], list[int]] = defaultdict(list)
    previous = np.full(len(times), -1)
    changes = rows_of(knowledge, "class", "client", "event", "source")
    for row, (label, client, event, source) in enumerate(changes):
        senders = gains[label, source] if source != client else []
        if count := bisect_left(senders, times[row], key=times.__getitem__):
            previous[row] = senders[count - 1]
        if event != "forgot":
            gains[label, client].append(row)
    return previous
