"""What a reader hands on."""

from dataclasses import dataclass, field
from typing import Any

import networkx as nx

from p2p_recon.core.errors import InputError


@dataclass
class Reading:
    """A file's nodes and edges as it lists them, with loops, repeats and overlaps left in.

    Nodes may have `label`, `latitude`, `longitude` and `pos`. Edges may have `latency` in seconds,
    `bandwidth` in bits a second, `loss`, and `contacts`: a list of (start, end) in seconds, where
    an end of None is never.
    """

    format: str
    graph: "nx.MultiDiGraph[Any]"
    """Each edge points the way that the file wrote it."""
    is_directed: bool = False
    """Whether the file says that its edges go one way only."""
    notes: list[str] = field(default_factory=list)
    doubt: InputError | None = None
    """What leaves the counts sure, but has to be settled before a run uses the edges' values."""
    lacks_slot: bool = False
    """Whether the doubt is how long contacts last, so that their lengths here mean nothing."""
