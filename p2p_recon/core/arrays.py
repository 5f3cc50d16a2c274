"""Names for the array types that recur."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Integers: TypeAlias = NDArray[np.int64]
Ids: TypeAlias = NDArray[np.uint64]
Images: TypeAlias = NDArray[np.uint8]
"""Images have the shape [n, channels, height, width]."""


Arrays: TypeAlias = dict[str, NDArray[Any]]
