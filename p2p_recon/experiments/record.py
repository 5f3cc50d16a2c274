"""All that a finished run leaves, as plain data: the same in memory as read from its folder."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from p2p_recon.network.topology import Graph

FORMAT = 1
"""Of the whole run folder."""
MAX_STORED_NUMBERS = 25_000_000
"""Past this, the prototypes are those of an evenly spaced sample of the clients."""

BACKBONE, PROJECTION, CLASSIFIERS = (
    f"{name}.safetensors" for name in ("backbone", "projection", "classifiers")
)
"""The attachments that `predict` reads."""
INPUTS = "inputs"
"""The folder of the other attachments."""

Columns: TypeAlias = dict[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Record:
    """docs/results.md describes each part, under the name of its file."""

    scenario_text: str
    summary: dict[str, Any]
    metrics: Columns
    observations: Columns
    links: Columns
    faults: Columns
    rounds: Columns
    """Empty without rounds."""
    domains: Columns
    """Empty without domains."""
    prototypes: Columns
    """Empty for a learner that keeps none."""
    spread: Columns
    graph: Graph
    """As `Wiring.numbered_graph` gives it."""
    attachments: dict[str, bytes | Path]
    """Files to be copied in as they are, by their paths in the folder."""


def as_columns(names: Sequence[str], rows: Iterable[Sequence[object]]) -> Columns:
    rows = list(rows)
    return {name: np.array([row[index] for row in rows]) for index, name in enumerate(names)}
