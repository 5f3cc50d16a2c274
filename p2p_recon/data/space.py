"""Fitting the space in which peers hold their vectors: any scaling, projection and moments."""

import math

import numpy as np

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.workload import Dataset
from p2p_recon.families.prototypes.table import Moments, Projection, Residuals, Scaling, Space
from p2p_recon.scenario.schema import Scenario

_MOST_UNEQUAL = 4
"""Features are taken to have mixed units if one spreads this many times as far as others."""
_MOST_COMPARED = 5_000_000


def fit_space(scenario: Scenario, dataset: Dataset, embeddings: Floats, *, scales: bool) -> Space:
    """Fit the space. `scales` is false for gossip SGD, whose models see to their own inputs."""
    gossip, base = scenario.gossip, dataset.training_rows(field=False)
    space = Space(scaling=_scaling(scenario, dataset, embeddings) if scales else None)
    if gossip.projection is not None:
        space = space._replace(
            projection=Projection.fit(space(embeddings[base]), gossip.projection)
        )
    if gossip.variance:
        # Fitting only keeps the squares' precision, and gives away nothing about any class.
        examples = embeddings[base if len(base) else dataset.training_rows(field=True)]
        space = space._replace(moments=Moments.fit(space(examples)))
    return space


def _scaling(scenario: Scenario, dataset: Dataset, embeddings: Floats) -> Scaling | None:
    asked, privacy = scenario.data.standardise, scenario.privacy
    if not (asked and scenario.data.has_embeddings):
        return None
    # Under privacy only the base classes are public, and a clip is a length in the user's units.
    rows = dataset.training_rows(field=False) if privacy.is_on else np.flatnonzero(~dataset.is_test)
    has_own_clip = privacy.clip not in (None, "auto")
    if len(rows) < 2 or (asked == "auto" and (dataset.units == "same" or has_own_clip)):
        return None
    if asked == "auto" and dataset.units == "unknown":
        sample = rows[:: math.ceil(len(rows) * embeddings.shape[1] / _MOST_COMPARED)]
        if unequal_spread(embeddings[sample], dataset.labels[sample]) <= _MOST_UNEQUAL:
            return None
    return Scaling.fit(embeddings[rows])


def unequal_spread(examples: Floats, labels: Integers) -> float:
    """Return how many times as far the widest feature spreads, within classes, as a narrow one.

    The spread between classes is left out, since it tells what a feature is worth and not its unit.
    A feature that is mostly one value, as a corner pixel is, is narrow in any unit. So such
    features count only through the median.
    """
    spreads = Residuals.of_examples(labels, examples).offsets.std(axis=0, dtype=np.float64)
    varies = spreads > 0
    if not varies.any():
        return 1.0
    is_dense = (examples == np.quantile(examples, 0.5, axis=0, method="lower")).mean(axis=0) < 0.5
    narrow = spreads[varies & is_dense].min(initial=np.median(spreads[varies]))
    return float(spreads.max() / narrow)
