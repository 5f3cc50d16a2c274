"""Finding the columns of a table that only number or name its rows.

As features they would outweigh the others, or give away the label of a table that is sorted by it.
"""

import re

import numpy as np

from p2p_recon.core.arrays import Floats

_ALWAYS = re.compile(r"unnamed: ?\d+(\.\d+)*|__index_level_\d+__|_?id|uuid", re.IGNORECASE)
_IF_WHOLE = re.compile(r"(?i:.*[\W_]id|idx|index|level_\d|row.?id)|.*[a-z](Id|ID)")
_IF_DISTINCT = re.compile(
    r"(.*[\W_])?(idx|index|no|nr|key|row|serial)\.?|row.?n.*|#", re.IGNORECASE
)
_FEWEST_ROWS = 10
"""With fewer rows, a feature may well count up by chance."""


def names_rows(name: str) -> bool:
    """Say whether a column's name alone tells that it is no feature."""
    return bool(_ALWAYS.fullmatch(name))


def numbers_rows(name: str, values: Floats) -> bool:
    """Say whether a column counts the rows from 0 or 1, or is an id by its name and values."""
    if len(values) < _FEWEST_ROWS or (values[:_FEWEST_ROWS] % 1).any() or (values % 1).any():
        return False
    if _IF_WHOLE.fullmatch(name):
        return True
    distinct = np.unique(values)
    is_rounded = distinct[-1] > 2**24  # Float32 makes some neighbours equal from here on.
    if _IF_DISTINCT.fullmatch(name) and (len(distinct) == len(values) or is_rounded):
        return True
    return bool(len(distinct) == len(values) and distinct[0] in (0, 1)) and bool(
        distinct[-1] - distinct[0] == len(values) - 1
    )
