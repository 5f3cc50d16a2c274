"""How a head measures each feature in its own deviation, so that no answer depends on a unit."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats
from p2p_recon.core.plugins import option
from p2p_recon.families.prototypes.head import HeadSetup

_ROUNDING = 2 * np.finfo(np.float32).eps


@dataclass(frozen=True)
class ScalingOptions:
    standardise: bool = option(
        True, "Whether each feature is measured in its own deviation within classes."
    )


class Scaling:
    """This gives each feature a factor, from variances that the client itself has estimated."""

    def __init__(self, setup: HeadSetup) -> None:
        self.is_on: bool = getattr(setup.options, "standardise", True)
        largest = np.abs(setup.queries).max(axis=0, initial=0).astype(np.float64)
        self._noise = np.square(_ROUNDING * largest)
        """A variance up to this is only the rounding of a constant."""

    def of_variances(self, variances: Floats) -> Floats:
        """Return 1 over each deviation, or 0 for a feature that doesn't vary."""
        if not self.is_on:
            return np.ones(len(self._noise))
        scales: Floats = np.where(variances > self._noise, variances, np.inf) ** -0.5
        return scales

    def completed(self, scales: Floats, means: Floats) -> Floats:
        """Measure a feature that varies in no class by how the classes' means differ."""
        if scales.all() or not len(means):
            return scales
        return np.where(scales > 0, scales, self.of_variances(means.var(axis=0, dtype=np.float64)))

    def applied(self, covariance: Floats, scales: Floats) -> NDArray[np.float64]:
        """Return the scaled features' covariance. Those that don't vary count as independent."""
        scaled: NDArray[np.float64] = covariance * scales * scales[:, None]
        if self.is_on:
            np.fill_diagonal(scaled, 1)
        return scaled
